"""What users are told about weights in host memory: where they went, what that costs, and what would fit."""

import logging

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hub.catalogue import Published, catalogue
from ninfer_cli.artifact.summary import bound_totals
from ninfer_cli.base.memory import GIB, MIB
from ninfer_cli.engine.load.memory import MemoryLayout, amount
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.gpu.driver import under_wsl
from ninfer_cli.model.drafters import held_drafters
from ninfer_cli.ops.batch import PAGE_TOKENS

log = logging.getLogger("ninfer")

QUANT_BITS = {
    "Q8_0": 8.5,
    "Q6_K": 6.6,
    "Q5_K_M": 5.7,
    "Q4_K_M": 4.9,
    "IQ4_XS": 4.5,
    "Q3_K_M": 4.0,
    "IQ3_XXS": 3.3,
    "IQ2_M": 2.9,
    "IQ2_XXS": 2.4,
}
"""The usual bits a weight of llama.cpp's quants, over a whole file, largest first."""
MIN_ADVISED_CONTEXT = 2048


def describe_offload(layout: MemoryLayout) -> str:
    """Say what is in host memory."""
    offloaded, parts = layout.offloaded, []
    if offloaded.experts:
        share, cached = offloaded.cached_experts / offloaded.experts, _gib(offloaded.cached_experts)
        parts.append(f"the experts ({_gib(offloaded.experts)}, of which the GPU caches {share:.0%}, {cached})")
    if offloaded.streamed:
        parts.append(f"{_gib(offloaded.streamed)} of the layers")
    if offloaded.embedding:
        parts.append(f"the embedding ({_gib(offloaded.embedding)})")
    return " and ".join(parts)


def announce_offload(artifact: Artifact, layout: MemoryLayout, options: RuntimeOptions) -> None:
    """Log one line for a started layout, if it has weights on the host."""
    offloader, offloaded = layout.backend.offloader, layout.offloaded
    if offloader is None or not offloaded.total:
        return
    line = f"host memory holds {describe_offload(layout)}; the context is {layout.context:,} tokens"
    if layout.config.slots > 1:
        line += f", and {layout.config.slots} slots share a KV cache of {layout.pages * PAGE_TOKENS:,}"
    cache, asked = layout.host_pages * layout.plan.page, options.prefix_cache * (options.host_cache_mib or 0) * MIB
    if cache + layout.plan.page < asked:
        log.warning("beside the weights, --host-cache-mib is too much for the host; using %d", cache // MIB)
    if not offloaded.streamed:
        log.info("%s", line)
        return
    seconds = offloader.streaming_seconds
    cost = f"Every step copies those layers at {offloaded.streamed / seconds / 1e9:.0f} GB/s"
    cost += f", so decode is at most {1 / seconds:.1f} tok/s without drafts (--spec {_drafter(artifact)})"
    log.warning("%s. %s. %s", line, cost, streaming_advice(artifact, layout))


def streaming_advice(artifact: Artifact, layout: MemoryLayout) -> str:
    """Say how a layout with streamed layers could do without."""
    offloaded, plan = layout.offloaded, layout.plan
    ways = [
        "use a smaller model"
        if offloaded.experts
        else f"use {smaller_file(artifact, plan.weights + offloaded.embedding)}"
    ]
    pages = layout.pages - offloaded.streamed // plan.page - 1 if plan.page else 0
    pages = layout.fallback.pages if layout.fallback else pages
    if pages * PAGE_TOKENS >= MIN_ADVISED_CONTEXT:
        ways.append(f"give --max-context {pages * PAGE_TOKENS}")
    if layout.tower and layout.tower.memory.weights >= offloaded.streamed:
        ways.append("give --vision-residency overlay")
    return f"To keep them on the GPU, {', or '.join(reversed(ways))}"


def host_shortage(artifact: Artifact, layout: MemoryLayout, available: int, pinning: bool) -> str:
    """Say that a layout's weights need more host memory than is `available`, or than the driver will pin."""
    needed = layout.offloaded.total if pinning else layout.plan.host
    cause = f"only {amount(available)} could be pinned" if pinning else f"{amount(available)} can be spared"
    remedy = "give WSL2 more memory in .wslconfig" if under_wsl() else "free some host memory"
    fitting = max(_model_bytes(layout) - (needed - available), layout.plan.weights)
    return (
        f"not enough host memory: the weights that do not fit the GPU need {amount(needed)}, and {cause}; "
        f"{remedy}, or use {smaller_file(artifact, fitting)}"
    )


def smaller_file(artifact: Artifact, size: int) -> str:
    """Describe a file of at most `size` bytes, with the largest such quant of this model and listed model."""
    bits = size * 8 / bound_totals(artifact.directory, "text/")["values"]
    quants = [f"this model as {name}" for name, usual in QUANT_BITS.items() if usual <= bits]
    listed = {name: each.bytes for name, each in catalogue().items() if isinstance(each, Published)}
    names = sorted((name for name in listed if listed[name] <= size), key=lambda name: -listed[name])
    examples = " or ".join(quants[:1] + names[:1])
    return f"a file of up to {size / 1e9:.1f} GB" + (f", such as {examples}" if examples else "")


def _drafter(artifact: Artifact) -> str:
    """Name the drafter that takes the least memory from streamed layers."""
    return next(iter(held_drafters(artifact)), "ngram")


def _model_bytes(layout: MemoryLayout) -> int:
    return layout.plan.weights - layout.offloaded.cached_experts + layout.offloaded.total


def _gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB"
