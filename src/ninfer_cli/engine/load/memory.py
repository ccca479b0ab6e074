"""Fits the context, the KV cache and the prefill chunk into the free memory."""

import logging
from copy import copy
from dataclasses import dataclass, replace

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.memory import GIB, HOST_HEADROOM, MIB
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.engine.load.backends import HOST_CACHE_SHARE, BackendFactory
from ninfer_cli.engine.load.weights import resolve_spec
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.spec.config import SpecConfig
from ninfer_cli.model import build_model
from ninfer_cli.model.drafters import build_drafter
from ninfer_cli.model.vision import read_tower
from ninfer_cli.ops.backend import Backend, MemoryPlan, Residency, Tower
from ninfer_cli.ops.batch import PAGE_TOKENS
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.offload import Offload, OffloadedBytes

log = logging.getLogger("ninfer")

DEFAULT_HEADROOM_MIB = 512
MIN_PREFILL_CHUNK = 256
LAST_RESORT_CHUNK, LAST_RESORT_HEADROOM = 128, 128 * MIB
"""These are tried before a model is refused. Passes this small can do without cuBLAS, which takes memory."""
AMPLE_CONTEXT = 32_768
"""A default context grows past this only into memory that is spare: prefill speed is not given up for it."""
SLOTS_SHARE = 6
"""By default, slots take one part in this many of the memory that the weights leave."""
SLOT_SCRATCH_BYTES = 4 * MIB
"""An estimate of the memory that a slot needs besides its recurrent state."""
SNAPSHOTS_PER_CONVERSATION = 4


class ShortageError(NinferError):
    """The model and its context do not fit the free memory."""


@dataclass(frozen=True)
class Planned:
    """A backend that has counted its memory, with the weights where `Fitter.placed` last put them."""

    backend: Backend
    config: BackendConfig
    plan: MemoryPlan
    prefill_chunk: int
    tower: Tower | None = None


@dataclass(frozen=True)
class MemoryLayout:
    """A planned backend, and the sizes that fit beside its model."""

    backend: Backend
    config: BackendConfig
    plan: MemoryPlan
    context: int
    pages: int
    host_pages: int
    snapshot_pages: int
    prefill_chunk: int
    spec: SpecConfig
    tower: Tower | None = None
    spec_notice: str | None = None
    """What `--spec auto` chose, and why."""
    fallback: "MemoryLayout | None" = None
    """A layout with a shorter context and fewer weights on the host, for when that cannot hold these."""

    @property
    def offloaded(self) -> OffloadedBytes:
        return self.backend.offloader.offloaded if self.backend.offloader else OffloadedBytes()

    def start(self, progress: Progress) -> None:
        self.backend.start(self.pages, progress, self.host_pages)
        if self.tower:
            self.tower.start(progress)


