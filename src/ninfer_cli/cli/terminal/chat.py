"""A conversation on the terminal."""

import importlib
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.terminal.answer import decode_speed, print_token_ids, stream_answer
from ninfer_cli.cli.terminal.console import log
from ninfer_cli.engine.request.frontend import Frontend, Request
from ninfer_cli.engine.request.generation import Generation
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.media.access import TRUSTED
from ninfer_cli.text.output.reasoning import OutputParser
from ninfer_cli.text.prompt.messages import Conversation, Message, parse_conversation

PROMPT = "> "
MORE_PROMPT = ". "
CONTINUATION = "\\"
CLEAR = "/clear"
ATTACH = ("/image", "/video")


def chat(frontend: Frontend, runtime: Runtime, settings: Settings, *, token_ids: bool) -> None:
    """Answer turn after turn until the input ends."""
    log.info(
        "Ctrl-C stops an answer, Ctrl-D leaves, %s starts afresh, a final %s continues a line", CLEAR, CONTINUATION
    )
    if runtime.vision:
        log.info("%s or %s, then a path or a URL, adds it to the next message", *ATTACH)
    if sys.stdout.isatty():
        with suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` editing and history.
    history: list[Message] = []
    attached: list[dict[str, Any]] = []
    turn = threading.Lock()
    while (text := _read_message()) is not None:
        command, _, source = text.strip().partition(" ")
        if text.strip() == CLEAR:
            history, attached = [], []
        elif command in ATTACH and not runtime.vision:
            log.error("%s needs --vision; start the chat again with it", command)
        elif command in ATTACH and not source:
            log.error("%s needs a path or a URL after it", command)
        elif command in ATTACH:
            kind = command.removeprefix("/")
            attached.append({"type": kind, kind: source.strip().strip("'\"")})  # Terminals quote a dropped file.
        elif text.strip():
            question = {"role": "user", "content": [*attached, {"type": "text", "text": text}]}
            attached = []
            try:
                request = frontend.prepare(_conversation(history, question), settings, TRUSTED)
                generation = Generation(runtime, request, turn)
            except NinferError as error:
                log.error("%s%s", error, f" (or start afresh with {CLEAR})" if history else "")
                continue
            stream_answer(generation)
            if token_ids:
                print_token_ids(generation)
            log.info("%s, %d tokens, %s", generation.finish_reason, len(generation.token_ids), decode_speed(generation))
            reply = _as_message(generation, request)
            if reply["content"]:
                history += [question, reply]


def _conversation(history: list[Message], question: Message) -> Conversation:
    """Media of earlier turns is optional, as its file may have gone since."""
    conversation = parse_conversation([*history, question])
    earlier = len(conversation.attachments) - (len(question["content"]) - 1)
    attachments = (replace(one, optional=at < earlier) for at, one in enumerate(conversation.attachments))
    return replace(conversation, attachments=tuple(attachments))


def _as_message(generation: Generation, request: Request) -> Message:
    """Turn the reply into a message. Raw output is parsed again, so that its control tokens do not return as text."""
    reasoning, answer = generation.reasoning, generation.text
    if request.settings.raw_output:
        spoken = [token_id for token_id in generation.token_ids if token_id not in request.tokenizer.hidden_ids]
        prompt, syntax = request.prompt, request.tokenizer.syntax
        parser = OutputParser(
            syntax, in_reasoning=prompt.in_reasoning, may_open=prompt.may_open, stop=request.settings.stop
        )
        reasoning, answer = parser.feed(request.tokenizer.decode(spoken), last=True)
    return {"role": "assistant", "content": answer, "reasoning_content": reasoning or None}


def _read_message() -> str | None:
    """Read one message, or None at the end of the input. Ctrl-C discards what was typed."""
    try:
        lines = [_read_line(PROMPT)]
        while lines[-1].endswith(CONTINUATION):
            lines[-1:] = [lines[-1].removesuffix(CONTINUATION), _read_line(MORE_PROMPT)]
    except (EOFError, KeyboardInterrupt) as ending:
        print(file=sys.stderr)
        return None if isinstance(ending, EOFError) else ""
    except UnicodeDecodeError:
        log.error("that line is not %s text; check the terminal's encoding", sys.stdin.encoding)
        return ""
    return "\n".join(lines)


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would put it among the redirected answers.
    return input()
