"""`ninfer doctor`."""

from dataclasses import replace
from typing import Annotated

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli import EXIT_FAILURE
from ninfer_cli.cli.flags import common as options
from ninfer_cli.cli.flags import numerics as model_flags
from ninfer_cli.cli.flags.groups import with_flag_groups
from ninfer_cli.cli.terminal import console


@with_flag_groups
def command(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A .ninfer or .gguf file, or a model's name, to check here.")
    ] = None,
    backend: options.Backend = "auto",
    device: options.Device = 0,
    prefill_chunk: options.PrefillChunk = None,
    kv_dtype: options.KvDtype = "bf16",
    vision: Annotated[bool, options.switch("vision", "Check the vision tower too.")] = False,
    numerics: model_flags.Flags = model_flags.DEFAULTS,
    device_profile: options.DeviceProfile = "auto",
    device_profile_path: options.DeviceProfilePath = None,
    log_level: options.LogLevel = "info",
) -> None:
    """Describe the card and toolchain. With a MODEL, check its kernels against the reference and score a passage."""
    from ninfer_cli.artifact.artifact import Artifact
    from ninfer_cli.artifact.hub.catalogue import resolve
    from ninfer_cli.engine.options import RuntimeOptions, VisionOptions
    from ninfer_cli.evaluate.doctor.machine import describe_machine
    from ninfer_cli.evaluate.doctor.report import findings_text, headed
    from ninfer_cli.evaluate.doctor.run import check_model
    from ninfer_cli.gpu.compile.nvrtc import CompileError

    console.set_up_logging(log_level)
    settings = RuntimeOptions.of(
        backend=backend,
        device=device,
        prefill_chunk=prefill_chunk,
        kv_dtype=kv_dtype,
        vision=VisionOptions() if vision else None,
        device_profile=device_profile,
        device_profile_path=device_profile_path,
    )
    # Narrow activations would pass for faults.
    settings = numerics.applied(settings)
    settings = replace(settings, numerics=settings.numerics.without_quantised_activations())
    # Printed first, so that a report has it even if the GPU fails further on.
    print(headed(describe_machine(device, device_profile_path)), flush=True)
    if model is None:
        return
    with console.progress_bars() as progress, Artifact.open(resolve(model, progress)) as artifact:
        print(headed({"model": f"{artifact.name}, {settings.numerics.kv_dtype} KV"}), end="\n\n", flush=True)
        try:
            findings = check_model(artifact, settings, progress)
        except CompileError as error:
            print(error)
            raise NinferError("a kernel does not compile; please report it with all of this text") from None
    print(findings_text(findings))
    if findings.mismatches or findings.absurd:
        raise typer.Exit(EXIT_FAILURE)
