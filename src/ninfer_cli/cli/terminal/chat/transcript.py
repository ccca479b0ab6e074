"""A conversation as the user holds it, and the file that keeps it."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any, Self

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import replacing
from ninfer_cli.text.prompt.messages import SCHEMA_VERSION, Conversation, Message, parse_conversation, read_messages

MAX_SAVED_BYTES = 512 << 20
PRIVATE = 0o600


@dataclass(frozen=True)
class Transcript:
    """The messages are as they were written or loaded, so a saved file loses nothing of them."""

    messages: tuple[Message, ...] = ()
    tools: list[dict[str, Any]] | None = field(default=None, kw_only=True)
    attached: tuple[dict[str, str], ...] = field(default=(), kw_only=True)
    """The images and videos for the next question, as parts of its content."""

    @classmethod
    def read(cls, path: Path, limit: int = MAX_SAVED_BYTES) -> Self:
        """Read a saved chat, or a messages file."""
        members = read_messages(path, limit)
        return cls(tuple(members["messages"]), tools=members["tools"])

    def write(self, path: Path) -> None:
        """Write a file that only the user can read. A failure leaves any earlier file as it was."""
        document = {"schema_version": SCHEMA_VERSION, "messages": self.messages}
        text = json.dumps(document | ({"tools": self.tools} if self.tools else {}), ensure_ascii=False, indent=2)
        data = f"{text}\n".encode(errors="replace")
        if len(data) > MAX_SAVED_BYTES:
            raise NinferError(f"with its images, the chat is larger than the limit of {MAX_SAVED_BYTES:,} bytes")
        if os.path.exists(path) and not os.path.isfile(path):
            raise NinferError(f"{path} is not a file; give a file's name")
        with replacing(Path(os.path.realpath(path))) as file:
            with suppress(OSError):  # Some file systems have no modes.
                os.chmod(file.name, PRIVATE)
            file.write(data)

    def continues(self, path: Path) -> bool:
        """Whether the file holds only the start of this conversation, so that replacing it loses nothing."""
        with suppress(NinferError):
            if os.path.isfile(path):
                saved = self.read(path)
                return (saved.messages, saved.tools) == (self.messages[: len(saved.messages)], self.tools)
        return False

    @property
    def instructions(self) -> tuple[Message, ...]:
        """The leading system messages."""
        return tuple(takewhile(_instructs, self.messages))

    @property
    def turns(self) -> tuple[Message, ...]:
        return tuple(dropwhile(_instructs, self.messages))

    def with_system(self, text: str) -> Self:
        """Replace the leading system messages. An empty text leaves none."""
        return replace(self, messages=(*[{"role": "system", "content": text}] * bool(text), *self.turns))

    def asking(self, text: str) -> Self:
        """Add a question, which takes what is attached."""
        content = [*self.attached, {"type": "text", "text": text}] if self.attached else text
        return replace(self, messages=(*self.messages, {"role": "user", "content": content}), attached=())

    def unanswered(self) -> Self:
        """Drop the answers that follow the last question."""
        kept = list(dropwhile(lambda message: message["role"] == "assistant", reversed(self.messages)))
        return replace(self, messages=tuple(reversed(kept)))

    def conversation(self) -> Conversation:
        return parse_conversation(list(self.messages), self.tools)


def _instructs(message: Message) -> bool:
    return message["role"] in ("system", "developer")
