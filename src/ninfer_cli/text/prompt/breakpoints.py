"""Where later prompts are likely to branch off from this one. A wrong guess costs time and never changes an answer."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

MAX_MARKERS = 4
MIN_RAW_TOKENS = 512


@dataclass(frozen=True)
class Framing:
    """How a template lays out turns, as far as that can be seen from outside."""

    turn_token: int | None
    """The control token that starts every turn, if there is one."""
    opener_tokens: int
    """The length of what opens the assistant's next turn."""
    merges_results: bool
    """Whether consecutive tool results share a turn."""
    question_token: int | None = None
    """The token after `turn_token` in a user's turn. It is set if other turns do not match messages one to one."""
    result_end: int | None = None
    """The token that ends a tool's result."""

    def breakpoints(self, token_ids: list[int], roles: Sequence[str], markers: Iterable[int]) -> tuple[int, ...]:
        """`roles` has one entry for each message, and a last one for the turn that the model is about to write."""
        starts = self._turn_starts(token_ids)
        if self.question_token is not None:
            return _inside(token_ids, self._around_questions(token_ids, starts))
        leading = next(at for at, role in enumerate(roles) if role not in ("system", "developer"))
        # Turns are matched to messages from the end, since a template may add a system turn of its own.
        ends: dict[int, int] = {}  # By message: where the next turn starts.
        turn = len(starts)
        for at in reversed(range(leading, len(roles))):
            turn -= not (self.merges_results and at > leading and roles[at - 1] == roles[at] == "tool")
            if turn < 0:
                return _inside(token_ids, starts[-1:] or [len(token_ids) - self.opener_tokens - 1])
            ends[at - 1] = starts[turn]

        # Qwen's templates drop the reasoning of the turns after the last question once another question follows.
        question = max((at for at, role in enumerate(roles) if role == "user"), default=leading - 1)
        rewritten = roles.index("assistant", question + 1)
        marked = sorted({max(at, leading - 1) for at in markers if 0 <= at < len(roles) - 1})[-MAX_MARKERS:]
        return _inside(token_ids, [ends[at] for at in (leading - 1, rewritten - 1, len(roles) - 2, *marked)])

    def _around_questions(self, token_ids: list[int], starts: list[int]) -> list[int]:
        """The first question's start, the last one's end, and the end of the last message."""
        questions = [
            turn for turn, start in enumerate(starts) if token_ids[start + 1 : start + 2] == [self.question_token]
        ]
        places = starts[questions[0] :][:1] + starts[questions[-1] + 1 :][:1] if questions else []
        later = range(len(token_ids) - 1, starts[-1], -1) if starts else ()
        return places + ([next((at for at in later if token_ids[at] == self.result_end), starts[-1])] if starts else [])

    def _turn_starts(self, token_ids: list[int]) -> list[int]:
        starts = [-1]
        with suppress(ValueError):
            while self.turn_token is not None:
                starts.append(token_ids.index(self.turn_token, starts[-1] + 1))
        return starts[1:]


def raw_breakpoints(token_ids: list[int]) -> tuple[int, ...]:
    """The last token of a raw prompt may merge with the text that a later prompt adds."""
    return (len(token_ids) - 1,) if len(token_ids) >= MIN_RAW_TOKENS else ()


def _inside(token_ids: list[int], breakpoints: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted({position for position in breakpoints if 0 < position < len(token_ids)}))
