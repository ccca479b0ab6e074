"""`ninfer calibrate`, also installed as `ninfer-calibrate`."""

import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ninfer_cli.cli.flags import common
from ninfer_cli.cli.terminal import console
from ninfer_cli.cli.terminal.help import Heading

TIMING = Heading("Timing")
OPERATIONS = Heading("What to tune")
EXAMPLES = """
ninfer calibrate
ninfer calibrate model.gguf --detail
"""


def _fraction(margin: float) -> float:
    if not 0 <= margin < 1:
        raise typer.BadParameter(f"it takes a fraction from 0 to below 1, such as 0.03 for 3%, not {margin:g}")
    return margin


@common.flag_groups()
def command(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="Tune this model's shapes instead of the official 27B's.")
    ] = None,
    device: common.Device = 0,
    out: Annotated[
        Path | None, common.path_option("--out", "PATH", "The profile file to update.", "--device-profile-path")
    ] = None,
    print_entry: Annotated[bool, typer.Option("--print", help="Also print this card's profile on stdout.")] = False,
    repeat: Annotated[
        int, typer.Option(metavar="N", min=3, max=1000, help="Repeats of each deciding A/B timing."), TIMING
    ] = 11,
    margin: Annotated[
        float,
        typer.Option(
            metavar="F", callback=_fraction, help="The fraction of an operation's time that a new config must save."
        ),
        TIMING,
    ] = 0.03,
    only: Annotated[
        str, typer.Option(metavar="PREFIX", help="Tune only the operations whose keys start so."), OPERATIONS
    ] = "",
    ternary: Annotated[
        bool, typer.Option(help="Accepted for NInfer. Ternary weights count as groupwise."), OPERATIONS
    ] = True,
    groupwise: Annotated[bool, typer.Option(help="Tune GEMMs and MoE experts."), OPERATIONS] = True,
    attention: Annotated[bool, typer.Option(help="Tune attention."), OPERATIONS] = True,
    linear_attention: Annotated[bool, typer.Option(help="Tune Gated DeltaNet."), OPERATIONS] = True,
    detail: Annotated[bool, typer.Option("--detail", help="List every candidate, with its gain and verdict.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", help="Show only warnings and errors.")] = False,
) -> None:
    """Autotune: time each operation's kernel configs on this GPU, and keep the fastest in its device profile."""
    from ninfer_cli.artifact.artifact import Artifact
    from ninfer_cli.cli.terminal.fetching import model_file
    from ninfer_cli.engine.autotune.full import calibrate_models, key_filter, official_models
    from ninfer_cli.engine.autotune.report import as_report
    from ninfer_cli.engine.autotune.search import SearchRules
    from ninfer_cli.engine.autotune.tuner import Autotuner
    from ninfer_cli.engine.options import RuntimeOptions
    from ninfer_cli.gpu.cuda_device import CudaDevice
    from ninfer_cli.gpu.profile.file import check_writable, profile_path
    from ninfer_cli.gpu.profile.lookup import read_profile

    console.set_up_logging("warning" if quiet else "info")
    families = {
        "ternary": ternary,
        "groupwise": groupwise,
        "attention": attention,
        "linear-attention": linear_attention,
    }
    is_selected = key_filter(only, [family for family, wanted in families.items() if not wanted])
    path = profile_path(out)
    with ExitStack() as stack:
        gpu = stack.enter_context(closing(CudaDevice(device)))
        check_writable(path)
        progress = stack.enter_context(console.progress_bars())
        file = None if model is None else model_file(model, RuntimeOptions.of(device=device), progress)
        models = official_models() if file is None else [stack.enter_context(Artifact.open(file))]
        tuner = Autotuner(gpu.card, partial(CudaDevice, device), SearchRules(repeat, margin))
        console.log.info("calibrating the %s", gpu.card.name)
        try:
            calibrate_models(tuner, gpu, models, read_profile(gpu.card, path), is_selected, progress)
        finally:
            if tuner.configs:
                tuner.save(path)
                console.log.info("saved the kernel configs of %d operations in %s", len(tuner.configs), path)

    if not tuner.results:
        console.log.warning("no operation with a choice of kernel configs is selected, so nothing was measured")
    elif not quiet:
        print(as_report(tuner.results, detail), file=sys.stderr)
    if print_entry:
        print(tuner.document(), end="")
