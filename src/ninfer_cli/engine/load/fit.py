"""Decides what leaves the GPU for host memory when a model does not fit: the embedding, then experts, then layers."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.memory import HOST_HEADROOM, MIB, gc_paused
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.load.auto_spec import with_drafts
from ninfer_cli.engine.load.backends import BackendFactory
from ninfer_cli.engine.load.memory import Fitter, MemoryLayout, ShortageError
from ninfer_cli.engine.load.notices import host_shortage
from ninfer_cli.engine.load.spare_slots import with_spare_slots
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.spec.config import SpecConfig
from ninfer_cli.gpu.device import PinError
from ninfer_cli.ops.offload import Offload, OffloadedBytes

log = logging.getLogger("ninfer")

EXPERT_SLOTS, STREAMING_SLOTS = 4, 2
"""A server's default slots when their state takes the place of cached experts, and of resident layers."""
LINK_CHUNK = 1024
"""The smallest default prefill chunk when weights cross the link: a GeForce's compute about hides their copies."""
SHARE_STEPS = 4096


@gc_paused()
def fit_model(
    artifact: Artifact, factory: BackendFactory, options: RuntimeOptions, native_context: int, tokenizer_size: int
) -> MemoryLayout:
    """Place the weights and the context. What `--spec auto` and spare slots add comes afterwards."""
    fitter = Fitter(artifact, factory, options, native_context, tokenizer_size)
    if fitter.spec.automatic:
        plain = fitter.with_spec(SpecConfig())
        layout = with_drafts(plain, _place(plain))
    else:
        layout = _place(fitter)
    return with_spare_slots(fitter.with_spec(layout.spec), layout)


def _place(fitter: Fitter) -> MemoryLayout:
    """Keep all weights on the GPU if they leave room for the context, and otherwise move as few as possible."""
    artifact, options, placement = fitter.artifact, fitter.options, fitter.options.placement
    whole = fitter.planned(fitter.chunk, options.slots or 1)
    if whole.backend.offloader is None or placement.expert_residency == "device":
        if placement.host_experts:
            log.info("--expert-residency and --expert-cache-mib have no effect: the model runs in host memory anyway")
        return fitter.fit()
    movable = whole.backend.offloader.movable
    if placement.host_experts:
        if not movable.experts:
            raise NinferError(f"{artifact.name} has no experts; leave out --expert-residency and --expert-cache-mib")
        return _within_host_memory(fitter, _fit_over_the_link(fitter, movable))

    # Planning takes seconds, so what no prefill chunk could make fit is not tried.
    spare = whole.plan.free - whole.plan.weights - whole.plan.state
    layouts = _fitting(fitter.fit) if spare >= 0 else []
    if layouts and layouts[0].pages >= fitter.ample:
        return layouts[0]
    # Streaming is so slow that a dense model which starts with all its weights on the GPU keeps a shorter context.
    may_cross_the_link = not layouts or bool(movable.experts)
    if movable.embedding and spare + movable.embedding >= 0:
        layouts += _fitting(partial(fitter.fit, Offload(embedding=True)))
    if may_cross_the_link and all(layout.pages < fitter.ample for layout in layouts):
        over_the_link = partial(_fit_over_the_link, fitter, movable)
        layouts += _fitting(over_the_link) if layouts else [over_the_link()]
    # Each layout has more on the host than the one before it, which becomes its fallback.
    best = layouts[0]
    for layout in layouts[1:]:
        best = replace(layout, fallback=best) if layout.pages > best.pages else best
    return _within_host_memory(fitter, best)


def pinned(artifact: Artifact, layout: MemoryLayout, progress: Progress) -> MemoryLayout:
    """Pin the host memory of a layout's weights. If that is refused, go on to its fallback or raise."""
    if layout.backend.offloader is None or not layout.offloaded.total:
        return layout
    try:
        layout.backend.offloader.pin(progress)
    except PinError as error:
        shortage = host_shortage(artifact, layout, error.granted, pinning=True)
    else:
        return layout
    return pinned(artifact, _fall_back(layout, shortage), progress)


