"""Chooses the GPU or the CPU, and opens a factory of backends for it."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cache, partial

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NoGpuError
from ninfer_cli.base.memory import MIB, free_host_bytes
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.options import MAX_DEFAULT_SLOTS, RuntimeOptions
from ninfer_cli.gpu.device import Device
from ninfer_cli.model import read_config
from ninfer_cli.ops.backend import Backend
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.runtime.dispatch import DispatchTable
from ninfer_cli.ops.reference import ReferenceBackend

log = logging.getLogger("ninfer")

GPU_PREFILL_CHUNK = 8192
SERVING_PREFILL_CHUNK = 4096
"""A server's chunk prefills nearly as fast, and a new request or a cancellation waits half as long for it."""
CPU_PREFILL_CHUNK = 256
CPU_SLOTS = 8
DRIVER_BYTES = 256 << 20
"""The driver allocates this much after the start: 1 MiB for each CUDA graph, and the rest for cuBLAS and kernels."""
HOST_CACHE_BYTES = 8 << 30
HOST_CACHE_SHARE = 4
"""Pinned memory cannot be swapped, so by default the cache takes at most one part in this many of what is free."""
DESKTOP_HEADROOM = 1536 * MIB
"""A desktop's windows come and go. Under Windows, a card that is full spills to host memory and slows to a crawl."""
INTEGRATED_HEADROOM_SHARE = 16
"""An integrated GPU leaves one part in this many of the free memory to the system and to this process."""

MakeBackend = Callable[[BackendConfig], Backend]


@dataclass(frozen=True)
class BackendFactory:
    """Makes backends. Any number may be planned, and one started, which then owns the devices."""

    make_backend: MakeBackend
    prefill_chunk: int
    memory: str
    """The name of its memory in error messages."""
    close: Callable[[], None] = lambda: None
    """Closes the devices, if no backend was started."""
    no_gpu: str | None = None
    """The reason why `--backend auto` fell back to the CPU."""
    max_slots: int = CPU_SLOTS
    host_cache_bytes: int = 0
    """The default size of the host cache. `max_slots` also only bounds a default."""
    min_headroom: int = 0
    shared_headroom: int = 0
    """The default headroom in bytes, where a desktop or the system uses the same memory."""
    integrated: bool = False
    """Whether it is a GPU whose memory is the host's."""
    fast_int8: bool = False
    """See `BackendConfig.fast_int8`."""
    free_host_bytes: int = field(default_factory=lambda: free_host_bytes())


def open_factory(
    options: RuntimeOptions, artifact: Artifact, progress: Progress, make_backend: MakeBackend | None = None
) -> BackendFactory:
    options.placement.check_stages(read_config(artifact).layers)
    if make_backend is not None:
        return BackendFactory(make_backend, GPU_PREFILL_CHUNK, "memory")
    if options.placement.backend == "cpu":
        return _cpu(options)
    try:
        return gpu_factory(options, artifact, progress)
    except NoGpuError as error:
        if options.placement.backend == "cuda":
            raise
        return _cpu(options, no_gpu=str(error))


def _cpu(options: RuntimeOptions, no_gpu: str | None = None) -> BackendFactory:
    if len(options.placement.devices) > 1:
        log.info("on the CPU, the stages of --devices run as one")
    return BackendFactory(ReferenceBackend, CPU_PREFILL_CHUNK, "memory to run on the CPU", no_gpu=no_gpu)


def gpu_factory(
    options: RuntimeOptions, artifact: Artifact, progress: Progress, open_device: Callable[[int], Device] | None = None
) -> BackendFactory:
    """`open_device` takes a GPU's index, and by default opens the real one."""
    from ninfer_cli.engine.load.int8 import has_fast_int8
    from ninfer_cli.engine.load.layer_split import split_layers
    from ninfer_cli.gpu.cuda_device import CudaDevice
    from ninfer_cli.ops.cuda.gemm.fp4 import has_fp4

    open_device = open_device or CudaDevice
    gpus, tables = options.placement.gpus, dict[int, DispatchTable]()
    with ExitStack() as opened:
        devices = [opened.enter_context(closing(open_device(gpu))) for gpu in gpus]
        if options.device_profile != "off":
            from ninfer_cli.engine.autotune.startup import startup_configs

            tokens = _max_pass_tokens(options)
            for gpu, device in dict(zip(gpus, devices, strict=True)).items():
                tables[gpu] = startup_configs(options, artifact, tokens, device, partial(open_device, gpu), progress)
        fast_int8 = all(
            has_fast_int8(options, artifact, device.card, partial(open_device, gpu))
            for gpu, device in dict(zip(gpus, devices, strict=True)).items()
        )
        if options.numerics.prefill_a4 and not any(has_fp4(device.card) for device in devices):
            log.warning("--prefill-a4 has no effect: it needs an sm_120 card, such as an RTX 5090")
        close = opened.pop_all().close
    split = cache(partial(split_layers, artifact, options, devices))

    def make_backend(config: BackendConfig) -> Backend:
        from ninfer_cli.ops.cuda.backend import CudaBackend
        from ninfer_cli.ops.cuda.stage import StageDevice

        counts = split(config.drafter) if len(devices) > 1 else [0]
        shares = zip(devices, counts, gpus, strict=True)
        stages = [StageDevice(*each, tables.get(each[-1]), options.kernel_wait) for each in shares]
        return CudaBackend(stages, config, graphs=options.cuda_graph)

    free_host, integrated = free_host_bytes(), any(device.card.integrated for device in devices)
    return BackendFactory(
        make_backend,
        _gpu_chunk(options),
        "GPU memory",
        close=close,
        min_headroom=DRIVER_BYTES,
        max_slots=MAX_DEFAULT_SLOTS,
        host_cache_bytes=0 if integrated else min(HOST_CACHE_BYTES, free_host // HOST_CACHE_SHARE),
        shared_headroom=max(map(_shared_headroom, devices)),
        integrated=integrated,
        fast_int8=fast_int8,
        free_host_bytes=free_host,
    )


def _shared_headroom(device: Device) -> int:
    if device.card.integrated:
        return max(DESKTOP_HEADROOM, device.free_bytes() // INTEGRATED_HEADROOM_SHARE)
    return DESKTOP_HEADROOM if device.card.has_desktop else 0


def _gpu_chunk(options: RuntimeOptions) -> int:
    return SERVING_PREFILL_CHUNK if options.prefix_cache and options.slots != 1 else GPU_PREFILL_CHUNK


def _max_pass_tokens(options: RuntimeOptions) -> int:
    """Return an upper bound on the tokens in one pass, before the memory is planned."""
    chunk = options.prefill_chunk or _gpu_chunk(options)
    return min(chunk, options.kv_capacity or options.max_slots * (options.max_context or chunk))
