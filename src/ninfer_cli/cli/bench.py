"""`ninfer bench`."""

import re
from typing import Annotated

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli import console, options


def command(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="A .ninfer file, or a model's name.")] = None,
    synthetic: Annotated[
        str | None, typer.Option(metavar="NAME", help="Random weights of an official model's shapes: qwen38-27b.")
    ] = None,
    prompt_tokens: Annotated[str, typer.Option(metavar="N,...", help="Prompt lengths to time; 0 for none.")] = "2048",
    depth: Annotated[str, typer.Option(metavar="N,...", help="Tokens in the context before decoding.")] = "0",
    batch: Annotated[str, typer.Option(metavar="N,...", help="Sequences that decode together, at each depth.")] = "1",
    new_tokens: Annotated[int, typer.Option(min=0, help="Decode steps in one run; 0 for none.")] = 128,
    score_tokens: Annotated[
        int,
        typer.Option(min=0, max=1 << 24, metavar="N", help="Random tokens to score as perplexity does; 0 for none."),
    ] = 0,
    repeat: Annotated[int, typer.Option(min=1, help="Runs of each case. The median is reported.")] = 3,
    breakdown: Annotated[
        bool, typer.Option("--breakdown", help="Also time each kernel in one pass of each prefill and decode case.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    backend: options.Backend = "auto",
    device: options.Device = 0,
    kv_headroom_mib: options.KvHeadroom = None,
    prefill_chunk: options.PrefillChunk = None,
    cuda_graph: options.CudaGraph = True,
    kv_dtype: options.KvDtype = "bf16",
    device_profile: options.DeviceProfile = "auto",
    device_profile_path: options.DeviceProfilePath = None,
    log_level: options.LogLevel = "info",
) -> None:
    """Time prefill and decode by the wall clock, sampling included, beside the card's measured limits."""
    from ninfer_cli.artifact.catalogue import resolve
    from ninfer_cli.artifact.container import Artifact
    from ninfer_cli.artifact.synthetic import synthetic_artifact
    from ninfer_cli.engine.runtime import RuntimeOptions
    from ninfer_cli.evaluate.bench import Cases, run_bench
    from ninfer_cli.evaluate.report import as_json, as_text

    console.set_up_logging(log_level)
    cases = Cases(
        prompt_tokens=_numbers("--prompt-tokens", prompt_tokens, least=0),
        batches=_numbers("--batch", batch, least=1),
        depths=_numbers("--depth", depth, least=0),
        new_tokens=new_tokens,
        repeat=repeat,
        score_tokens=score_tokens,
        breakdown=breakdown,
    )
    settings = RuntimeOptions(
        backend=backend,
        device=device,
        kv_headroom_mib=kv_headroom_mib,
        prefill_chunk=prefill_chunk,
        cuda_graph=cuda_graph,
        kv_dtype=kv_dtype,
        device_profile=device_profile,
        device_profile_path=device_profile_path,
    )
    with console.progress_bars() as progress:
        if model is not None and synthetic is None:
            artifact = Artifact.open(resolve(model, progress))
        elif synthetic is not None and model is None:
            artifact = synthetic_artifact(synthetic)
        else:
            raise NinferError("give either a MODEL or --synthetic qwen38-27b")
        with artifact:
            report = run_bench(artifact, settings, cases, synthetic is not None, progress)
    print(as_json(report) if json else as_text(report))


def _numbers(flag: str, text: str, least: int) -> tuple[int, ...]:
    items = [item.strip() for item in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", item) and int(item) >= least for item in items):
        raise NinferError(f"{flag} takes whole numbers from {least} up, separated by commas, not {text!r}")
    return tuple(dict.fromkeys(map(int, items)))