def _within_host_memory(fitter: Fitter, layout: MemoryLayout) -> MemoryLayout:
    spare = max(fitter.factory.free_host_bytes - HOST_HEADROOM, 0)
    if not layout.offloaded.total or layout.plan.host <= spare:
        return layout
    return _within_host_memory(fitter, _fall_back(layout, host_shortage(fitter.artifact, layout, spare, pinning=False)))


def _fall_back(layout: MemoryLayout, shortage: str) -> MemoryLayout:
    if layout.fallback is None:
        raise ShortageError(shortage)
    log.warning("the context is only %s tokens, as there is %s", f"{layout.fallback.context:,}", shortage)
    return layout.fallback


def _fitting(fit: Callable[[], MemoryLayout]) -> list[MemoryLayout]:
    """Return the layout, or nothing if it does not fit the GPU."""
    try:
        return [fit()]
    except ShortageError:
        return []


def _fit_over_the_link(fitter: Fitter, movable: OffloadedBytes) -> MemoryLayout:
    """Give the context its pages, and the rest of the GPU to cached experts, or else to resident layers."""
    options, host_experts = fitter.options, bool(movable.experts)
    slots = options.slots or min(EXPERT_SLOTS if host_experts else STREAMING_SLOTS, fitter.factory.max_slots)
    base = Offload(embedding=True, stream_experts_from=options.placement.expert_stream_tokens)
    if (cache_mib := options.placement.expert_cache_mib) is not None:
        base = replace(base, cached_share=min(cache_mib * MIB / movable.experts, 1))

    # Every pass copies the uncached experts, so they keep the largest chunk that fits. Its scratch costs few of them.
    smallest = fitter.chunk if options.prefill_chunk else min(fitter.chunk, LINK_CHUNK)
    chunk, wanted = fitter.chunk if host_experts else smallest, fitter.shared_pages(slots)
    while True:
        planned = fitter.declared(chunk, slots, base, host_experts)
        if fitter.pages(planned, fitter.preferred_headroom) >= wanted or chunk <= smallest:
            break
        chunk = max(chunk // 2, smallest)

    def cached(step: int) -> Offload:
        return replace(base, cached_share=step / SHARE_STEPS) if cache_mib is None else base

    def resident(step: int) -> Offload:
        return replace(base, streamed_share=1 - step / SHARE_STEPS)

    def pages(offload: Callable[[int], Offload], headroom: int, step: int) -> int:
        return fitter.pages(fitter.placed(planned, offload(step)), headroom)

    # A desktop's extra headroom gives way before an MoE streams its other matrices, or a dense model is refused.
    offloads = (cached,) if cache_mib else (cached, resident) if host_experts else (resident,)
    for offload, headroom in product(offloads, dict.fromkeys((fitter.preferred_headroom, fitter.headroom))):
        pages_at = partial(pages, offload, headroom)
        # The fewest weights need not take the least memory: an overlay cannot borrow from too few.
        lends = options.vision and offload is resident
        step = max(range(0, SHARE_STEPS, SHARE_STEPS // 32), key=pages_at) if lends else 0
        if pages_at(step) >= wanted:
            step = _last_step(pages_at, wanted, step)
            break
    planned = fitter.placed(planned, offload(step))
    if (fitting := fitter.pages(planned, headroom)) < fitter.needed:
        shortage = fitter.shortage(planned, fitting)
        raise ShortageError(f"{shortage}, or lower --expert-cache-mib") if cache_mib else shortage
    return fitter.layout(planned, fitting)


def _last_step(pages_at: Callable[[int], int], wanted: int, first: int) -> int:
    """Bisect for the last step, from `first` on, that leaves room for the wanted pages."""
    return bisect_left(range(SHARE_STEPS + 1), True, lo=first, key=lambda step: pages_at(step) < wanted) - 1
