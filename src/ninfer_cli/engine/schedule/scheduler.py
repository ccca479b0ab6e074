"""Continuous batching with chunked prefill: decides which tokens each pass holds."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ninfer_cli.engine.schedule.admission import SequenceManager
from ninfer_cli.engine.schedule.sequence import DECODE_INPUT, Sequence
from ninfer_cli.engine.spec.verify import Round, VerifyPlanner
from ninfer_cli.model.config import DecoderConfig, MoeConfig
from ninfer_cli.ops.batch import NOT_FINITE, Logprobs, Span
from ninfer_cli.ops.config import Numerics
from ninfer_cli.ops.offload import OffloadedBytes
from ninfer_cli.ops.readout import ReadoutResult

SHARED_PASS_TOKENS = 512
"""The largest prefill pass, in tokens, while other sequences are decoding."""
WIDE_SHARED_PASS_TOKENS = 1024
"""The same where a prefill pass has a large fixed cost: reading all experts, or copying weights from the host."""
TOKENS_PER_DECODE = 256
"""Decoding sequences get one pass for every this many tokens of other sequences' prompts."""
CREDIT_TOKENS = 1024
"""Prompts may get this far ahead of that rate, so a short one is not interrupted by decode passes."""
MAX_PREFILL_SPANS = 16
"""The most sequences in a prefill pass, whose grids are sized as if every span were the longest."""


class Sharing(NamedTuple):
    """How prompts are prefilled while other sequences are decoding."""

    pass_tokens: int
    mixed: bool
    """Whether each decoding sequence has a token in every prefill pass."""

    @classmethod
    def of(cls, config: DecoderConfig, offloaded: OffloadedBytes, numerics: Numerics) -> "Sharing":
        """Four-bit activations are allowed for prompts only, so then the two kinds of token stay apart."""
        wide = isinstance(config.mlp, MoeConfig) or offloaded.streamed or numerics.prefill_a4
        return cls(WIDE_SHARED_PASS_TOKENS if wide else SHARED_PASS_TOKENS, mixed=not numerics.prefill_a4)


@dataclass(frozen=True)
class Pass:
    batch: list[Span]
    sequences: list[Sequence]
    sampled: list[Sequence]
    """The sequences whose spans sample a token, in order."""
    prefill: bool
    proposals: int
    """How many drafts to ask the drafter for after this pass."""
    round: Round | None = None
    riders: int = 0
    """How many of a prefill's first sequences are decoding."""

    @property
    def ends_prompt(self) -> bool:
        """Whether the pass samples the first token after some prompt."""
        return self.prefill and len(self.sampled) > self.riders


