"""`ninfer run`: answer a prompt, or chat."""

import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import read_text
from ninfer_cli.base.json import parse_json
from ninfer_cli.cli import UsageError
from ninfer_cli.cli.flags import common as options
from ninfer_cli.cli.flags import numerics as model_flags
from ninfer_cli.cli.flags import runtime as runtime_flags
from ninfer_cli.cli.flags import speculation as speculation_flags
from ninfer_cli.cli.flags.common import option, switch
from ninfer_cli.cli.flags.groups import with_flag_groups
from ninfer_cli.cli.terminal.console import progress_bars
from ninfer_cli.cli.terminal.piped_text import piped_text, text_beside_prompt
from ninfer_cli.media.access import TRUSTED
from ninfer_cli.text.prompt.messages import MAX_FILE_BYTES, Conversation, from_prompt, read_conversation

if TYPE_CHECKING:
    from ninfer_cli.engine.options import RuntimeOptions
    from ninfer_cli.engine.request.settings import Settings


@with_flag_groups
def command(
    model: options.Model,
    prompt: Annotated[str | None, option("--prompt", "TEXT", "One user message. Piped text follows it.")] = None,
    messages: Annotated[
        Path | None, options.path_option("--messages", "FILE", "A conversation in JSON. It may name images and video.")
    ] = None,
    chat_template: options.ChatTemplate = None,
    thinking: options.Thinking = True,
    reasoning_effort: Annotated[
        options.Effort | None,
        option("--reasoning-effort", "LEVEL", "none, minimal, low, medium, high, xhigh or max."),
    ] = None,
    thinking_budget: Annotated[
        int | None, option("--thinking-budget", "N", "Close the reasoning after N tokens.")
    ] = None,
    greedy: options.Greedy = False,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    min_p: options.MinP = None,
    presence_penalty: options.PresencePenalty = None,
    frequency_penalty: options.FrequencyPenalty = None,
    seed: Annotated[int, option("--seed", "N", "0 by default, so runs repeat.")] = 0,
    max_new: Annotated[
        int | None, option("--max-new", "N", "The most tokens, reasoning included. No limit by default.")
    ] = None,
    stop: Annotated[list[str] | None, option("--stop", "TEXT", "End at this text in the answer. Repeatable.")] = None,
    reasoning_stop: Annotated[
        list[str] | None,
        option("--reasoning-stop", "TEXT", "End at this text in the reasoning. Repeatable."),
    ] = None,
    stop_token_id: Annotated[
        list[int] | None, option("--stop-token-id", "ID", "End at this token. Repeatable.")
    ] = None,
    json: Annotated[bool, switch("json", "Answer with a JSON object.")] = False,
    json_schema: Annotated[
        Path | None, options.path_option("--json-schema", "FILE", "Answer with JSON that fits this schema.")
    ] = None,
    raw_output: Annotated[bool, switch("raw-output", "Put reasoning and control tokens on stdout too.")] = False,
    print_token_ids: Annotated[bool, switch("print-token-ids", "List the generated ids on stderr.")] = False,
    drafting: speculation_flags.Flags = speculation_flags.DEFAULTS,
    sizes: runtime_flags.Flags = runtime_flags.DEFAULTS,
    numerics: model_flags.Flags = model_flags.DEFAULTS,
    config: options.Config = None,
    log_level: options.LogLevel = "info",
) -> None:
    """Answer a prompt, a messages file or piped text; with none of them, chat. Alias: generate."""
    from ninfer_cli.engine.request.settings import Settings

    schema = _read_schema(json, json_schema)
    settings = Settings(
        max_new=max_new,
        thinking=thinking and (schema is None or reasoning_effort is not None or thinking_budget is not None),
        reasoning_effort=reasoning_effort,
        thinking_budget=thinking_budget,
        greedy=greedy,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
        stop=stop or (),
        reasoning_stop=reasoning_stop or (),
        stop_token_ids=stop_token_id or (),
        raw_output=raw_output,
        json_schema=schema,
    )
    settings.check_for_reader()
    runtime_options = replace(numerics.applied(sizes.chosen()), speculation=speculation_flags.chosen(drafting))
    conversation = _read_input(
        prompt, messages, [path for path in (json_schema, chat_template, *(config or ())) if path]
    )
    if conversation is None:
        runtime_options = replace(runtime_options, prefix_cache=True, host_cache_mib=0)
    _run(model, conversation, chat_template, settings, runtime_options, print_token_ids)


def _read_schema(any_object: bool, path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return {"type": "object"} if any_object else None
    if any_object:
        raise UsageError("--json and --json-schema exclude each other; give one of them")
    schema = parse_json(read_text(path, MAX_FILE_BYTES), str(path))
    if not isinstance(schema, dict):
        raise NinferError(f'{path} must hold a JSON schema, which is an object such as {{"type": "object"}}')
    return schema


def _read_input(prompt: str | None, messages: Path | None, named_files: list[str | Path]) -> Conversation | None:
    """None asks for a chat. One of `named_files` may be /dev/stdin, which then holds no prompt."""
    if messages is not None:
        return read_conversation(messages)
    if prompt is None:
        if sys.stdin and sys.stdin.isatty():
            return None
        prompt = piped_text()
    else:
        prompt = "\n\n".join(filter(None, (prompt, text_beside_prompt(named_files))))
    if not prompt.strip():
        raise NinferError("the prompt is empty; give --prompt or --messages, pipe text in, or chat on a terminal")
    return from_prompt(prompt)


def _run(
    model: str,
    conversation: Conversation | None,
    template: Path | None,
    settings: "Settings",
    runtime_options: "RuntimeOptions",
    token_ids: bool,
) -> None:
    from ninfer_cli.artifact.artifact import Artifact
    from ninfer_cli.artifact.hub.catalogue import resolve
    from ninfer_cli.cli.terminal import answer, chat
    from ninfer_cli.engine.request.frontend import Frontend
    from ninfer_cli.engine.request.generation import Generation
    from ninfer_cli.engine.runtime import Runtime
    from ninfer_cli.gpu.driver import driver_starting

    context = runtime_options.max_context or runtime_options.kv_capacity
    if conversation is not None and conversation.attachments:
        conversation = replace(conversation, context=context)
    with progress_bars() as progress:
        path = resolve(model, progress)
    with Artifact.open(path) as artifact:
        with driver_starting(runtime_options.placement.backend):
            frontend = Frontend.of(artifact, template, runtime_options)
            # Before the weights load. A chat has no prompt yet, so its template and stops are tried on a greeting.
            request = frontend.prepare(conversation or from_prompt("Hello"), settings, TRUSTED)
            if context:
                request.check_fits(context)
        with progress_bars() as progress:
            runtime = Runtime(artifact, runtime_options, frontend.tokenizer.tokenizer_size, progress)
        with closing(runtime):
            if conversation is None:
                chat.chat(frontend, runtime, settings, token_ids=token_ids)
                return
            generation = Generation(runtime, request, threading.Lock())
            answer.stream_answer(generation)
            if token_ids:
                answer.print_token_ids(generation)
            answer.print_summary(artifact.name, runtime, request.sampling, generation)
            if generation.finish_reason == "cancelled":
                raise KeyboardInterrupt
            if settings.json_schema is not None:
                answer.require_whole_json(generation)
