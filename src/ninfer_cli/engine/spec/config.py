"""The settings of speculative decoding, and its acceptance counters."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ninfer_cli.base.errors import NinferError, check_range
from ninfer_cli.ops.batch import MAX_DRAFTS

DRAFT_TOKENS = {"dflash2": 7, "dflash": 7, "mtp": 3}
"""Each drafter's default draft length. The best drafter comes first."""
KINDS = ("mtp", "dflash", "dflash2", "ngram", "auto")
NGRAM_MIN_MATCH = 12
MIN_MATCH = 4
MAX_MATCH = 64


@dataclass(frozen=True)
class SpecConfig:
    """A `Speculation` with its defaults resolved for one artifact."""

    drafter: str | None = None
    drafts: int = 0
    """The most tokens that the drafter proposes."""
    proposal_head: bool = False
    adaptive: bool = False
    """Whether the draft length adapts, up to `drafts`."""
    ngram_drafts: int = 0
    """The most tokens that n-gram lookup proposes; 0 turns it off."""
    min_match: int = NGRAM_MIN_MATCH
    automatic: bool = False
    """Whether the user left the choice to "auto", so that drafts must not change what a seed gives."""

    @property
    def name(self) -> str | None:
        return self.drafter or ("ngram" if self.ngram_drafts else None)

    @property
    def max_drafts(self) -> int:
        return max(self.drafts, self.ngram_drafts)

    @property
    def margin(self) -> int:
        """The most tokens that a round and the drafting after it reach past a plain pass."""
        return self.max_drafts + (self.drafts + 1 if self.drafts else 0)


@dataclass(frozen=True)
class Speculation:
    """The user's settings; None means the default. `resolve` checks the counts, as it knows what the file holds."""

    kind: str
    draft_tokens: int | None = None
    """With the kind "ngram", this also limits `ngram_draft_tokens`."""
    proposal_head: bool | None = None
    """By default the proposal head is used if the file has one."""
    adaptive: bool = False
    """The kind "auto" is always adaptive."""
    ngram_draft_tokens: int | None = None
    ngram_min_match: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise NinferError(f"there is no drafter {self.kind!r}; choose one of {', '.join(KINDS)}")
        check_range("ngram-min-match", self.ngram_min_match, MIN_MATCH, MAX_MATCH)

    def resolve(self, held: Sequence[str], has_proposal_head: bool) -> SpecConfig:
        """Resolve the defaults for an artifact that holds the drafters `held`."""
        try:
            return self._resolve(held, has_proposal_head)
        except NinferError as error:
            parts = [*held, *["a proposal head"] * has_proposal_head]
            holds = ", ".join(parts) if parts else "no drafter, but --spec ngram needs none"
            raise NinferError(f"{error}; this file holds {holds}") from None

    def choices(self, held: Sequence[str], has_proposal_head: bool) -> list[SpecConfig]:
        """Resolve "auto" for each drafter in `held`, the best first, and then for n-gram drafts alone."""
        specs = [self.resolve([kind], has_proposal_head) for kind in DRAFT_TOKENS if kind in held]
        ngram = replace(self, proposal_head=None).resolve([], has_proposal_head)
        return [*specs, ngram] if ngram.ngram_drafts else specs

    def _resolve(self, held: Sequence[str], has_proposal_head: bool) -> SpecConfig:
        kind = next((name for name in DRAFT_TOKENS if name in held), "ngram") if self.kind == "auto" else self.kind
        if kind != "ngram" and kind not in held:
            raise NinferError(f"--spec {kind} needs that drafter's weights")
        if self.proposal_head and (kind == "ngram" or not has_proposal_head):
            raise NinferError("--lm-head-draft needs a drafter and a proposal head")
        check_range("draft-tokens", self.draft_tokens, 1, MAX_DRAFTS)
        check_range("ngram-draft-tokens", self.ngram_draft_tokens, int(self.kind == "ngram"), MAX_DRAFTS)
        ngram_drafts = MAX_DRAFTS if self.ngram_draft_tokens is None else self.ngram_draft_tokens
        min_match = self.ngram_min_match or NGRAM_MIN_MATCH
        common = SpecConfig(ngram_drafts=ngram_drafts, min_match=min_match, automatic=self.kind == "auto")
        if kind == "ngram":
            return replace(common, ngram_drafts=min(ngram_drafts, self.draft_tokens or ngram_drafts))
        head = has_proposal_head and self.proposal_head is not False
        drafts, adaptive = self.draft_tokens or DRAFT_TOKENS[kind], self.adaptive or common.automatic
        return replace(common, drafter=kind, drafts=drafts, proposal_head=head, adaptive=adaptive)


@dataclass
class Acceptance:
    """Counters for the rounds in which a sequence had drafts to verify, n-gram drafts included."""

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    by_position: list[int] = field(default_factory=list)
    """How often the first draft was accepted, the second, and so on."""

    def record(self, drafted: int, accepted: int) -> None:
        self.rounds += 1
        self.drafted += drafted
        self.accepted += accepted
        self.by_position += [0] * (drafted - len(self.by_position))
        for position in range(accepted):
            self.by_position[position] += 1

    def withdraw(self, accepted: int, kept: int) -> None:
        """Uncount the latest round's accepted drafts past `kept`, because the output ended there."""
        self.accepted -= accepted - kept
        for position in range(kept, accepted):
            self.by_position[position] -= 1