class Scheduler:
    """Decoding sequences ride in prefill passes, a token each and without drafts, and have passes of their own."""

    def __init__(
        self, manager: SequenceManager, pass_tokens: int, planner: VerifyPlanner | None, sharing: Sharing
    ) -> None:
        self._manager = manager
        self._pass_tokens = pass_tokens
        self._sharing = sharing
        self._credit = CREDIT_TOKENS if sharing.mixed else 0
        self._turn_tokens = min(TOKENS_PER_DECODE, pass_tokens)
        self._planner = planner
        self._owed = 0
        """Prompt tokens that decoding sequences have waited for, less `_turn_tokens` for each of their passes."""

    def prefill_is_next(self) -> bool:
        running = self._manager.running
        if not any(sequence.prefilling for sequence in running):
            return False
        return self._owed < self._turn_tokens or not any(sequence.decoding for sequence in running)

    def next_pass(self, ahead: bool) -> Pass | None:
        """Return the pass to queue now, if there are work and pages for one. Its sequences advance as if it had run.

        `ahead` says that an earlier pass is still unread. There is then no speculative round and no preemption.
        """
        if not self._manager.supply_pages(may_preempt=not ahead):
            return None
        decoding = [sequence for sequence in self._manager.running if sequence.decoding]
        if self.prefill_is_next():
            following = self._prefill_pass(decoding)
            self._owed = self._owed + sum(len(span.tokens) for span in following.batch) if decoding else 0
            if following.riders:
                self._repay()
            return following
        planned = self._planner.plan(decoding) if self._planner and decoding else None
        if planned and ahead:
            return None
        self._repay()
        return self._decode_pass(decoding, planned) if decoding else None

    def deliver(
        self, finished: Pass, output: list[Any], logprobs: list[Logprobs | None], readouts: list[ReadoutResult]
    ) -> list[tuple[Sequence, int]]:
        """Record a pass's results: one token for each sampling sequence, or after a round a list of tokens for each.

        The tokens of sequences that were released are dropped.
        """
        if finished.prefill:
            results = iter(readouts)
            for sequence, span in zip(finished.sequences, finished.batch, strict=True):
                end = min(span.start + len(span.tokens), sequence.prompt_length)
                sequence.processed = max(sequence.processed, end)
                if span.readout:
                    sequence.readout_result.add(next(results))
            pairs = zip(finished.sampled, output, strict=True)
            output = [token if sequence.readout_result.finite else NOT_FINITE for sequence, token in pairs]
        delivered = []
        rows = 1 + finished.round.length if finished.round else 1
        for index, (sequence, sample) in enumerate(zip(finished.sampled, output, strict=True)):
            tokens = sample if finished.round else [sample]
            if finished.round and sequence.remaining:
                self._manager.accept(sequence, finished.batch[index].start, len(tokens))
                if offered := len(finished.round.proposed[index].tokens):
                    sequence.acceptance.record(offered, len(tokens) - 1)
            for row, token in enumerate(tokens, index * rows):
                if sequence.remaining:
                    delivered.append((sequence, token))
                if token == NOT_FINITE:
                    self._manager.invalidate(sequence)
                elif sequence.remaining:
                    sequence.take(token, logprobs[row] if logprobs else None)
        return delivered

    def _repay(self) -> None:
        self._owed = max(self._owed - self._turn_tokens, -self._credit)

    def _decode_pass(self, decoding: list[Sequence], planned: Round | None) -> Pass:
        planner, length = self._planner, planned.length if planned else 0
        count = planner.proposals(len(decoding), max(each.cached for each in decoding) + 1 + length) if planner else 0
        if planner and planned:
            batch = [planner.span(*each, length, count) for each in zip(decoding, planned.proposed, strict=True)]
        else:
            batch = [sequence.next_span(DECODE_INPUT, count) for sequence in decoding]
        return Pass(batch, decoding, decoding, prefill=False, proposals=count, round=planned)

    def _prefill_pass(self, decoding: list[Sequence]) -> Pass:
        riders = decoding if self._sharing.mixed else []
        width = min(self._pass_tokens, self._sharing.pass_tokens) if decoding else self._pass_tokens
        prompts = self._share(width - len(riders))
        shares = dict.fromkeys(riders, DECODE_INPUT) | prompts
        sampled = [sequence for sequence, tokens in shares.items() if len(tokens) >= _unread(sequence)]
        end = max(sequence.cached + len(tokens) for sequence, tokens in shares.items())
        count = self._planner.proposals(len(decoding) + len(prompts), end) if self._planner and sampled else 0
        batch = [sequence.next_span(tokens, count) for sequence, tokens in shares.items()]
        return Pass(batch, list(shares), sampled, prefill=True, proposals=count, riders=len(riders))

    def _share(self, budget: int) -> dict[Sequence, list[int]]:
        """Share `budget` tokens among the prompts, shortest first, keeping up to half for the oldest."""
        oldest, *others = (sequence for sequence in self._manager.running if sequence.prefilling)
        kept = min(_unread(oldest), (budget + 1) // 2)
        shares = {}
        for sequence in sorted([oldest, *sorted(others, key=_unread)[: MAX_PREFILL_SPANS - 1]], key=_unread):
            if sequence is oldest:
                kept = 0
            if budget > kept:
                shares[sequence] = sequence.prefill_tokens(budget - kept)
                budget -= len(shares[sequence])
        return shares


def _unread(sequence: Sequence) -> int:
    return sequence.given - sequence.cached
