"""Reads the user's messages, with editing, history and completion."""

import os
import re
import select
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session, get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.input import create_input
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.lexers import SimpleLexer
from prompt_toolkit.output import create_output
from prompt_toolkit.output.plain_text import PlainTextOutput
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.shortcuts import CompleteStyle

from ninfer_cli.cli.terminal.chat.history import open_history
from ninfer_cli.cli.terminal.display import is_dumb_terminal
from ninfer_cli.cli.terminal.escaping import escape_controls, unescaped

PROMPT = "> "
MORE_PROMPT = ". "
STYLE = "bold ansicyan"
CONTINUATION = "\\"
BLOCK_QUOTES = '"""'
_COMMAND = re.compile(r"(/(?:[A-Za-z]+!?|\?))(?:\s+(.*))?", re.DOTALL)


def as_command(text: str) -> tuple[str, str] | None:
    """Split a command into its name and the rest. A path is none, and nor is a line that starts with a space."""
    match = _COMMAND.fullmatch(text.rstrip())
    return match and (match[1].lower(), match[2] or "")


def as_message(text: str) -> str:
    """Drop the space that keeps a leading slash from making a command."""
    return text[1:] if text.startswith(" /") else text


class Editor:
    def __init__(self, commands: Collection[str], with_path: Collection[str]) -> None:
        """Tab completes the `commands`, and a file's name after those `with_path`."""
        self._session: PromptSession[str] = PromptSession(
            multiline=True,
            prompt_continuation=lambda width, _, wraps: [(STYLE, ("" if wraps else MORE_PROMPT).rjust(width))],
            history=open_history(),
            key_bindings=_key_bindings(),
            completer=_Completer(commands, with_path),
            complete_style=CompleteStyle.READLINE_LIKE,
            complete_while_typing=False,
            lexer=SimpleLexer("bold"),
            input_processors=[TabsProcessor(char1=" ", char2=" ")],
            enable_suspend=True,
        )

    def read(self, draft: str = "", label: str = "") -> str | None:
        """Let the user edit `draft` into a message. None is the end of input.

        Ctrl-C gives an empty message, and leaves what was typed in the history.
        """
        prompt = (
            label + PROMPT + escape_controls(draft) * is_dumb_terminal()
        )  # A dumb terminal shows only what is typed.
        try:
            # Ctrl-C comes as a key here. With `handle_sigint`, its signal could interrupt the editor's own clean-up.
            return self._session.prompt([(STYLE, prompt)], default=draft, handle_sigint=False)
        except KeyboardInterrupt:
            self._session.default_buffer.append_to_history()
            return ""
        except EOFError:
            return None
        finally:
            self._session.output.enable_bracketed_paste()  # A paste during the answer must stay one message too.
            self._session.output.flush()


@contextmanager
def open_editor(commands: Collection[str], with_path: Collection[str]) -> Iterator[Editor]:
    """The editor draws on stderr, so that redirected answers stay alone, unless only stdout is a terminal."""
    stream = unescaped(sys.stdout if sys.stdout.isatty() and not sys.stderr.isatty() else sys.stderr)
    output = PlainTextOutput(stream) if is_dumb_terminal() else create_output(stream)
    if isinstance(output, Vt100_Output):
        output.enable_cpr = False  # Nothing here needs the cursor's position, and a late report would be typed.
    with ExitStack() as stack:
        stack.enter_context(create_app_session(create_input(sys.stdin), output))
        stack.enter_context(_keeping_keys(sys.stdin))
        stack.callback(output.flush)
        stack.callback(output.disable_bracketed_paste)
        yield Editor(commands, with_path)


@contextmanager
def _keeping_keys(keyboard: TextIO) -> Iterator[None]:
    """Keep what is typed during an answer for the next message: unseen, of any length, and past a Ctrl-C."""
    if os.name != "posix":
        yield
        return
    import termios

    before, modes = termios.tcgetattr(keyboard), termios.tcgetattr(keyboard)
    modes[0] &= ~termios.ICRNL
    modes[3] = modes[3] & ~(termios.ECHO | termios.ICANON) | termios.NOFLSH
    termios.tcsetattr(keyboard, termios.TCSANOW, modes)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal has closed.
            termios.tcsetattr(keyboard, termios.TCSANOW, before)


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    @keys.add("c-j", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer, waiting = event.current_buffer, event.key_processor.input_queue
        if event.data == "\r" and waiting and waiting[0].data == "\n":
            waiting.popleft()
        in_block = buffer.text.startswith(BLOCK_QUOTES) and buffer.text.count(BLOCK_QUOTES) == 1
        # A backslash that ends a paste or a recalled message is part of the text.
        typing = any(key.key in (CONTINUATION, Keys.Backspace) for key in event.previous_key_sequence)
        if in_block or _text_follows(event):
            buffer.insert_text("\n")
        elif typing and buffer.document.text_before_cursor.endswith(CONTINUATION):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab", filter=Condition(lambda: not re.fullmatch("/.*", get_app().current_buffer.text)))
    def tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    @keys.add(Keys.BracketedPaste)
    def paste(event: KeyPressEvent) -> None:
        text = re.sub(r"\r\n?", "\n", event.data)
        would_be_command = event.current_buffer.cursor_position == 0 and text.startswith("/")
        event.current_buffer.insert_text(" " * would_be_command + text)

    return keys


def _text_follows(event: KeyPressEvent) -> bool:
    """Whether more text came with this key, as it does where a terminal does not mark a paste."""
    if any(key.data.isprintable() and key.data for key in event.key_processor.input_queue):
        return True
    return os.name == "posix" and bool(select.select([event.app.input.fileno()], [], [], 0)[0])


class _Completer(Completer):
    def __init__(self, commands: Collection[str], with_path: Collection[str]) -> None:
        self._commands, self._with_path = commands, with_path

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        name, space, rest = document.text_before_cursor.partition(" ")
        if not space:
            return [Completion(each, -len(name)) for each in self._commands if each.startswith(name)]
        if name in self._with_path:
            return PathCompleter(expanduser=True).get_completions(Document(rest), complete_event)
        return ()
