"""`ninfer compile`."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.flags import common
from ninfer_cli.cli.flags.common import flag_groups
from ninfer_cli.cli.flags.runtime import VISION_DETAILS, RuntimeFlags
from ninfer_cli.cli.terminal import console

if TYPE_CHECKING:
    from ninfer_cli.artifact.artifact import Artifact
    from ninfer_cli.engine.options import RuntimeOptions
    from ninfer_cli.gpu.device import Card, Kernel

SM_COUNT_HELP = (
    "The card's SMs, on which kernel configs depend; 'ninfer doctor' prints it. By default, the tier's usual card's."
)
EXAMPLES = "ninfer compile qwen38-27b --arch 86"


@flag_groups(without=("placement", "kv_headroom_mib", "cuda_graph", *VISION_DETAILS, "device_profile_path"))
def command(
    model: common.Model,
    arch: Annotated[str, typer.Option(metavar="NN", help="The card's compute capability: 86, 8.6 or sm_86.")],
    sm_count: Annotated[
        int | None, typer.Option("--multiprocessors", metavar="N", min=1, max=1024, help=SM_COUNT_HELP)
    ] = None,
    runtime_flags: RuntimeFlags = RuntimeFlags(),
    log_level: common.LogLevel = "info",
) -> None:
    """Fill the kernel cache for a model and a card, without a GPU.

    Every kernel config that a profile could pick is compiled; with --device-profile off, only the defaults.
    """
    from ninfer_cli.artifact.artifact import Artifact
    from ninfer_cli.cli.terminal.fetching import model_file
    from ninfer_cli.gpu.absent_device import absent_card
    from ninfer_cli.gpu.compile.cache import KernelCache
    from ninfer_cli.gpu.compile.nvrtc import check_target
    from ninfer_cli.gpu.tiers import TIERS, nearest_tier

    options = runtime_flags.chosen()
    card = absent_card(_capability(arch), sm_count)
    check_target(card.capability)
    cache = KernelCache(card.capability, tier=card.tier)
    cache.require_folder()
    with (
        closing(cache),
        console.progress_bars() as progress,
        Artifact.open(model_file(model, options, progress)) as artifact,
    ):
        kernels = list(dict.fromkeys(_all_kernels(artifact, options, card)))
        if sm_count is None:
            usual = TIERS[nearest_tier(card.capability)].usual_card
            message = "assuming the %s's %s SMs; for another card give --multiprocessors"
            console.log.info(message, usual, card.sm_count)
        cache.fetch(kernels, progress)
    if not cache.writable:
        raise NinferError(f"some kernels could not be written to {cache.folder}")
    target = f"{card.name} (tier {card.tier}, {card.sm_count} SMs)"
    print(f"{len(kernels)} kernels for {target} are in {cache.folder}")


def _capability(arch: str) -> int:
    match = re.fullmatch(r"(?:sm_?)?([1-9][0-9]?)\.?([0-9])a?", arch)
    if match is None:
        raise NinferError(f"--arch takes a compute capability such as 75, 86 or 120, not {arch!r}")
    return int(match[1] + match[2])


def _all_kernels(artifact: "Artifact", options: "RuntimeOptions", card: "Card") -> Iterator["Kernel"]:
    """Yield the kernels of every start that these options may lead to, as the card's memory and speed decide."""
    from ninfer_cli.engine.load.int8 import card_decides_int8
    from ninfer_cli.engine.load.weights import automatic_specs
    from ninfer_cli.engine.options import MAX_DEFAULT_SLOTS
    from ninfer_cli.model import read_config

    if (asked := options.speculation) and asked.kind == "auto":
        yield from _all_kernels(artifact, replace(options, speculation=None), card)
        for spec in automatic_specs(artifact, options):
            named = replace(asked, kind=spec.drafter or "ngram", proposal_head=spec.proposal_head)
            with suppress(NinferError):  # A start passes over such a drafter too.
                yield from _all_kernels(artifact, replace(options, speculation=named), card)
        return
    # Decoding and verifying many sequences need kernels that one does not.
    starts = [replace(options, slots=slots) for slots in (1, MAX_DEFAULT_SLOTS)]
    if not isinstance(read_config(artifact).mlp, int):  # On most cards, the experts are on the host.
        starts += [start.updated(expert_residency="host") for start in starts]
    for start in starts:
        yield from _kernels(artifact, start, card, fast_int8=False)
        if card_decides_int8(start, artifact, card):
            yield from _kernels(artifact, start, card, fast_int8=True)


def _kernels(artifact: "Artifact", options: "RuntimeOptions", card: "Card", fast_int8: bool) -> list["Kernel"]:
    """Start the model as `run` would, up to where it asks for its kernels."""
    from ninfer_cli.base.progress import silent
    from ninfer_cli.engine.load.backends import open_factory
    from ninfer_cli.engine.load.fit import fit_model
    from ninfer_cli.engine.load.weights import as_loaded, resolve_spec
    from ninfer_cli.gpu.absent_device import AMPLE_BYTES, AbsentDevice
    from ninfer_cli.model import build_model, read_config
    from ninfer_cli.model.drafters import build_drafter
    from ninfer_cli.ops.cuda.backend import CudaBackend
    from ninfer_cli.text.tokens.tokenizer import Tokenizer

    artifact = as_loaded(artifact, options)
    factory = open_factory(options, artifact, silent, partial(CudaBackend.on, AbsentDevice(card)))
    factory = replace(factory, free_host_bytes=AMPLE_BYTES, fast_int8=fast_int8)
    tokenizer_size = Tokenizer(artifact.resource).tokenizer_size
    layout = fit_model(artifact, factory, options, read_config(artifact).native_context, tokenizer_size)
    kernels = _asked_for(partial(layout.tower.start, silent)) if layout.tower else []
    with closing(CudaBackend.on(AbsentDevice(card), layout.config)) as backend:
        decoder, picked = build_model(artifact, backend.ops), backend.ops.dispatcher.picked
        spec = resolve_spec(artifact, options)
        drafter = (
            build_drafter(artifact, backend.draft_ops, decoder, spec.drafter, spec.proposal_head)
            if spec.drafter
            else None
        )
        backend.plan(decoder, drafter)
        if options.device_profile != "off":
            # A backend keeps the kernels of all its plans, so each plan takes every operation's next candidate.
            candidates = {pick: list(pick[0].candidates(card, pick[1]).values()) for pick in picked}
            for index in range(1, max(map(len, candidates.values()))):
                picked.update({pick: choices[index % len(choices)] for pick, choices in candidates.items()})
                backend.plan(decoder, drafter)
        return kernels + _asked_for(partial(backend.start, 1, silent))


def _asked_for(start: Callable[[], None]) -> list["Kernel"]:
    """Return the kernels that `start` tries to load on an absent device."""
    from ninfer_cli.gpu.absent_device import CannotLoadError

    try:
        start()
    except CannotLoadError as stop:
        return stop.kernels
    raise AssertionError("it started without loading a kernel")
