"""Runs the drafter after each pass of the model, or lets it rest."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ninfer_cli.engine.schedule.scheduler import Pass
from ninfer_cli.engine.schedule.sequence import Sequence
from ninfer_cli.engine.spec.adaptive import AdaptiveDraftLength
from ninfer_cli.engine.spec.verify import PADDING, VerifyPlanner
from ninfer_cli.ops.backend import Backend
from ninfer_cli.ops.batch import MAX_SKIPPED, PAGE_TOKENS


@dataclass(frozen=True)
class _Probe:
    indices: dict[Sequence, int]
    """The index of the token that each sequence's draft stands for."""
    drafts: Callable[[], list[int]]

    def outcomes(self) -> list[tuple[int, int]]:
        """The drafts offered and accepted, for each sequence whose token has come by now."""
        tokens = [sequence.tokens[index : index + 1] for sequence, index in self.indices.items()]
        if not any(tokens):
            return []
        return [(1, int(token == [draft])) for token, draft in zip(tokens, self.drafts(), strict=True) if token]


@dataclass
class DrafterRunner:
    """The tokens that a resting drafter skips get zeros in its KV cache, which would else hold another sequence's."""

    backend: Backend
    planner: VerifyPlanner
    pass_tokens: int
    _blank_until: dict[Sequence, int] = field(default_factory=dict)
    """For the sequences of the latest pass, if the drafter skipped it, the position at which their zeros end."""
    _probe: _Probe | None = None

    def follow(self, work: Pass) -> None:
        """Call this right after a pass is queued."""
        adaptive, count = self.planner.adaptive, work.proposals
        if adaptive and (work.prefill or (work.round and adaptive.backs_off)):
            count = 0  # After a prefill, MTP would run its whole layer over the prompt.
        if work.prefill or work.round or not self.planner.rests(len(work.batch), count):
            self.backend.draft(count)
            self._blank_until = {}
        else:
            self._skip(work)
        if adaptive and adaptive.backs_off:
            self._follow_probes(adaptive, work, probes=count > 0)
            count = 0  # A probe's draft is never verified.
        for sequence in work.sampled:
            sequence.drafts = count

    def _follow_probes(self, adaptive: AdaptiveDraftLength, work: Pass, probes: bool) -> None:
        """Note a probe that was just queued, and report the latest one once its tokens have come."""
        if probes:
            indices = {sequence: sequence.cached + 1 for sequence in work.sampled}
            self._probe = _Probe(indices, self.backend.first_drafts([sequence.slot for sequence in indices]))
        elif work.ends_prompt:
            adaptive.begin_reply()
        if self._probe and (outcomes := self._probe.outcomes()):
            self._probe = None
            adaptive.record(outcomes)

    def _skip(self, work: Pass) -> None:
        """Write zeros ahead, within each sequence's last page, so that most steps need no launch."""
        share, blank, until = self.pass_tokens // len(work.batch), [], {}
        for sequence, span in zip(work.sequences, work.batch, strict=True):
            until[sequence] = self._blank_until.get(sequence, 0)
            if span.start >= until[sequence]:
                length = min(PAGE_TOKENS - span.start % PAGE_TOKENS, share, MAX_SKIPPED)
                blank.append(replace(span, tokens=[PADDING] * length, sample=False, masks=()))
                until[sequence] = span.start + length
        self._blank_until = until
        if blank:
            self.backend.skip_drafter(blank)
