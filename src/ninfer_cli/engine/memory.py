"""Fits the context, the KV cache and the prefill chunk into the free memory."""

from dataclasses import dataclass

from ninfer_cli.artifact.container import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.pools import pages_for
from ninfer_cli.engine.processors import Processor
from ninfer_cli.model import build_model
from ninfer_cli.ops.batch import PAGE_TOKENS, Limits
from ninfer_cli.ops.protocol import Backend, MemoryPlan

MIB = 2**20
GIB = 2**30
DEFAULT_HEADROOM_MIB = 512
SMALLEST_PREFILL_CHUNK = 256
AMPLE_CONTEXT = 32_768
"""A default context grows past this only into memory that is spare: prefill speed is not given up for it."""


class ShortageError(NinferError):
    """The model and its context do not fit the free memory."""


@dataclass(frozen=True)
class Layout:
    """A planned backend, and the sizes that fit beside its model."""

    backend: Backend
    limits: Limits
    plan: MemoryPlan
    context: int
    pages: int


def fit_model(
    artifact: Artifact, processor: Processor, options: RuntimeOptions, native_context: int, public_tokens: int
) -> Layout:
    """Plan with ever smaller prefill chunks until the model fits. Nothing is allocated."""
    context = options.max_context or min(native_context, options.kv_capacity or native_context)
    wanted = pages_for(options.kv_capacity) if options.kv_capacity else options.slots * pages_for(context)
    if options.kv_capacity:
        needed = ample = wanted
    elif options.max_context:
        needed, ample = pages_for(context), wanted
    else:
        needed, ample = 1, pages_for(min(context, AMPLE_CONTEXT))
    headroom = MIB * (DEFAULT_HEADROOM_MIB if options.kv_headroom_mib is None else options.kv_headroom_mib)

    chunk = min(options.prefill_chunk or processor.prefill_chunk, wanted * PAGE_TOKENS)
    while True:
        limits = Limits(
            pass_tokens=max(chunk, options.slots),
            slots=options.slots,
            public_tokens=public_tokens,
            kv_dtype=options.kv_dtype,
        )
        backend = processor.make_backend(limits)
        plan = backend.plan(build_model(artifact, backend))
        pages = _pages_that_fit(plan, headroom, wanted)
        if pages >= ample or options.prefill_chunk or chunk <= SMALLEST_PREFILL_CHUNK:
            break
        chunk = max(chunk // 2, SMALLEST_PREFILL_CHUNK)

    if pages < needed:
        raise ShortageError(_shortage(processor, options, plan, headroom, needed, pages))
    return Layout(backend, limits, plan, min(context, pages * PAGE_TOKENS), pages)


def held_bytes(plan: MemoryPlan, pages: int) -> int:
    return plan.weights + plan.state + plan.scratch + pages * plan.page


def _pages_that_fit(plan: MemoryPlan, headroom: int, wanted: int) -> int:
    spare = plan.free - headroom - held_bytes(plan, 0)
    if spare < 0:
        return 0
    return min(wanted, spare // plan.page) if plan.page else wanted


def _shortage(
    processor: Processor, options: RuntimeOptions, plan: MemoryPlan, headroom: int, needed: int, fitting: int
) -> str:
    if fitting:
        flag = "--kv-capacity" if options.kv_capacity else "--max-context"
        advice = f"a context of {fitting * PAGE_TOKENS:,} tokens would fit ({flag} {fitting * PAGE_TOKENS})"
    elif _pages_that_fit(plan, 0, 1):
        advice = "no context would fit; free some memory or lower --kv-headroom-mib"
    else:
        advice = "no context would fit; free some memory or use a smaller model"
    message = (
        f"not enough {processor.memory}: {_amount(held_bytes(plan, needed) + headroom)} needed for "
        f"{needed * PAGE_TOKENS:,} tokens with {headroom // MIB:,} MiB of headroom, {_amount(plan.free)} free; {advice}"
    )
    return f"{message} (no usable GPU: {processor.no_gpu})" if processor.no_gpu else message


def _amount(size: int) -> str:
    return f"{size:,} bytes ({size / GIB:.1f} GiB)"
