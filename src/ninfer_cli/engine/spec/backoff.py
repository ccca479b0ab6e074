"""While drafts keep missing, the drafter rests, and is woken for a probe as often as a budget of time allows."""

PROBE_SHARE = 0.005
"""The share of decoding time that probes may lose."""
MAX_CREDIT = 1.0
WAKING_PASSES = 4
"""A drafter takes in this many tokens before a probe, as the latest ones tell it most."""
WAKING_COST = 0.2
"""What those passes and the stall after a probe lose. All costs are in plain steps."""
UNTIMED_COST = 1.55
"""The assumed cost of a probe's round, where it could not be timed."""
MAX_COST = 4.0
"""A slower round was probably held up by something else."""


class Backoff:
    """A probe is one round with one draft. Plain steps earn credit for it, and so do the tokens that it gains."""

    def __init__(self) -> None:
        self._credit = MAX_CREDIT
        self._floor = 0.0
        """The drafter rests while the credit is not above this."""
        self._wait = 0
        """The passes that the drafter must take in before it proposes."""

    @property
    def probe_is_due(self) -> bool:
        return self._credit > self._floor and not self._wait

    def begin_reply(self) -> None:
        """New text may be easier, so its first probe may be borrowed. The drafter has just taken in the prompt."""
        self._floor, self._wait = -MAX_CREDIT, 0

    def rests(self, may_probe: bool, proposed: int) -> bool:
        """Count a plain step that was just queued, and say whether the drafter skips it."""
        self._credit = min(self._credit + PROBE_SHARE, MAX_CREDIT)
        if proposed:
            self._floor, self._wait = 0.0, 1
        elif may_probe and self._credit > self._floor:
            self._wait = max(self._wait - 1, 0)
        else:
            self._wait = WAKING_PASSES
            return True
        return False

    def charge(self, cost: float | None, tokens: float) -> None:
        """Account for a probe's round, which gave each sequence so many tokens on average."""
        loss = (UNTIMED_COST if cost is None else min(cost, MAX_COST)) + WAKING_COST - tokens
        self._credit, self._wait = min(self._credit - loss, MAX_CREDIT), 0