class Fitter:
    """Plans a model at any sizes, and finds those that fit. Nothing is allocated."""

    def __init__(
        self,
        artifact: Artifact,
        factory: BackendFactory,
        options: RuntimeOptions,
        native_context: int,
        tokenizer_size: int,
    ) -> None:
        self.artifact, self.factory, self.options = artifact, factory, options
        self._tokenizer_size = tokenizer_size
        reach, self._yarn = options.reach(native_context), options.yarn(native_context)
        self._context = options.max_context or min(reach, options.kv_capacity or reach)
        self.needed = pages_for(options.kv_capacity or options.max_context or 1)
        """The pages without which the model is refused."""
        self.ample = max(self.needed, pages_for(min(self._context, AMPLE_CONTEXT)))
        """The pages for which speed is given up."""
        asked = options.kv_headroom_mib
        self.headroom = max(MIB * (DEFAULT_HEADROOM_MIB if asked is None else asked), factory.min_headroom)
        self.preferred_headroom = max(self.headroom, factory.shared_headroom) if asked is None else self.headroom
        max_pages = self.needed if options.kv_capacity else options.max_slots * pages_for(self._context)
        self.chunk = min(options.prefill_chunk or factory.prefill_chunk, max_pages * PAGE_TOKENS)
        """The largest prefill chunk."""
        self._host_cache_bytes = _host_cache_bytes(factory, options)
        self.spec = resolve_spec(artifact, options)
        self._tower_weights = read_tower(artifact) if options.vision else None
        self._plans: dict[tuple[int, int, Offload | None], Planned] = {}

    def with_spec(self, spec: SpecConfig) -> "Fitter":
        """Return a fitter that plans with these drafts, whatever the options say."""
        other = copy(self)
        other.spec, other._plans = spec, {}
        return other

    def declared(self, chunk: int, slots: int, offload: Offload | None = None, host_experts: bool = False) -> Planned:
        """Declare the model on a new backend."""
        numerics, drafts = self.options.numerics, self.spec.max_drafts
        config = BackendConfig(chunk, slots, self._tokenizer_size, numerics, pages_for(self._context), drafts)
        tokens = max(chunk, slots, config.verified_tokens)
        config = replace(
            config, yarn=self._yarn, pass_tokens=tokens, host_experts=host_experts, drafter=self.spec.drafter
        )
        last_resort = chunk <= LAST_RESORT_CHUNK and not self.options.prefill_chunk
        config = replace(config, fast_int8=self.factory.fast_int8, avoids_cublas=last_resort)
        backend = self.factory.make_backend(config)
        planned = Planned(backend, config, plan_model(self.artifact, backend, self.spec), max(chunk, slots))
        return self.placed(planned, offload) if offload else self._with_tower(planned)

    def planned(self, chunk: int, slots: int, offload: Offload | None = None) -> Planned:
        """Like `declared`, but the result is shared between equal calls, so its weights must not be moved."""
        if (key := (chunk, slots, offload)) not in self._plans:
            self._plans[key] = self.declared(*key)
        return self._plans[key]

    def placed(self, planned: Planned, offload: Offload) -> Planned:
        """Move the weights. The free memory stays as it was first read, so that placements can be compared."""
        assert planned.backend.offloader is not None
        plan = planned.backend.offloader.place(offload)
        parts = tuple(replace(part, free=old.free) for part, old in zip(plan.parts, planned.plan.parts, strict=True))
        return self._with_tower(replace(planned, plan=replace(plan, free=planned.plan.free, parts=parts)))

    def shared_pages(self, slots: int) -> int:
        """Return `ample`, or with a short context a whole one for each slot, up to the pages of a long one."""
        each = min(slots * pages_for(self._context), pages_for(AMPLE_CONTEXT))
        return self.ample if self.options.kv_capacity else max(self.ample, each)

    def fit(self, offload: Offload | None = None) -> MemoryLayout:
        """Plan with ever smaller prefill chunks until the model fits."""
        options, chunk, slots = self.options, self.chunk, self.options.slots
        if slots is None:
            plan = self.planned(chunk, 1, offload).plan
            slots = min(_slots_that_fit(plan, self.preferred_headroom, self.needed), self.factory.max_slots)
        while True:
            planned = self.planned(chunk, slots, offload)
            pages = self.pages(planned, self.preferred_headroom)
            if pages >= self.ample or options.prefill_chunk or chunk <= MIN_PREFILL_CHUNK:
                break
            without_scratch = replace(planned, plan=replace(planned.plan, scratch=0, parts=()))
            hopeless = self.pages(without_scratch, self.preferred_headroom) < self.ample
            chunk = MIN_PREFILL_CHUNK if hopeless else max(chunk // 2, MIN_PREFILL_CHUNK)

        # A desktop's extra headroom gives way to the context, so it never causes a refusal.
        pages = max(pages, min(self.pages(planned, self.headroom), self.ample))
        if pages < self.needed:
            shortage = self.shortage(planned, pages)
            if not self.factory.min_headroom or options.prefill_chunk or options.kv_headroom_mib is not None:
                raise shortage
            planned = self.planned(min(chunk, LAST_RESORT_CHUNK), slots, offload)
            pages = self.pages(planned, LAST_RESORT_HEADROOM)
            if pages < self.needed:
                raise shortage
        return self.layout(planned, pages)

    def pages(self, planned: Planned, headroom: int) -> int:
        """Return how many pages fit, up to as many as could be used."""
        return _pages_that_fit(planned.plan, headroom, self.wanted_pages(planned))

    def wanted_pages(self, planned: Planned) -> int:
        slots = planned.config.slots
        return _wanted_pages(self.options, slots, self._context, planned.plan.snapshot_pages(slots))

    def layout(self, planned: Planned, pages: int) -> MemoryLayout:
        backend, config, plan = planned.backend, planned.config, planned.plan
        host_bytes = self._host_cache_bytes
        if backend.offloader and backend.offloader.offloaded.total:
            left = max(self.factory.free_host_bytes - plan.host - HOST_HEADROOM, 0)
            if self.options.host_cache_mib is None or host_bytes > left:
                host_bytes = min(host_bytes, left // HOST_CACHE_SHARE)
        context, host_pages = min(self._context, pages * PAGE_TOKENS), host_bytes // plan.page if plan.page else 0
        sizes = context, pages, host_pages, plan.snapshot_pages(config.slots), planned.prefill_chunk
        return MemoryLayout(backend, config, plan, *sizes, self.spec, planned.tower)

    def shortage(self, planned: Planned, fitting: int) -> ShortageError:
        return ShortageError(_shortage(self.factory, self.options, planned.plan, self.headroom, self.needed, fitting))

    def _with_tower(self, planned: Planned) -> Planned:
        """Complete the backend's own plan with the host cache that shares its memory, and with any vision tower."""
        plan, vision = planned.plan, self.options.vision
        if self.factory.integrated:
            plan = replace(plan, free=plan.free - self._host_cache_bytes)
        if vision is None or self._tower_weights is None:
            return replace(planned, plan=plan)
        residency = Residency.HOST if vision.overlay else Residency.DEVICE
        tower = planned.backend.tower(self._tower_weights, min(vision.max_merged, self._context), residency)
        return replace(planned, plan=plan.including(tower.memory), tower=tower)


def plan_model(artifact: Artifact, backend: Backend, spec: SpecConfig) -> MemoryPlan:
    decoder = build_model(artifact, backend.ops, backend.earlier)
    if spec.drafter is None:
        return backend.plan(decoder)
    return backend.plan(decoder, build_drafter(artifact, backend.draft_ops, decoder, spec.drafter, spec.proposal_head))


def held_bytes(plan: MemoryPlan, pages: int) -> int:
    return plan.weights + plan.state + plan.scratch + pages * plan.page


def _host_cache_bytes(factory: BackendFactory, options: RuntimeOptions) -> int:
    """Pageable memory is granted whether or not it exists, so a cache that the host cannot hold is cut here."""
    if not options.prefix_cache:
        return 0
    if options.host_cache_mib is None:
        return factory.host_cache_bytes
    asked, most = options.host_cache_mib * MIB, factory.free_host_bytes
    if asked <= most:
        return asked
    message = "--host-cache-mib %d is more than the %d MiB that are free; using %d"
    log.warning(message, options.host_cache_mib, most // MIB, factory.host_cache_bytes // MIB)
    return factory.host_cache_bytes


def _slots_that_fit(plan: MemoryPlan, headroom: int, pages: int) -> int:
    """Return the default number of slots, given a plan for one."""
    if plan.parts:
        return min(_slots_that_fit(part, headroom, pages) for part in plan.parts)
    spare = plan.free - headroom - held_bytes(plan, pages)
    return 1 + max(spare, 0) // SLOTS_SHARE // (plan.state + SLOT_SCRATCH_BYTES)


def _wanted_pages(options: RuntimeOptions, slots: int, context: int, snapshot_pages: int) -> int:
    if options.kv_capacity:
        return pages_for(options.kv_capacity)
    if not options.prefix_cache:
        return slots * pages_for(context)
    return (slots + 1) * (pages_for(context) + SNAPSHOTS_PER_CONVERSATION * snapshot_pages)


def _pages_that_fit(plan: MemoryPlan, headroom: int, wanted: int) -> int:
    if plan.parts:
        return min(_pages_that_fit(part, headroom, wanted) for part in plan.parts)
    spare = plan.free - headroom - held_bytes(plan, 0)
    if spare < 0:
        return 0
    return min(wanted, spare // plan.page) if plan.page else wanted


def _shortage(
    factory: BackendFactory, options: RuntimeOptions, plan: MemoryPlan, headroom: int, needed: int, fitting: int
) -> str:
    if fitting:
        flag = "--kv-capacity" if options.kv_capacity else "--max-context"
        advice = f"a context of {fitting * PAGE_TOKENS:,} tokens would fit ({flag} {fitting * PAGE_TOKENS})"
    elif _pages_that_fit(plan, factory.min_headroom, 1):
        advice = "no context would fit; free some memory or lower --kv-headroom-mib"
    else:
        advice = "no context would fit; free some memory or use a smaller model"
    memory = factory.memory
    if len(plan.parts) > 1:
        gpus = zip(dict.fromkeys(options.placement.devices), plan.parts, strict=True)
        gpu, plan = min(gpus, key=lambda each: each[1].free - held_bytes(each[1], needed))
        memory, advice = f"{memory} on device {gpu}", f"{advice}, or give it fewer --stage-layers"
    if factory.min_headroom and options.vision and not options.vision.overlay:
        advice += "; --vision-residency overlay frees what the vision tower holds"
    message = (
        f"not enough {memory}: {amount(held_bytes(plan, needed) + headroom)} needed for "
        f"{needed * PAGE_TOKENS:,} tokens with {headroom // MIB:,} MiB of headroom, {amount(plan.free)} free; {advice}"
    )
    return f"{message} (no usable GPU: {factory.no_gpu})" if factory.no_gpu else message


def amount(size: int) -> str:
    return f"{size:,} bytes ({size / GIB:.1f} GiB)"
