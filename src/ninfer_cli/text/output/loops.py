"""Tells when reasoning has fallen into a loop, by NInfer's two tests."""

import re
from collections import Counter, deque
from itertools import islice

PERIODIC_CHARACTERS = 2048
MAX_PERIOD = 64
RUN_WORDS = 12
MIN_REPEATS = 3
RECENT_WORDS = 2000
REPEATED_WORDS = RECENT_WORDS // 4
REMEMBERED_WORDS = 30_000
_WORD = re.compile(r"\w+|\S")


class LoopDetector:
    """Reasoning loops if its end has a short period, or if much of its end is runs of words that keep coming back."""

    def __init__(self) -> None:
        self._end = ""
        self._open_word = ""
        """The last word so far, if more text may lengthen it."""
        self._words: deque[str] = deque(maxlen=RUN_WORDS)
        self._runs: deque[int] = deque()
        """The hash of the run that ends at each remembered word."""
        self._counts: Counter[int] = Counter()

    def feed(self, text: str) -> None:
        self._end = (self._end + text)[-PERIODIC_CHARACTERS:]
        text = self._open_word + text
        words = _WORD.findall(text)
        self._open_word = words.pop()[-PERIODIC_CHARACTERS:] if text[-1:].strip() else ""
        for word in words:
            self._words.append(word.casefold())
            if len(self._words) == RUN_WORDS:
                self._remember(hash(tuple(self._words)))

    @property
    def loops(self) -> bool:
        return self._is_periodic() or self._repeated_words() >= REPEATED_WORDS

    def _remember(self, run: int) -> None:
        self._runs.append(run)
        self._counts[run] += 1
        if len(self._runs) > REMEMBERED_WORDS - RUN_WORDS + 1:
            oldest = self._runs.popleft()
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]

    def _is_periodic(self) -> bool:
        end = self._end
        return len(end) == PERIODIC_CHARACTERS and any(
            end.startswith(end[period:]) for period in range(1, MAX_PERIOD + 1)
        )

    def _repeated_words(self) -> int:
        """How many of the recent words lie in a repeated run. Places are counted back from the last word."""
        count = covered = 0
        for place, run in enumerate(islice(reversed(self._runs), RECENT_WORDS)):
            if self._counts[run] >= MIN_REPEATS:
                end = min(place + RUN_WORDS, RECENT_WORDS)
                count, covered = count + end - max(place, covered), end
        return count
