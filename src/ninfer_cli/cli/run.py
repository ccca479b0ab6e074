"""`ninfer run`: answer a prompt, or chat."""

import sys
import threading
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import decode_text
from ninfer_cli.cli import options
from ninfer_cli.cli.console import progress_bars
from ninfer_cli.text.messages import MAX_FILE_BYTES, Conversation, from_prompt, read_conversation

if TYPE_CHECKING:
    from ninfer_cli.engine.options import RuntimeOptions
    from ninfer_cli.engine.settings import Settings

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _option(flag: str, metavar: str | None, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, show_default=False)


def _switch(name: str, help: str) -> Any:
    return _option(f"--{name}/--no-{name}", None, help)


def command(
    model: options.Model,
    prompt: Annotated[str | None, _option("--prompt", "TEXT", "One user message.")] = None,
    messages: Annotated[Path | None, options.path_option("--messages", "FILE", "A conversation in JSON.")] = None,
    chat_template: Annotated[
        Path | None, options.path_option("--chat-template", "FILE", "Replaces the model's Jinja template.")
    ] = None,
    thinking: Annotated[bool, _switch("thinking", "Reason before answering, if the model can. On by default.")] = True,
    reasoning_effort: Annotated[
        Effort | None,
        _option("--reasoning-effort", "LEVEL", "none, minimal, low, medium, high, xhigh or max."),
    ] = None,
    thinking_budget: Annotated[
        int | None, _option("--thinking-budget", "N", "Close the reasoning after N tokens.")
    ] = None,
    greedy: Annotated[bool, _switch("greedy", "Always take the best token.")] = False,
    temperature: Annotated[
        float | None, _option("--temperature", "X", "0 to 2. Preset: 1 when thinking, else 0.7.")
    ] = None,
    top_p: Annotated[float | None, _option("--top-p", "X", "0 to 1. Preset: 0.95 when thinking, else 0.8.")] = None,
    top_k: Annotated[int | None, _option("--top-k", "N", "0 keeps every token. Preset: 20.")] = None,
    min_p: Annotated[float | None, _option("--min-p", "X", "0 to 1. Preset: 0.")] = None,
    presence_penalty: Annotated[
        float | None, _option("--presence-penalty", "X", "-2 to 2. Preset: 0 when thinking, else 1.5.")
    ] = None,
    frequency_penalty: Annotated[float | None, _option("--frequency-penalty", "X", "-2 to 2. Preset: 0.")] = None,
    seed: Annotated[int, _option("--seed", "N", "0 by default, so runs repeat.")] = 0,
    max_new: Annotated[
        int | None, _option("--max-new", "N", "The most tokens, reasoning included. No limit by default.")
    ] = None,
    stop: Annotated[list[str] | None, _option("--stop", "TEXT", "End at this text in the answer. Repeatable.")] = None,
    reasoning_stop: Annotated[
        list[str] | None,
        _option("--reasoning-stop", "TEXT", "End at this text in the reasoning. Repeatable."),
    ] = None,
    stop_token_id: Annotated[
        list[int] | None, _option("--stop-token-id", "ID", "End at this token. Repeatable.")
    ] = None,
    raw_output: Annotated[bool, _switch("raw-output", "Put reasoning and control tokens on stdout too.")] = False,
    print_token_ids: Annotated[bool, _switch("print-token-ids", "List the generated ids on stderr.")] = False,
    backend: options.Backend = "auto",
    device: options.Device = 0,
    max_context: options.MaxContext = None,
    kv_capacity: options.KvCapacity = None,
    kv_headroom_mib: options.KvHeadroom = None,
    prefill_chunk: options.PrefillChunk = None,
    cuda_graph: options.CudaGraph = True,
    kv_dtype: options.KvDtype = "bf16",
    device_profile: options.DeviceProfile = "auto",
    device_profile_path: options.DeviceProfilePath = None,
    config: options.Config = None,
    log_level: options.LogLevel = "info",
) -> None:
    """Answer a prompt, a messages file or piped text; with none of them, chat. Alias: generate."""
    from ninfer_cli.engine.options import RuntimeOptions
    from ninfer_cli.engine.settings import Settings

    settings = Settings(
        max_new=max_new,
        thinking=thinking,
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
    )
    runtime_options = RuntimeOptions(
        backend=backend,
        device=device,
        max_context=max_context,
        kv_capacity=options.kv_capacity_tokens(kv_capacity),
        kv_headroom_mib=kv_headroom_mib,
        prefill_chunk=prefill_chunk,
        cuda_graph=cuda_graph,
        kv_dtype=kv_dtype,
        device_profile=device_profile,
        device_profile_path=device_profile_path,
    )
    _run(model, _read_input(prompt, messages), chat_template, settings, runtime_options, print_token_ids)


def _read_input(prompt: str | None, messages: Path | None) -> Conversation | None:
    """None asks for a chat."""
    if messages is not None:
        return read_conversation(messages)
    if prompt is None:
        if sys.stdin and sys.stdin.isatty():
            return None
        data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1) if sys.stdin else b""
        if len(data) > MAX_FILE_BYTES:
            raise NinferError(f"the piped prompt is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        prompt = decode_text(data, "the piped prompt").rstrip("\n")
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
    from ninfer_cli.artifact.catalogue import resolve
    from ninfer_cli.artifact.container import Artifact
    from ninfer_cli.cli import answer, chat
    from ninfer_cli.engine.frontend import Frontend
    from ninfer_cli.engine.generation import Generation
    from ninfer_cli.engine.head_start import driver_starting
    from ninfer_cli.engine.runtime import Runtime

    with progress_bars() as progress:
        path = resolve(model, progress)
    with Artifact.open(path) as artifact:
        with driver_starting(runtime_options.backend):
            frontend = Frontend(artifact.resource, template)
            # Before the weights load. A chat has no prompt yet, so its template and stops are tried on a greeting.
            request = frontend.prepare(conversation or from_prompt("Hello"), settings)
            if context := runtime_options.max_context or runtime_options.kv_capacity:
                request.check_fits(context)
        with progress_bars() as progress:
            runtime = Runtime(artifact, runtime_options, frontend.tokenizer.public_tokens, progress)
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
