"""Fits the context, the KV cache and the prefill chunk into the free memory."""

import logging
from dataclasses import dataclass, replace

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.memory import GIB, MIB
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.engine.load.backends import BackendFactory
from ninfer_cli.engine.load.weights import resolve_spec
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.spec.config import SpecConfig
from ninfer_cli.model import build_model
from ninfer_cli.model.drafters import build_drafter
from ninfer_cli.model.vision import read_tower
from ninfer_cli.ops.backend import Backend, MemoryPlan, Residency, Tower
from ninfer_cli.ops.batch import PAGE_TOKENS
from ninfer_cli.ops.config import BackendConfig

log = logging.getLogger("ninfer")

DEFAULT_HEADROOM_MIB = 512
MIN_PREFILL_CHUNK = 256
LAST_RESORT_CHUNK, LAST_RESORT_HEADROOM = 128, 128 * MIB
"""These are tried before a model is refused. Passes this small need no cuBLAS, so the driver takes less memory."""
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
class MemoryLayout:
    """A planned backend, and the sizes that fit beside its model."""

    backend: Backend
    config: BackendConfig
    plan: MemoryPlan
    context: int
    pages: int
    host_pages: int
    snapshot_pages: int
    tower: Tower | None = None

    def start(self, progress: Progress) -> None:
        self.backend.start(self.pages, progress, self.host_pages)
        if self.tower:
            self.tower.start(progress)


def fit_model(
    artifact: Artifact, factory: BackendFactory, options: RuntimeOptions, native_context: int, tokenizer_size: int
) -> MemoryLayout:
    """Plan with ever smaller prefill chunks until the model fits. Nothing is allocated."""
    reach, yarn = options.reach(native_context), options.yarn(native_context)
    context = options.max_context or min(reach, options.kv_capacity or reach)
    needed = pages_for(options.kv_capacity or options.max_context or 1)
    ample = max(needed, pages_for(min(context, AMPLE_CONTEXT)))
    headroom = MIB * (DEFAULT_HEADROOM_MIB if options.kv_headroom_mib is None else options.kv_headroom_mib)
    headroom = max(headroom, factory.min_headroom)
    preferred = max(headroom, factory.shared_headroom) if options.kv_headroom_mib is None else headroom
    host_bytes = _host_cache_bytes(factory, options)
    shared_with_host = host_bytes if factory.integrated else 0
    spec = resolve_spec(artifact, options)
    tower_weights = read_tower(artifact) if options.vision else None

    def planned(chunk: int, slots: int) -> tuple[Backend, Tower | None, BackendConfig, MemoryPlan]:
        config = BackendConfig(chunk, slots, tokenizer_size, options.numerics, pages_for(context), spec.max_drafts)
        config = replace(config, yarn=yarn, pass_tokens=max(chunk, slots, config.verified_tokens))
        backend = factory.make_backend(config)
        plan = plan_model(artifact, backend, spec)
        plan = replace(plan, free=plan.free - shared_with_host)
        if options.vision is None or tower_weights is None:
            return backend, None, config, plan
        residency = Residency.HOST if options.vision.overlay else Residency.DEVICE
        tower = backend.tower(tower_weights, min(options.vision.max_merged, context), residency)
        return backend, tower, config, plan.including(tower.memory)

    max_pages = needed if options.kv_capacity else options.max_slots * pages_for(context)
    chunk = min(options.prefill_chunk or factory.prefill_chunk, max_pages * PAGE_TOKENS)
    slots = options.slots or min(_slots_that_fit(planned(chunk, 1)[-1], preferred, needed), factory.max_slots)
    while True:
        backend, tower, config, plan = planned(chunk, slots)
        snapshot_pages = plan.snapshot_pages(slots)
        wanted = _wanted_pages(options, slots, context, snapshot_pages)
        pages = _pages_that_fit(plan, preferred, wanted)
        if pages >= ample or options.prefill_chunk or chunk <= MIN_PREFILL_CHUNK:
            break
        chunk = max(chunk // 2, MIN_PREFILL_CHUNK)

    # A desktop's extra headroom gives way to the context, so it never causes a refusal.
    pages = max(pages, _pages_that_fit(plan, headroom, min(wanted, ample)))
    if pages < needed:
        shortage = ShortageError(_shortage(factory, options, plan, headroom, needed, pages))
        if not factory.min_headroom or options.prefill_chunk or options.kv_headroom_mib is not None:
            raise shortage
        backend, tower, config, plan = planned(min(chunk, LAST_RESORT_CHUNK), slots)
        pages = _pages_that_fit(plan, LAST_RESORT_HEADROOM, wanted)
        if pages < needed:
            raise shortage
    host_pages = host_bytes // plan.page if plan.page else 0
    context = min(context, pages * PAGE_TOKENS)
    return MemoryLayout(backend, config, plan, context, pages, host_pages, snapshot_pages, tower)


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
    asked, most = options.host_cache_mib * MIB, factory.max_host_cache_bytes
    if most is None or asked <= most:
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
        f"not enough {memory}: {_amount(held_bytes(plan, needed) + headroom)} needed for "
        f"{needed * PAGE_TOKENS:,} tokens with {headroom // MIB:,} MiB of headroom, {_amount(plan.free)} free; {advice}"
    )
    return f"{message} (no usable GPU: {factory.no_gpu})" if factory.no_gpu else message


def _amount(size: int) -> str:
    return f"{size:,} bytes ({size / GIB:.1f} GiB)"
