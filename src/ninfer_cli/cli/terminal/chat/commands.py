"""The chat's commands."""

import base64
import difflib
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import user_path
from ninfer_cli.cli.terminal.chat.session import Session
from ninfer_cli.cli.terminal.chat.transcript import Transcript
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.media.access import TRUSTED
from ninfer_cli.text.output.syntax import EFFORTS
from ninfer_cli.text.prompt.attachments import split_marks
from ninfer_cli.text.prompt.messages import parse_conversation

KEYS = {
    "Alt-Enter": "Add a line. So does \\ before Enter.",
    "Up, Ctrl-R": "Earlier messages.",
    "Ctrl-C": "Stop an answer, or clear the input.",
}
HELP_COLUMN = 16


class NoCommandError(NinferError):
    """A line starts like a command but is none, so it may be meant for the model."""


def obey(session: Session, name: str, rest: str) -> None:
    name = ALIASES.get(name, name)
    if name not in COMMANDS:
        near = difflib.get_close_matches(name, [*COMMANDS, *ALIASES], n=1, cutoff=0.7)
        advice = ELSEWHERE.get(name) or (f"did you mean {near[0]}?" if near else "/help lists them.")
        raise NoCommandError(f"there is no command {name}; {advice} To send it to the model, put a space first")
    command = COMMANDS[name]
    if rest and not command.takes:
        raise NoCommandError(f"{name} takes nothing after it. To send this to the model, put a space first")
    if not rest and command.takes.isalpha():
        raise NinferError(f"give a {command.takes.lower()}, as in {name} {command.takes}")
    command.run(session, rest)


def _help(session: Session, _: str) -> None:
    rows = {f"{name} {command.takes}": command.help for name, command in COMMANDS.items() if command.help}
    tables = ("\n".join(f"{left:{HELP_COLUMN}}{right}" for left, right in table.items()) for table in (rows, KEYS))
    session.display.note("\n\n".join(tables), "", HELP_COLUMN)


def _system(session: Session, text: str) -> None:
    if text:
        session.change(session.transcript.with_system("" if text in ('""', "''") else text))
    instructions = session.transcript.instructions
    if not instructions:
        session.display.note("There is no system message.")
    elif text:
        session.display.note("The system message is set.")
    else:
        session.display.note("\n".join(message["content"] for message in parse_conversation(instructions).messages))


def _think(session: Session, level: str) -> None:
    level = level.lower() or ("off" if session.settings.thinks else "on")
    if level in ("off", "none"):
        session.settings = replace(session.settings, thinking=False, reasoning_effort=None, thinking_budget=None)
    elif level == "on" or level in EFFORTS:
        first = session.first_settings
        effort = level if level != "on" else first.reasoning_effort if first.thinks else None
        session.settings = replace(first, thinking=True, reasoning_effort=effort)
    else:
        raise NinferError(f"/think takes on, off, or an effort: {', '.join(EFFORTS)}")
    session.display.note(f"Thinking is {'on, if the model can' if session.settings.thinks else 'off'}.")


def _retry(session: Session, _: str) -> None:
    asked = session.transcript.unanswered()
    if not asked.turns:
        raise NinferError("there is no question to answer again")
    if not session.answer(asked, again=True):
        session.display.note("There was no answer, so the conversation is as it was.")


def _undo(session: Session, _: str) -> None:
    if not session.undo():
        raise NinferError("there is nothing to undo")
    session.display.note(f"Undone. The conversation has {_size(session.transcript)}.")


def _clear(session: Session, _: str) -> None:
    session.change(Transcript(session.transcript.instructions, tools=session.transcript.tools))
    session.display.note("The conversation is cleared. /undo brings it back.")


def _save(session: Session, name: str, *, overwrite: bool = False) -> None:
    path = user_path(_unquoted(name))
    if not session.transcript.messages:
        raise NinferError("there is nothing to save yet")
    if os.path.isfile(path) and not (overwrite or session.transcript.continues(path)):
        raise NinferError(f"{path} holds something else; choose another name, or replace it with /save! {name}")
    session.transcript.write(path)
    session.display.note(f"Saved {_size(session.transcript)} in {path}.")


