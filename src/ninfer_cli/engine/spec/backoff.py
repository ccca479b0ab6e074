"""While drafts keep missing, the drafter rests, and is woken now and then for a probe."""

from itertools import chain, repeat

FIRST_GAPS = (4, 16)
GAP = 64
"""The steps from one probe to the next, after `FIRST_GAPS`. With its waking, a probe costs about a third of a step."""
WAKING_STEPS = 4
"""A drafter takes in this many tokens before a probe, as the latest ones tell it most."""
MIN_REPLY_GAP = 32
"""A new reply is probed at once, unless fewer steps than this have run since the last probe."""


class Backoff:
    """A probe is one draft that is never verified, but compared with the token that the next plain step samples."""

    def __init__(self) -> None:
        self._gaps = chain(FIRST_GAPS, repeat(GAP))
        self._wait = 0
        self._since = 0

    @property
    def probe_is_due(self) -> bool:
        return not self._wait

    def begin_reply(self) -> None:
        """New text may be easier, and the drafter has just taken in its prompt."""
        if self._since >= MIN_REPLY_GAP:
            self._wait = 0

    def rests(self, may_probe: bool, probes: bool) -> bool:
        """Count a plain step that was just queued, and say whether the drafter skips it."""
        if probes:
            self._wait, self._since = next(self._gaps) - 1, 0
            return False
        rests = self._wait > WAKING_STEPS or not may_probe
        self._wait = max(self._wait - 1, WAKING_STEPS if rests else 0)
        self._since += 1
        return rests
