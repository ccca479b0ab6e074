"""`ninfer run`: answer a prompt, or chat."""

import gc
import sys
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import read_text
from ninfer_cli.base.json import check_value, parse_json
from ninfer_cli.base.memory import gc_paused
from ninfer_cli.cli import UsageError
from ninfer_cli.cli.app import is_mere_word
from ninfer_cli.cli.flags import common
from ninfer_cli.cli.flags.common import flag_groups, option, switch
from ninfer_cli.cli.flags.reasoning import ReasoningFlags
from ninfer_cli.cli.flags.runtime import RuntimeFlags
from ninfer_cli.cli.flags.sampling import SamplingFlags
from ninfer_cli.cli.terminal.chat.transcript import Transcript
from ninfer_cli.cli.terminal.console import progress_bars
from ninfer_cli.cli.terminal.help import REASONING, SAMPLING, Heading
from ninfer_cli.cli.terminal.piped_text import piped_text, text_beside_prompt
from ninfer_cli.media.access import TRUSTED
from ninfer_cli.text.prompt.messages import MAX_FILE_BYTES

if TYPE_CHECKING:
    from ninfer_cli.cli.terminal.answer import Report
    from ninfer_cli.engine.options import RuntimeOptions
    from ninfer_cli.engine.request.settings import Settings

OUTPUT = Heading("Stops and the form of the answer")
EXAMPLES = """
ninfer smollm2-360m
ninfer smollm2-360m "What is the capital of France?"
git diff | ninfer qwen38-27b -p "Review this change" --system "Be brief" --quiet
"""


@flag_groups(without=("reasoning_format",))
def command(
    model: common.Model,
    prompt: Annotated[
        str | None,
        typer.Option(
            "--prompt", "-p", metavar="TEXT", help="One user message, which may also follow MODEL. Piped text is added."
        ),
    ] = None,
    system: Annotated[str | None, option("--system", "TEXT", "The system message.")] = None,
    messages: Annotated[
        Path | None, common.path_option("--messages", "FILE", "A conversation in JSON. It may name images and video.")
    ] = None,
    chat_template: common.ChatTemplate = None,
    thinking: common.Thinking = True,
    reasoning_effort: Annotated[
        common.Effort | None,
        option("--reasoning-effort", "LEVEL", "none, minimal, low, medium, high, xhigh or max."),
        REASONING,
    ] = None,
    thinking_budget: Annotated[
        int | None, option("--thinking-budget", "N", "Close the reasoning after N tokens."), REASONING
    ] = None,
    reasoning: ReasoningFlags = ReasoningFlags(),
    sampling: SamplingFlags = SamplingFlags(),
    seed: Annotated[int, option("--seed", "N", "0 by default, so runs repeat."), SAMPLING] = 0,
    max_new: Annotated[
        int | None,
        typer.Option("--max-new", "--max-tokens", metavar="N", help="The most tokens to generate, reasoning included."),
    ] = None,
    quiet: Annotated[
        bool, typer.Option("--quiet/--no-quiet", "-q", show_default=False, help="Print no summary after an answer.")
    ] = False,
    stop: Annotated[
        list[str] | None, option("--stop", "TEXT", "End at this text in the answer. Repeatable."), OUTPUT
    ] = None,
    reasoning_stop: Annotated[
        list[str] | None, option("--reasoning-stop", "TEXT", "End at this text in the reasoning. Repeatable."), OUTPUT
    ] = None,
    stop_token_id: Annotated[
        list[int] | None, option("--stop-token-id", "ID", "End at this token. Repeatable."), OUTPUT
    ] = None,
    json: Annotated[bool, switch("json", "Answer with a JSON object."), OUTPUT] = False,
    json_schema: Annotated[
        Path | None, common.path_option("--json-schema", "FILE", "Answer with JSON that fits this schema."), OUTPUT
    ] = None,
    raw_output: Annotated[
        bool, switch("raw-output", "Put reasoning and control tokens on stdout too."), OUTPUT
    ] = False,
    print_token_ids: Annotated[bool, switch("print-token-ids", "List the generated ids on stderr."), OUTPUT] = False,
    runtime_flags: RuntimeFlags = RuntimeFlags(),
    config: common.Config = None,
    log_level: common.LogLevel = "info",
) -> None:
    """Answer a prompt, a messages file or piped text; with none of them, chat. Alias: generate."""
    with gc_paused():
        from ninfer_cli.cli.terminal.answer import Report
        from ninfer_cli.engine.request.settings import Settings

        gc.freeze()  # Modules are never garbage, so collections need not walk them.
    schema = _read_schema(json, json_schema)
    settings = Settings(
        max_new=max_new,
        thinking=thinking and (schema is None or reasoning_effort is not None or thinking_budget is not None),
        reasoning_effort=reasoning_effort,
        thinking_budget=thinking_budget,
        **reasoning.settings(),
        **asdict(sampling),
        seed=seed,
        stop=stop or (),
        reasoning_stop=reasoning_stop or (),
        stop_token_ids=stop_token_id or (),
        raw_output=raw_output,
        json_schema=schema,
    )
    settings.check_for_reader()
    runtime_options = runtime_flags.chosen()
    if prompt is None and messages is None and is_mere_word(model):
        raise NinferError(
            f"there is no command or model {model!r}; 'ninfer --help' lists the commands, 'ninfer download' some "
            "models, and any other is a file, a folder or a Hugging Face repository as OWNER/NAME"
        )
    check_value(system, "the system message")
    given = _read_input(prompt, messages, [path for path in (json_schema, chat_template, *(config or ())) if path])
    transcript = given or Transcript()
    if system is not None:
        transcript = transcript.with_system(system)
    if given is None:
        runtime_options = replace(runtime_options, prefix_cache=True, host_cache_mib=0)
    _run(model, transcript, chat_template, settings, runtime_options, Report(print_token_ids, quiet), given is None)


