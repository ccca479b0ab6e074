"""Fill-in-the-middle prompts, in llama.cpp's layout, for vocabularies that have the tokens for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ninfer_cli.base.errors import NinferError
from ninfer_cli.text.tokens.segments import encode_in_slices
from ninfer_cli.text.tokens.tokenizer import Tokenizer

_SPELLINGS = {
    "pre": "<|fim_prefix|> <fim_prefix> <fim-prefix> <\uff5cfim▁begin\uff5c> ▁<PRE> <PRE> <|code_prefix|> <|prefix|>",
    "suf": "<|fim_suffix|> <fim_suffix> <fim-suffix> <\uff5cfim▁hole\uff5c> ▁<SUF> <SUF> <|code_suffix|> <|suffix|>",
    "mid": "<|fim_middle|> <fim_middle> <fim-middle> <\uff5cfim▁end\uff5c> ▁<MID> <MID> <|code_middle|> <|middle|>",
    "rep": "<|repo_name|> <|fim_repo|> <fim-repo> <reponame> <REPO>",
    "sep": "<|file_sep|> <|file_separator|>",
    "pad": "<|fim_pad|> <fim_pad> <fim-pad>",
    "eot": "▁<EOT> <EOT>",
}
"""By GGUF's name for each role. `fim_<role>_token` in `tokenizer_config.json` comes first."""
_PROJECT, _CURRENT_FILE, _SNIPPET = "myproject\n", "filename\n", "\n\n--- snippet ---\n\n"
_CHARACTERS_A_TOKEN = 32
"""No more text than this is tokenised for each token that there is room for."""


class NoInfillError(NinferError):
    def __init__(self) -> None:
        super().__init__(
            "this model cannot fill in the middle, as its vocabulary has no tokens such as <|fim_prefix|>; "
            "use a model that was trained for it, such as Qwen2.5-Coder"
        )


class File(NamedTuple):
    name: str
    text: str


@dataclass(frozen=True)
class InfillPrompt:
    token_ids: list[int]
    shared: int
    """How many tokens come before the edited file's text. They stay the same while the user types."""
    truncated: bool = False


class Infill:
    """Lays out a model's prompts. The texts are plain: none of them becomes a control token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids = _role_ids(tokenizer)
        if not fills_in(tokenizer):
            raise NoInfillError
        self._start = [] if tokenizer.start_id is None else [tokenizer.start_id]
        self.stop_ids = tuple(self._ids.values())
        """A model that writes any of these has left the gap."""

    def prompt(self, prefix: str, suffix: str) -> InfillPrompt:
        """A prompt for one file, with all of its text."""
        return InfillPrompt(self._start + self._gap(self._plain(prefix), self._plain(suffix)), len(self._start))

    def project_prompt(self, prefix: str, suffix: str, files: Sequence[File], room: int) -> InfillPrompt:
        """A prompt after other files, cut to `room` tokens.

        The earliest files go first. Then the text furthest from the gap goes, until three quarters are prefix.
        """
        head = self._start + self._marked("rep", _PROJECT)
        current = self._marked("sep", _CURRENT_FILE)
        room = max(room - len(head) - len(current) - len(self._gap([], [])), 0)
        reach = (room + 1) * _CHARACTERS_A_TOKEN
        before, after = self._plain(prefix[-reach:]), self._plain(suffix[:reach])
        truncated = max(len(prefix), len(suffix)) > reach or len(before) + len(after) > room
        after = after[: max(room // 4, room - len(before))]
        before = before[max(len(before) + len(after) - room, 0) :]
        room -= len(before) + len(after)
        kept: list[list[int]] = []
        for file in reversed(files):
            if len(file.text) > reach or len(token_ids := self._file(file)) > room:
                truncated = True
                break
            kept.append(token_ids)
            room -= len(token_ids)
        shared = [*head, *(token_id for token_ids in reversed(kept) for token_id in token_ids), *current]
        return InfillPrompt(shared + self._gap(before, after), len(shared), truncated)

    def _gap(self, before: list[int], after: list[int]) -> list[int]:
        return [self._ids["pre"], *before, self._ids["suf"], *after, self._ids["mid"]]

    def _file(self, file: File) -> list[int]:
        return (self._marked("sep", f"{file.name}\n") or self._plain(_SNIPPET)) + self._plain(file.text)

    def _marked(self, role: str, text: str) -> list[int]:
        return [self._ids[role], *self._plain(text)] if role in self._ids else []

    def _plain(self, text: str) -> list[int]:
        return encode_in_slices(self._tokenizer, self._tokenizer.as_plain(text)).tolist()


def fills_in(tokenizer: Tokenizer) -> bool:
    return _role_ids(tokenizer).keys() >= {"pre", "suf", "mid"}


def _role_ids(tokenizer: Tokenizer) -> dict[str, int]:
    ids: dict[str, int] = {}
    for role, usual in _SPELLINGS.items():
        for spelling in (tokenizer.config.get(f"fim_{role}_token"), *usual.split()):
            if isinstance(spelling, str) and (token_id := tokenizer.token_id(spelling)) is not None:
                ids.setdefault(role, token_id)
    return ids
