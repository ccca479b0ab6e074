"""`ninfer batch`: answers a file of requests without a server."""

import json
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ninfer_cli.base.files import user_path
from ninfer_cli.base.progress import silent
from ninfer_cli.cli.flags import common
from ninfer_cli.cli.flags.common import flag_groups, option, switch
from ninfer_cli.cli.flags.reasoning import ReasoningFlags
from ninfer_cli.cli.flags.runtime import RuntimeFlags
from ninfer_cli.cli.flags.sampling import SamplingFlags
from ninfer_cli.cli.terminal.console import log, progress_bars
from ninfer_cli.cli.terminal.help import GENERAL, REASONING, SAMPLING
from ninfer_cli.media.access import Access
from ninfer_cli.server.options import ServerOptions

if TYPE_CHECKING:
    from ninfer_cli.server.batch.run import Summary

EXIT_LINES_FAILED = 3
EXAMPLES = """
ninfer batch smollm2-360m requests.jsonl results.jsonl
ninfer batch qwen38-27b requests.jsonl results.jsonl --no-thinking --default-max-tokens 512
"""


@flag_groups()
def command(
    model: common.Model,
    source: Annotated[
        Path, typer.Argument(metavar="IN.jsonl", help="OpenAI's batch lines: custom_id, method, url and body.")
    ],
    target: Annotated[
        Path, typer.Argument(metavar="OUT.jsonl", help="A result for each line. An unfinished one is resumed.")
    ],
    retry_failed: Annotated[bool, switch("retry-failed", "Run the lines that failed in OUT.jsonl again.")] = False,
    max_concurrency: Annotated[
        int | None, option("--max-concurrency", "N", "Requests that run together. By default, what fits, up to 64.")
    ] = None,
    default_max_tokens: Annotated[
        int | None, option("--default-max-tokens", "N", "By default, output may fill the context.", min=1)
    ] = None,
    as_json: Annotated[bool, switch("json", "Print the summary as JSON.")] = False,
    allow_media_urls: Annotated[
        bool, switch("allow-media-urls", "Fetch images and video from URLs on the public internet."), GENERAL
    ] = False,
    prefix_reuse: Annotated[bool, switch("prefix-reuse", "Cache prompts. On by default."), GENERAL] = True,
    chat_template: common.ChatTemplate = None,
    thinking: common.Thinking = True,
    default_reasoning_effort: Annotated[
        common.Effort | None, option("--default-reasoning-effort", "LEVEL", "From none to max."), REASONING
    ] = None,
    default_thinking_budget: Annotated[
        int | None, option("--default-thinking-budget", "N", "Close the reasoning after N tokens.", min=1), REASONING
    ] = None,
    reasoning: ReasoningFlags = ReasoningFlags(),
    sampling: SamplingFlags = SamplingFlags(),
    seed: Annotated[int | None, option("--seed", "N", "By default, a random one for each request."), SAMPLING] = None,
    runtime_flags: RuntimeFlags = RuntimeFlags(),
    log_level: common.LogLevel = "info",
) -> None:
    """Answer a file of requests, as 'ninfer serve' would. After an interruption, the same command resumes."""
    from ninfer_cli.cli.commands.serve_process import load_for_server
    from ninfer_cli.cli.terminal.fetching import model_file
    from ninfer_cli.engine.request.settings import Settings, settings_for
    from ninfer_cli.server.batch.requests import MAX_LINE_CHARACTERS
    from ninfer_cli.server.batch.results import fingerprint_of
    from ninfer_cli.server.batch.run import open_batch

    flags = {
        "max_new": default_max_tokens,
        "thinking": thinking,
        "reasoning_effort": default_reasoning_effort,
        "thinking_budget": default_thinking_budget,
        "seed": seed,
        **reasoning.settings(),
        **asdict(sampling),
    }
    settings_for({"thinking": True}, flags)  # Refuses a value that is out of range.
    given = {name: value for name, value in flags.items() if value not in (None, getattr(Settings(), name))}
    runtime_options = replace(runtime_flags.chosen(), slots=max_concurrency, prefix_cache=prefix_reuse)
    options = ServerOptions(
        max_request_mib=MAX_LINE_CHARACTERS >> 20, media=Access(urls=allow_media_urls), defaults=flags
    )
    source, target = user_path(source), user_path(target)
    with progress_bars() as progress, open_batch(source, target, progress) as batch:
        file = model_file(model, runtime_options, progress).absolute()
        load = partial(load_for_server, str(file), False, chat_template, runtime_options, silent)
        summary = batch.run(fingerprint_of(file, chat_template, given), load, options, retry_failed=retry_failed)
    _report(summary, target)
    if as_json:
        print(json.dumps({"schema_version": 1, **asdict(summary)}))
    if summary.failed:
        raise typer.Exit(EXIT_LINES_FAILED)


def _report(summary: "Summary", target: Path) -> None:
    rate = summary.completion_tokens / summary.seconds
    work = f", {summary.completion_tokens:,} tokens in {summary.seconds:,.1f} s ({rate:,.1f} tok/s)" if rate else ""
    log.info("%s of %s lines succeeded%s", f"{summary.succeeded:,}", f"{summary.lines:,}", work)
    if summary.failed:
        message = "%s failed, and %s has each error; --retry-failed runs those lines again, corrected or not"
        log.warning(message, f"{summary.failed:,}", target)
