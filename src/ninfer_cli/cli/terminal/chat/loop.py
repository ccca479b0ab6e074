"""Reads one message after another, and hands back the text of any that fails."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.terminal.chat.commands import COMMANDS, WITH_PATH, NoCommandError, obey
from ninfer_cli.cli.terminal.chat.editor import as_command, as_message, open_editor
from ninfer_cli.cli.terminal.chat.session import Session
from ninfer_cli.cli.terminal.console import log


def chat(model: str, session: Session) -> None:
    """Chat until the user leaves. A failure of the model is raised only then, so that they can save first."""
    with _on_ctrl_c(_ignore), open_editor(COMMANDS, WITH_PATH) as editor:
        if log.isEnabledFor(logging.INFO):
            session.display.note(f"Chatting with {model}. /help lists the commands, and /exit or Ctrl-D leaves.\n")
        while not session.is_over:
            attached = len(session.transcript.attached)
            text = editor.read(session.draft, f"[{attached} attached] " if attached else "")
            if text is None:
                break
            session.draft = ""
            if text.strip():
                take(session, text)
                session.display.note("")
    if session.failure is not None:
        raise session.failure


def take(session: Session, text: str) -> None:
    """Obey a command or answer a message. A message that is not answered becomes the session's draft."""
    command, before = as_command(text), session.transcript
    if command and "\n" in text.strip() and command[0] != "/system":
        command = None
    is_for_model = command is None
    try:
        with _on_ctrl_c(_interrupt_once):
            if command:
                obey(session, *command)
            else:
                session.answer(before.asking(as_message(text)))
    except NinferError as error:
        session.display.note(f"error: {error}", "red")
        is_for_model |= isinstance(error, NoCommandError)
    except KeyboardInterrupt:
        session.display.note("stopped")
    if is_for_model and session.transcript is before:
        session.draft = text


@contextmanager
def _on_ctrl_c(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _ignore(number: int, frame: FrameType | None) -> None:
    """However often Ctrl-C is pressed, it must not end the chat."""


def _interrupt_once(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGINT, _ignore)
    raise KeyboardInterrupt
