"""Measures how large a model's weights may be on this GPU, so that a quant can be chosen before it is fetched."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.vision import VISION
from ninfer_cli.artifact.hub.choice import Budget
from ninfer_cli.artifact.hub.quants import MMPROJ, MTP
from ninfer_cli.artifact.hub.resolve import Needs
from ninfer_cli.base.errors import NoGpuError
from ninfer_cli.base.memory import HOST_HEADROOM
from ninfer_cli.base.progress import silent
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.engine.load.backends import BackendFactory, gpu_factory
from ninfer_cli.engine.load.fit import LINK_CHUNK
from ninfer_cli.engine.load.memory import Fitter, held_bytes
from ninfer_cli.engine.load.weights import as_loaded
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.gpu.driver import installed_cuda_version
from ninfer_cli.model import read_config
from ninfer_cli.model.drafters import held_drafters
from ninfer_cli.ops.backend import MemoryPlan
from ninfer_cli.ops.cuda.support import MissingKernelError
from ninfer_cli.ops.offload import Offload

SHORT_CONTEXT = 8192
"""A dense model gives up context down to this before it gives up bits."""

OpenFactory = Callable[[RuntimeOptions, Artifact], BackendFactory]


def needs_of(options: RuntimeOptions, open_factory: OpenFactory | None = None) -> Needs:
    """Say what a start with these options asks of its model. `open_factory` stands in for this machine's GPUs."""
    kind = options.speculation and options.speculation.kind
    sidecars = (MMPROJ,) * (options.vision is not None and options.mmproj is None) + (MTP,) * (kind == "mtp")
    needs = Needs(sidecars, optional_sidecars=(MTP,) * (kind == "auto"))
    if kind == "auto":  # Its drafter gives way, so it must not cost the model any bits.
        options = replace(options, speculation=None)
    if open_factory is None and (options.placement.backend == "cpu" or not installed_cuda_version()):
        return needs
    open_factory = open_factory or partial(gpu_factory, progress=silent)
    return replace(
        needs, measure=partial(_measure, options, open_factory), check=partial(_check, options, open_factory)
    )


def _check(options: RuntimeOptions, open_factory: OpenFactory, artifact: Artifact) -> None:
    """Refuse a model that the GPU cannot run, if there is a GPU."""
    from ninfer_cli.engine.load.kernels import missing_kernel

    if refusal := missing_kernel(artifact):
        with suppress(NoGpuError), closing(open_factory(replace(options, device_profile="off"), artifact)):
            raise refusal


def _measure(
    options: RuntimeOptions, open_factory: OpenFactory, artifact: Artifact, sidecars: Mapping[str, int]
) -> Budget | None:
    """A model that runs only on the CPU has no budget. It may still be downloaded and inspected."""
    with suppress(MissingKernelError):
        return _budget(options, open_factory, artifact, sidecars)
    return None


def _budget(
    options: RuntimeOptions, open_factory: OpenFactory, artifact: Artifact, sidecars: Mapping[str, int]
) -> Budget | None:
    """Plan as `fit_model` does. A drafter or a tower that the artifact does not hold yet counts by its file's size."""
    config, held = read_config(artifact), held_drafters(artifact)
    options.placement.check_stages(config.layers)
    options = replace(
        options,
        device_profile="off",
        vision=options.vision if VISION in artifact.components else None,
        speculation=options.speculation if held else None,
    )
    beside = (0 if options.vision else sidecars.get(MMPROJ, 0)) + (0 if held else sidecars.get(MTP, 0))
    artifact = as_loaded(artifact, options)
    try:
        factory = open_factory(options, artifact)
    except NoGpuError:
        return None
    with closing(factory):
        fitter = Fitter(artifact, factory, options, config.native_context, config.vocab_size)

        def scale(plan: MemoryPlan, pages: int) -> float:
            stages = plan.parts or (plan,)
            spare = (each.free - fitter.preferred_headroom - beside - held_bytes(each, pages) for each in stages)
            on_gpu = min(1 + more / each.weights for more, each in zip(spare, stages, strict=True))
            return min(on_gpu, (factory.free_host_bytes - HOST_HEADROOM) / plan.host) if plan.host else on_gpu

        chunk, slots = options.prefill_chunk or min(fitter.chunk, LINK_CHUNK), options.slots or 1
        planned, offload = fitter.declared(chunk, slots), Offload(embedding=True)
        if (offloader := planned.backend.offloader) and options.placement.expert_residency != "device":
            planned = fitter.placed(planned, offload)
            if offloader.movable.experts:
                tight = scale(fitter.declared(chunk, slots, offload, host_experts=True).plan, fitter.ample)
                return Budget(scale(planned.plan, fitter.ample), tight, "with its experts in host memory")
        short = min(fitter.ample, max(fitter.needed, pages_for(SHORT_CONTEXT)))
        return Budget(scale(planned.plan, fitter.ample), scale(planned.plan, short), "with a shorter context")
