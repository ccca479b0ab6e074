"""`ninfer bench`."""

import re
from contextlib import closing
from typing import Annotated

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.flags import common
from ninfer_cli.cli.flags.common import flag_groups
from ninfer_cli.cli.flags.runtime import CONTEXT_FLAGS, VISION_DETAILS, RuntimeFlags
from ninfer_cli.cli.flags.speculation import synthetic_drafters
from ninfer_cli.cli.terminal import console
from ninfer_cli.cli.terminal.help import Heading

ONLY_WITH_URL = ("api_key", "cached_turn", "long_prompt", "agents")
ALSO_WITH_URL = ("url", "depth", "batch", "new_tokens", "repeat", "json", "log_level")
"""Any flag outside these two lists sets up or times an engine in this process."""
URL_DEPTH = "512"
SERVER = Heading("A running server")
EXAMPLES = """
ninfer bench qwen38-27b
ninfer bench --synthetic qwen38-27b --batch 1,8 --depth 0,16384
ninfer bench --url http://127.0.0.1:8080 --batch 1,8
"""


@flag_groups(without=(*CONTEXT_FLAGS, "vision", *VISION_DETAILS))
def command(
    context: typer.Context,
    model: common.OptionalModel = None,
    synthetic: Annotated[
        str | None, typer.Option(metavar="NAME", help="Random weights of an official model's shapes: qwen38-27b.")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="Load a running server with streamed requests instead."),
        SERVER,
    ] = None,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", help="That server's key."), SERVER] = None,
    prompt_tokens: Annotated[str, typer.Option(metavar="N,...", help="Prompt lengths to time; 0 for none.")] = "2048",
    depth: Annotated[
        str | None,
        typer.Option(metavar="N,...", help=f"Tokens in the context before decoding: 0, or {URL_DEPTH} with --url."),
    ] = None,
    batch: Annotated[str, typer.Option(metavar="N,...", help="Sequences that decode together, at each depth.")] = "1",
    new_tokens: Annotated[int, typer.Option(min=0, metavar="N", help="Decode steps in one run; 0 for none.")] = 128,
    score_tokens: Annotated[
        int,
        typer.Option(min=0, max=1 << 24, metavar="N", help="Random tokens to score as perplexity does; 0 for none."),
    ] = 0,
    cached_turn: Annotated[
        int,
        typer.Option(min=0, metavar="N", help="With --url: time short turns on a conversation of N tokens."),
        SERVER,
    ] = 0,
    long_prompt: Annotated[
        int,
        typer.Option(min=0, metavar="N", help="With --url: watch running streams while N tokens are prefilled."),
        SERVER,
    ] = 0,
    agents: Annotated[
        int, typer.Option(min=0, metavar="N", help="With --url: time N agents that each take six long turns."), SERVER
    ] = 0,
    repeat: Annotated[int, typer.Option(min=1, metavar="N", help="Runs of each case. The median is reported.")] = 3,
    breakdown: Annotated[
        bool, typer.Option("--breakdown", help="Also time each kernel in one pass of each prefill and decode case.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    runtime_flags: RuntimeFlags = RuntimeFlags(),
    log_level: common.LogLevel = "info",
) -> None:
    """Time prefill and decode by the wall clock, sampling included, beside the card's measured roofline."""
    _refuse_stray_flags(context, with_url=url is not None)
    batches = _numbers("--batch", batch, least=1)
    depths = _numbers("--depth", ("0" if url is None else URL_DEPTH) if depth is None else depth, least=0)
    if url is not None:
        from ninfer_cli.evaluate.serving import client as load_client
        from ninfer_cli.evaluate.serving import report as load_report
        from ninfer_cli.evaluate.serving import run as load

        load_cases = load.LoadCases(batches, depths, new_tokens, repeat, cached_turn, long_prompt, agents)
        with closing(load_client.ServerClient(url, api_key)) as server, console.progress_bars() as progress:
            loaded = load.run_load(server, load_cases, progress)
        print(load_report.as_json(loaded) if json else load_report.as_text(loaded))
        return

    from ninfer_cli.artifact.artifact import Artifact
    from ninfer_cli.artifact.synthetic import synthetic_artifact
    from ninfer_cli.cli.terminal.fetching import model_file
    from ninfer_cli.evaluate.bench.report import as_json, as_text
    from ninfer_cli.evaluate.bench.run import Cases, run_bench

    cases = Cases(
        prompt_tokens=_numbers("--prompt-tokens", prompt_tokens, least=0),
        batches=batches,
        depths=depths,
        new_tokens=new_tokens,
        repeat=repeat,
        score_tokens=score_tokens,
        breakdown=breakdown,
    )
    options = runtime_flags.chosen(default_spec="none")
    if breakdown and len(options.placement.gpus) > 1:
        raise NinferError("--breakdown times the kernels of one pipeline stage; leave out either it or --devices")
    with console.progress_bars() as progress:
        if model is not None and synthetic is None:
            artifact = Artifact.open(model_file(model, options, progress))
        elif synthetic is not None and model is None:
            artifact = synthetic_artifact(synthetic, drafters=synthetic_drafters(synthetic, options.speculation))
        else:
            raise NinferError("give either a MODEL or --synthetic qwen38-27b, or the --url of a server")
        with artifact:
            report = run_bench(artifact, options, cases, synthetic is not None, progress)
    print(as_json(report) if json else as_text(report))


def _refuse_stray_flags(context: typer.Context, with_url: bool) -> None:
    for parameter in context.command.params:
        name = parameter.name or ""
        if context.params[name] == parameter.default:
            continue
        flag = "/".join([*parameter.opts[:1], *parameter.secondary_opts]) if name != "model" else "MODEL"
        if with_url and name not in ONLY_WITH_URL + ALSO_WITH_URL:
            raise NinferError(f"{flag} does not apply to a running server; leave out either it or --url")
        if not with_url and name in ONLY_WITH_URL:
            raise NinferError(f"{flag} needs the --url of a running server")


def _numbers(flag: str, text: str, least: int) -> tuple[int, ...]:
    items = [item.strip() for item in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", item) and int(item) >= least for item in items):
        raise NinferError(f"{flag} takes whole numbers from {least} up, separated by commas, not {text!r}")
    return tuple(dict.fromkeys(map(int, items)))
