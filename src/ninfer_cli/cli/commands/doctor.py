"""`ninfer doctor`."""

from dataclasses import replace
from typing import Annotated

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli import EXIT_FAILURE
from ninfer_cli.cli.flags import common
from ninfer_cli.cli.flags.common import flag_groups
from ninfer_cli.cli.flags.runtime import CONTEXT_FLAGS, VISION_DETAILS, RuntimeFlags
from ninfer_cli.cli.terminal import console

EXAMPLES = """
ninfer doctor
ninfer doctor smollm2-135m
"""


@flag_groups(
    without=("speculation", *CONTEXT_FLAGS, "kv_headroom_mib", "cuda_graph", "prefill_a8", "vision", *VISION_DETAILS)
)
def command(
    model: common.OptionalModel = None,
    vision: Annotated[bool, common.switch("vision", "Check the vision tower too.")] = False,
    runtime_flags: RuntimeFlags = RuntimeFlags(),
    log_level: common.LogLevel = "info",
) -> None:
    """Describe the card and toolchain. With a MODEL, check its kernels against the reference and score a passage."""
    from ninfer_cli.artifact.artifact import Artifact
    from ninfer_cli.cli.terminal.fetching import model_file
    from ninfer_cli.evaluate.doctor.machine import describe_machine
    from ninfer_cli.evaluate.doctor.report import findings_text, headed
    from ninfer_cli.evaluate.doctor.run import check_model
    from ninfer_cli.gpu.compile.nvrtc import CompileError

    options = replace(runtime_flags, vision=vision).chosen(default_spec="none")
    # The error of quantised activations would look like a kernel's fault.
    options = replace(options, numerics=options.numerics.without_quantised_activations())
    # Printed first, so that a report has it even if the GPU fails further on.
    for gpu in dict.fromkeys(options.placement.gpus):
        print(headed(describe_machine(gpu, options.device_profile_path)), flush=True)
    if model is None:
        return
    if len(options.placement.gpus) > 1:
        console.log.info("the passage runs on every stage, but only the last stage's kernels are checked one by one")
    with console.progress_bars() as progress, Artifact.open(model_file(model, options, progress)) as artifact:
        print(headed({"model": f"{artifact.name}, {options.numerics.kv_dtype} KV"}), end="\n\n", flush=True)
        try:
            findings = check_model(artifact, options, progress)
        except CompileError as error:
            print(error)
            raise NinferError("a kernel does not compile; please report it with all of this text") from None
    print(findings_text(findings))
    if findings.mismatches or findings.absurd:
        raise typer.Exit(EXIT_FAILURE)
