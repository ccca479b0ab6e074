"""`ninfer compile`."""

import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.flags import common as options
from ninfer_cli.cli.flags import numerics as model_flags
from ninfer_cli.cli.flags import speculation as speculation_flags
from ninfer_cli.cli.flags.groups import with_flag_groups
from ninfer_cli.cli.terminal import console

if TYPE_CHECKING:
    from ninfer_cli.artifact.artifact import Artifact
    from ninfer_cli.engine.options import RuntimeOptions
    from ninfer_cli.gpu.device import Card, Kernel

MAX_SM_COUNT = 1024
SM_COUNT_HELP = "Schedules depend on it; 'ninfer doctor' prints it. By default, that of the tier's usual card."


@with_flag_groups
def command(
    model: options.Model,
    arch: Annotated[str, typer.Option(metavar="NN", help="The card's compute capability: 86, 8.6 or sm_86.")],
    sm_count: Annotated[
        int | None, typer.Option("--multiprocessors", metavar="N", min=1, max=MAX_SM_COUNT, help=SM_COUNT_HELP)
    ] = None,
    max_context: options.MaxContext = None,
    kv_capacity: options.KvCapacity = None,
    prefill_chunk: options.PrefillChunk = None,
    kv_dtype: options.KvDtype = "bf16",
    prefill_a8: model_flags.PrefillA8 = None,
    vision: options.Vision = False,
    numerics: model_flags.Flags = model_flags.DEFAULTS,
    device_profile: options.DeviceProfile = "auto",
    drafting: speculation_flags.Flags = speculation_flags.DEFAULTS,
    log_level: options.LogLevel = "info",
) -> None:
    """Fill the kernel cache for a model and a card, without a GPU.

    Every schedule that a profile could pick is compiled; with --device-profile off, only the defaults.
    """
    from ninfer_cli.artifact.artifact import Artifact
    from ninfer_cli.artifact.hub.catalogue import resolve
    from ninfer_cli.engine.options import MAX_DEFAULT_SLOTS, RuntimeOptions, VisionOptions
    from ninfer_cli.gpu.absent_device import absent_card
    from ninfer_cli.gpu.compile.cache import KernelCache
    from ninfer_cli.gpu.compile.nvrtc import check_target
    from ninfer_cli.gpu.tiers import TIERS, nearest_tier

    console.set_up_logging(log_level)
    speculation = speculation_flags.chosen(drafting)
    settings = RuntimeOptions.of(
        max_context=max_context,
        kv_capacity=options.kv_capacity_tokens(kv_capacity),
        prefill_chunk=prefill_chunk,
        kv_dtype=kv_dtype,
        prefill_a8=prefill_a8,
        device_profile=device_profile,
        speculation=speculation,
        vision=VisionOptions() if vision else None,
    )
    settings = numerics.applied(settings)
    card = absent_card(_capability(arch), sm_count)
    check_target(card.capability)
    cache = KernelCache(card.capability, tier=card.tier)
    cache.require_folder()
    with console.progress_bars() as progress, Artifact.open(resolve(model, progress)) as artifact:
        # Rounds of many sequences take kernels that those of one do not.
        starts = [replace(settings, slots=slots) for slots in ((1, MAX_DEFAULT_SLOTS) if speculation else (1,))]
        kernels = list(dict.fromkeys(kernel for start in starts for kernel in _kernels(artifact, start, card)))
        if sm_count is None:
            usual = TIERS[nearest_tier(card.capability)].usual_card
            message = "assuming the %s's %s multiprocessors; for another card give --multiprocessors"
            console.log.info(message, usual, card.sm_count)
        cache.fetch(kernels, progress)
    if not cache.writable:
        raise NinferError(f"some kernels could not be written to {cache.folder}")
    target = f"{card.name} (tier {card.tier}, {card.sm_count} multiprocessors)"
    print(f"{len(kernels)} kernels for {target} are in {cache.folder}")


def _capability(arch: str) -> int:
    match = re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])a?", arch)
    if match is None:
        raise NinferError(f"--arch takes a compute capability such as 75, 86 or 120, not {arch!r}")
    return int(match[1] + match[2])


def _kernels(artifact: "Artifact", settings: "RuntimeOptions", card: "Card") -> list["Kernel"]:
    """Start the model as `run` would, up to where it asks for its kernels."""
    from functools import partial

    from ninfer_cli.base.progress import silent
    from ninfer_cli.engine.load.backends import open_factory
    from ninfer_cli.engine.load.memory import fit_model
    from ninfer_cli.engine.load.weights import as_loaded, resolve_spec
    from ninfer_cli.gpu.absent_device import AbsentDevice
    from ninfer_cli.model import build_model, read_config
    from ninfer_cli.model.drafters import build_drafter
    from ninfer_cli.ops.cuda.backend import CudaBackend
    from ninfer_cli.text.tokens.tokenizer import Tokenizer

    artifact = as_loaded(artifact, settings)
    factory = open_factory(settings, artifact, silent, partial(CudaBackend.on, AbsentDevice(card)))
    native_context, tokenizer_size = (
        read_config(artifact).native_context,
        Tokenizer(artifact.resource).tokenizer_size,
    )
    layout = fit_model(artifact, factory, settings, native_context, tokenizer_size)
    kernels = _asked_for(partial(layout.tower.start, silent)) if layout.tower else []
    with closing(CudaBackend.on(AbsentDevice(card), layout.config)) as backend:
        decoder, picked = build_model(artifact, backend.ops), backend.ops.dispatcher.picked
        spec = resolve_spec(artifact, settings)
        drafter = (
            build_drafter(artifact, backend.draft_ops, decoder, spec.drafter, spec.proposal_head)
            if spec.drafter
            else None
        )
        backend.plan(decoder, drafter)
        if settings.device_profile != "off":
            # A backend keeps the kernels of all its plans, so each round plans with every operation's next candidate.
            candidates = {pick: list(pick[0].candidates(card, pick[1]).values()) for pick in picked}
            for place in range(1, max(map(len, candidates.values()))):
                picked.update({pick: choices[place % len(choices)] for pick, choices in candidates.items()})
                backend.plan(decoder, drafter)
        return kernels + _asked_for(partial(backend.start, 1, silent))


def _asked_for(start: Callable[[], None]) -> list["Kernel"]:
    from ninfer_cli.gpu.absent_device import CannotLoadError

    try:
        start()
    except CannotLoadError as stop:
        return stop.kernels
    raise AssertionError("it started without loading a kernel")
