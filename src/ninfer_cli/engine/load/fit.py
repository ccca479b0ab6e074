"""Decides what leaves the GPU for host memory when a model does not fit: the embedding, then experts, then layers."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.memory import GIB, MIB, gc_paused
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.load.backends import BackendFactory
from ninfer_cli.engine.load.memory import Fitter, MemoryLayout, Planned, ShortageError
from ninfer_cli.engine.load.notices import host_shortage
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.gpu.device import PinError
from ninfer_cli.ops.offload import Offload, OffloadedBytes

log = logging.getLogger("ninfer")

HOST_HEADROOM = GIB
"""Pinned memory cannot be swapped, so this much is left for the process itself and for the system."""
EXPERT_SLOTS, STREAMING_SLOTS = 4, 2
"""A server's default slots when their state takes the place of cached experts, and of resident layers."""
LINK_CHUNK = 1024
"""The smallest default prefill chunk when weights cross the link: a GeForce's compute about hides their copies."""
SHARE_STEPS = 4096


@gc_paused()
def fit_model(
    artifact: Artifact, factory: BackendFactory, options: RuntimeOptions, native_context: int, tokenizer_size: int
) -> MemoryLayout:
    """Keep all weights on the GPU if they leave room for the context, and otherwise move as few as possible."""
    fitter, placement = Fitter(artifact, factory, options, native_context, tokenizer_size), options.placement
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

    spare, resident = whole.plan.free - whole.plan.weights - whole.plan.state, None
    with suppress(ShortageError):  # Planning takes seconds, so what no prefill chunk could make fit is not tried.
        resident = fitter.fit() if spare >= 0 else None
    if resident and resident.pages >= fitter.ample:
        return resident
    # Streaming is so slow that a dense model which runs without it keeps a shorter context instead.
    may_stream = resident is None or bool(movable.experts)
    try:
        layout = None
        if movable.embedding and (not may_stream or spare + movable.embedding >= fitter.ample * whole.plan.page):
            with suppress(ShortageError):
                layout = fitter.fit(Offload(embedding=True))
        if may_stream and (layout is None or layout.pages < fitter.ample):
            layout = _fit_over_the_link(fitter, movable)
        if resident and (layout is None or layout.pages <= resident.pages):
            return resident
        assert layout is not None
        return replace(_within_host_memory(fitter, layout), fallback=resident)
    except ShortageError:
        if resident is None:
            raise
        return resident


def pinned(artifact: Artifact, layout: MemoryLayout, progress: Progress) -> MemoryLayout:
    """Pin the host memory of a layout's weights. If the driver refuses, return its fallback or raise."""
    if layout.backend.offloader is None or not layout.offloaded.total:
        return layout
    try:
        layout.backend.offloader.pin(progress)
    except PinError as error:
        if layout.fallback is None:
            raise ShortageError(host_shortage(artifact, layout, error.granted, pinning=True)) from None
        log.warning("%s, so all weights stay on the GPU, with a context of %s", error, f"{layout.fallback.context:,}")
        return layout.fallback
    return layout


def _fit_over_the_link(fitter: Fitter, movable: OffloadedBytes) -> MemoryLayout:
    """Give the context its pages, and the rest of the GPU to cached experts, or else to resident layers."""
    options, host_experts = fitter.options, bool(movable.experts)
    slots = options.slots or min(EXPERT_SLOTS if host_experts else STREAMING_SLOTS, fitter.factory.max_slots)
    base = Offload(embedding=True, stream_experts_from=options.placement.expert_stream_tokens)
    if (cache_mib := options.placement.expert_cache_mib) is not None:
        base = replace(base, cached_share=min(cache_mib * MIB / movable.experts, 1))

    # Every pass copies the uncached experts, so they keep the largest chunk that fits. Its scratch costs few of them.
    smallest = fitter.chunk if options.prefill_chunk else min(fitter.chunk, LINK_CHUNK)
    chunk = fitter.chunk if host_experts else smallest
    while True:
        planned = fitter.planned(chunk, slots, base, host_experts)
        if fitter.pages(planned, fitter.preferred_headroom) >= fitter.ample or chunk <= smallest:
            break
        chunk = max(chunk // 2, smallest)

    def cached(share: float) -> Offload:
        return replace(base, cached_share=share) if cache_mib is None else base

    def resident(share: float) -> Offload:
        return replace(base, streamed_share=1 - share)

    # A desktop's extra headroom gives way before an MoE streams its other matrices, or a dense model is refused.
    for offload in (cached,) if cache_mib else (cached, resident) if host_experts else (resident,):
        for headroom in (fitter.preferred_headroom, fitter.headroom):
            if layout := _with_largest_share(fitter, planned, offload, headroom):
                return layout
    planned = fitter.placed(planned, base if cache_mib else resident(0))
    if (pages := fitter.pages(planned, fitter.headroom)) < fitter.needed:
        shortage = fitter.shortage(planned, pages)
        raise ShortageError(f"{shortage}, or lower --expert-cache-mib") if cache_mib else shortage
    return fitter.layout(planned, pages)


def _with_largest_share(
    fitter: Fitter, planned: Planned, offload: Callable[[float], Offload], headroom: int
) -> MemoryLayout | None:
    """Find the largest share, from 0 to 1, that `offload` can keep on the GPU beside the context."""

    def is_too_large(step: int) -> bool:
        return fitter.pages(fitter.placed(planned, offload(step / SHARE_STEPS)), headroom) < fitter.ample

    if is_too_large(0):
        return None
    largest = bisect_left(range(SHARE_STEPS + 1), True, lo=1, key=is_too_large) - 1
    planned = fitter.placed(planned, offload(largest / SHARE_STEPS))
    return fitter.layout(planned, fitter.pages(planned, headroom))


def _within_host_memory(fitter: Fitter, layout: MemoryLayout) -> MemoryLayout:
    spare = max(fitter.factory.free_host_bytes - HOST_HEADROOM, 0)
    if layout.plan.host > spare:
        raise ShortageError(host_shortage(fitter.artifact, layout, spare, pinning=False))
    return layout
