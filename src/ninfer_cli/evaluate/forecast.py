"""Foresees where a model's weights would go on a card, and how fast its bandwidths would let it decode."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.memory import GIB, MIB
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.load.backends import BackendFactory, gpu_factory
from ninfer_cli.engine.load.fit import fit_model
from ninfer_cli.engine.load.notices import streaming_advice
from ninfer_cli.engine.load.weights import as_loaded
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.evaluate.bench.roofline import count_work
from ninfer_cli.gpu.absent_device import AMPLE_BYTES, AbsentDevice, absent_card
from ninfer_cli.gpu.device import host_buffer
from ninfer_cli.model import read_config
from ninfer_cli.ops.cuda.offload.lookahead import time_copy
from ninfer_cli.ops.offload import OffloadedBytes

STATED_CAPABILITY = 89
STATED_OVERHEAD = 0.8 * GIB
"""What the driver and the CUDA context take of a card's size."""
STATED_MEMORY_RATES = (250e9, 500e9, 1000e9)
"""These span the GeForce cards."""
STATED_LINK_RATES = (12.5e9, 25e9, 50e9)
"""What sixteen lanes of PCIe 3, 4 and 5 carry in practice."""
PROBE_BYTES = 16 * MIB


@dataclass(frozen=True)
class Bound:
    """The decode rate of one sequence on an empty context, without drafts, that two bandwidths allow."""

    memory_bytes_per_second: float
    link_bytes_per_second: float | None
    """None if no weights cross the link."""
    tokens_per_second: float


@dataclass(frozen=True)
class Forecast:
    """The start of `ninfer run`. The field names, nested ones too, are JSON keys, and sizes are in bytes."""

    processor: str
    free: int
    context: int
    prefill_chunk: int
    gpu_weights: int
    """This includes the cached experts, and the buffers that other weights are copied to."""
    kv: int
    other: int
    host: int
    offloaded: OffloadedBytes
    link_bytes_per_token: int
    """With uniform routing, which is the worst case."""
    bounds: list[Bound]
    advice: str | None
    drafts: str | None
    """What `--spec auto` would say of its choice."""


def forecast(artifact: Artifact, options: RuntimeOptions, gpu_gib: float | None) -> Forecast:
    """Plan for the GPU as it is now, or for one of `gpu_gib` with ample host memory. Raises as the start would."""
    artifact, config = as_loaded(artifact, options), read_config(artifact)
    options = replace(options, device_profile="off")
    options.placement.check_stages(config.layers)
    factory = gpu_factory(options, artifact, silent) if gpu_gib is None else stated_factory(gpu_gib, options, artifact)
    with closing(factory):
        layout = fit_model(artifact, factory, options, config.native_context, config.vocab_size)

    plan, offloaded = layout.plan, layout.offloaded
    missed = 1 - offloaded.cached_experts / offloaded.experts if offloaded.experts else 0
    link_bytes = offloaded.streamed + round(missed * offloaded.token_experts)
    step_bytes = count_work(artifact, options.numerics.kv_dtype, options.numerics.gdn_state_fp16).step_bytes(1, 0)
    memory_rates, link_rates = (
        (STATED_MEMORY_RATES, STATED_LINK_RATES) if gpu_gib else _rates(options.placement.gpus[0])
    )
    bounds = [
        Bound(memory, link, 1 / max(step_bytes / memory, link_bytes / link if link else 0))
        for link in (link_rates if link_bytes else [None])
        for memory in memory_rates
    ]
    return Forecast(
        processor=layout.backend.description,
        free=plan.free,
        context=layout.context,
        prefill_chunk=layout.prefill_chunk,
        gpu_weights=plan.weights,
        kv=layout.pages * plan.page,
        other=plan.state + plan.scratch,
        host=plan.host,
        offloaded=offloaded,
        link_bytes_per_token=link_bytes,
        bounds=bounds,
        advice=streaming_advice(artifact, layout) if offloaded.streamed else None,
        drafts=layout.spec_notice,
    )


def stated_factory(gpu_gib: float, options: RuntimeOptions, artifact: Artifact) -> BackendFactory:
    """Make backends that can only be planned, for cards of this size on a host with ample memory."""
    card = replace(absent_card(STATED_CAPABILITY), name=f"card of {gpu_gib:g} GiB")
    free = max(int(gpu_gib * GIB - STATED_OVERHEAD), 0)
    factory = gpu_factory(options, artifact, silent, lambda index: AbsentDevice(card, free))
    return replace(factory, free_host_bytes=AMPLE_BYTES)


def _rates(index: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the GPU's nominal memory bandwidth, and the measured rate of its link."""
    from ninfer_cli.gpu.cuda_device import CudaDevice
    from ninfer_cli.gpu.driver import memory_bandwidth

    with closing(CudaDevice(index)) as device:
        copy = partial(device.upload, device.allocate(PROBE_BYTES), host_buffer(device, PROBE_BYTES))
        return (memory_bandwidth(index),), (PROBE_BYTES / time_copy(device, copy),)