def _load(session: Session, name: str) -> None:
    path = user_path(_unquoted(name))
    transcript = Transcript.read(path)
    conversation = transcript.conversation()
    if conversation.attachments and not session.runtime.vision:
        raise NinferError(f"{path} has images or video; start the chat again with --vision")
    session.change(transcript)
    for message in conversation.messages[len(transcript.instructions) :][-2:]:
        parts = split_marks(message["content"])
        text = "".join(one if isinstance(one, str) else f"[{conversation.attachments[one].kind}] " for one in parts)
        session.display.note("")
        session.display.recall(text, is_answer=message["role"] == "assistant")
    unanswered = transcript.turns and transcript.unanswered() == transcript
    session.display.note(f"\nLoaded {_size(transcript)}.{' /retry answers the last.' if unanswered else ''}")


def _attach(kind: str, session: Session, name: str) -> None:
    """An image is copied into the chat, so that it outlives its file. A video stays a path or a URL."""
    from ninfer_cli.media.sources import read_source

    if not session.runtime.vision:
        raise NinferError(f"/{kind} needs --vision; /save this chat, and start again with it")
    source = name = _unquoted(name)
    if kind == "image":
        source = f"data:;base64,{base64.b64encode(read_source(name, TRUSTED)).decode()}"
    elif os.path.exists(user_path(name)):
        source = os.path.abspath(user_path(name))
    part = {"type": kind, kind: source}
    alone = Transcript(attached=(part,)).asking("").conversation()
    alone = replace(alone, attachments=(replace(alone.attachments[0], where=name[:200]),))
    session.frontend.prepare(alone, Settings(), TRUSTED)  # Refuses what cannot be decoded.
    session.change(replace(session.transcript, attached=(*session.transcript.attached, part)))
    session.display.note(f"The {kind} goes with your next message.")


def _exit(session: Session, _: str) -> None:
    session.is_over = True


def _unquoted(name: str) -> str:
    """Terminals put a dropped file's path in quotes, or a backslash before each of its spaces."""
    if not name.isprintable():
        raise NinferError("a file's name cannot hold a tab or a control code")
    if name.startswith(("'", '"')) or (os.name == "posix" and "\\" in name):
        with suppress(ValueError):
            [name] = shlex.split(name)
    return name


def _size(transcript: Transcript) -> str:
    return f"{len(transcript.messages):,} message{'s' * (len(transcript.messages) != 1)}"


class Command(NamedTuple):
    run: Callable[[Session, str], None]
    takes: str
    """What follows its name, in brackets if it may be left out."""
    help: str


COMMANDS = {
    "/system": Command(_system, "[TEXT]", 'Show or set the system message. "" removes it.'),
    "/think": Command(_think, "[LEVEL]", "Switch reasoning, or set it: on, off, low, high."),
    "/retry": Command(_retry, "", "Answer the last question again."),
    "/undo": Command(_undo, "", "Take back the last turn or change."),
    "/clear": Command(_clear, "", "Start afresh."),
    "/save": Command(_save, "FILE", "Save the conversation. /save! overwrites."),
    "/save!": Command(partial(_save, overwrite=True), "FILE", ""),
    "/load": Command(_load, "FILE", "Resume a saved chat or a messages file."),
    "/image": Command(partial(_attach, "image"), "FILE", "Add an image to the next message (--vision)."),
    "/video": Command(partial(_attach, "video"), "FILE", "Add a video."),
    "/help": Command(_help, "", "Show this list."),
    "/exit": Command(_exit, "", "Leave, as do /bye and Ctrl-D."),
}
ALIASES = {"/bye": "/exit", "/quit": "/exit", "/?": "/help"}
ELSEWHERE = {
    "/set": "use /system or /think. Sampling is set by flags, such as --temperature.",
    "/show": "/system shows the system message, and 'ninfer inspect MODEL' the model.",
}
"""Maps Ollama's other commands to what does their job here."""
WITH_PATH = [name for name, command in COMMANDS.items() if command.takes == "FILE"]
