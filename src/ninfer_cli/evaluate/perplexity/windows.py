"""Cuts a document's tokens into the windows of NInfer's perplexity protocol."""

from collections.abc import Sequence
from dataclasses import dataclass

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.options import MAX_CONTEXT
from ninfer_cli.engine.scoring import Passage

MIN_TOKENS = 2
"""Scoring needs one token to predict from, and one to predict."""


@dataclass(frozen=True)
class Window:
    """Tokens `begin` to `end` of a document run from an empty state, and are scored from `target_begin` on."""

    begin: int
    target_begin: int
    end: int

    def of(self, token_ids: Sequence[int], bos_id: int | None = None) -> Passage:
        """As in llama.cpp, `bos_id` takes the place of the first token, which is never scored."""
        ids = token_ids[self.begin : self.end]
        return Passage(ids if bos_id is None else [bos_id, *ids[1:]], self.target_begin - self.begin)


@dataclass(frozen=True)
class Windowing:
    context: int = 4096
    stride: int = 2048
    """The stride is unused if the windows are disjoint."""
    disjoint: bool = False

    def __post_init__(self) -> None:
        if not MIN_TOKENS <= self.context <= MAX_CONTEXT:
            raise NinferError(f"--context must be from {MIN_TOKENS} to {MAX_CONTEXT:,}, not {self.context}")
        if not self.disjoint and not 1 <= self.stride < self.context:
            raise NinferError(
                f"--stride ({self.stride}) must be at least 1 and below --context ({self.context}); "
                f"give --stride {self.context // 2}, or --disjoint for windows that do not overlap"
            )

    @property
    def step(self) -> int:
        """The tokens from the end of one window to the end of the next."""
        return self.context if self.disjoint else self.stride

    def windows(self, tokens: int) -> list[Window]:
        """The windows of a document of this length; none if it is too short."""
        if self.disjoint:
            begins = range(0, tokens - self.context + 1, self.context)
            return [Window(begin, begin + 1, begin + self.context) for begin in begins]
        if tokens < MIN_TOKENS:
            return []
        ends = [*range(self.context, tokens, self.stride), tokens]
        return [
            Window(max(end - self.context, 0), scored, end) for scored, end in zip([1, *ends[:-1]], ends, strict=True)
        ]