def _read_schema(any_object: bool, path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return {"type": "object"} if any_object else None
    if any_object:
        raise UsageError("--json and --json-schema exclude each other; give one of them")
    schema = parse_json(read_text(path, MAX_FILE_BYTES), str(path))
    if not isinstance(schema, dict):
        raise NinferError(f'{path} must hold a JSON schema, which is an object such as {{"type": "object"}}')
    return schema


def _read_input(prompt: str | None, messages: Path | None, named_files: list[str | Path]) -> Transcript | None:
    """Return the conversation to answer, or None for a chat. If `named_files` has stdin, it holds no prompt."""
    if messages is not None:
        return Transcript.read(messages, MAX_FILE_BYTES)
    if prompt is None:
        if sys.stdin and sys.stdin.isatty():
            return None
        prompt = piped_text()
    else:
        prompt = "\n\n".join(filter(None, (prompt, text_beside_prompt(named_files))))
    if not prompt.strip():
        raise NinferError(
            "the prompt is empty; give one after the model, give --messages, pipe text in, or chat on a terminal"
        )
    check_value(prompt, "the prompt")
    return Transcript().asking(prompt)


def _run(
    model: str,
    transcript: Transcript,
    template: Path | None,
    settings: "Settings",
    runtime_options: "RuntimeOptions",
    report: "Report",
    is_chat: bool,
) -> None:
    from ninfer_cli.cli.terminal import answer
    from ninfer_cli.cli.terminal.display import open_display
    from ninfer_cli.cli.terminal.fetching import model_file
    from ninfer_cli.engine.load.model import load_model
    from ninfer_cli.engine.request.batcher import Batcher
    from ninfer_cli.engine.request.frontend import Frontend, Request
    from ninfer_cli.engine.request.generation import Generation

    # A chat has no prompt yet, so its template and stops are tried on a greeting.
    conversation = (transcript.asking("Hello") if is_chat else transcript).conversation()
    context = runtime_options.max_context or runtime_options.kv_capacity
    if conversation.attachments:
        conversation = replace(conversation, context=context)
    requests: list[Request] = []

    def prepare(frontend: Frontend) -> None:
        requests.append(frontend.prepare(conversation, settings, TRUSTED))
        if context:
            requests[0].check_fits(context)

    with progress_bars() as progress:
        loaded = load_model(model_file(model, runtime_options, progress), runtime_options, template, progress, prepare)
    with closing(loaded):
        display = open_display(verbatim=settings.raw_output or settings.json_schema is not None, labels=is_chat)
        if is_chat:
            from ninfer_cli.cli.terminal.chat.loop import chat
            from ninfer_cli.cli.terminal.chat.session import Session

            chat(loaded.artifact.name, Session(loaded.frontend, loaded.runtime, settings, transcript, display, report))
            return
        generation = Generation(Batcher(loaded.runtime), requests[0])
        answer.stream_answer(generation, display)
        report.after_answer(generation, loaded.artifact.name, loaded.runtime, requests[0].sampling)
        if generation.finish_reason == "cancelled":
            raise KeyboardInterrupt
        if settings.json_schema is not None:
            answer.require_whole_json(generation)
