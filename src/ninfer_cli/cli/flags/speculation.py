"""The flags of speculative decoding, which `run`, `serve`, `bench` and `compile` share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.flags.common import option, switch
from ninfer_cli.cli.terminal.console import log

if TYPE_CHECKING:
    from ninfer_cli.engine.spec.config import Speculation

NINFER_MAX_COPIED = 63

Spec = Annotated[
    Literal["mtp", "dflash", "dflash2", "ngram", "auto", "none"],
    option("--spec", "DRAFTER", "Speculate with mtp, dflash, dflash2, ngram or auto. By default, none."),
]
DraftTokens = Annotated[int | None, option("--draft-tokens", "N", "1 to 15. By default, 3 for MTP and 7 for DFlash.")]
LmHeadDraft = Annotated[bool, switch("lm-head-draft", "Require the proposal head. By default it is used if stored.")]
FullDraftHead = Annotated[bool, switch("full-draft-head", "Draft with the model's own head.")]
Adaptive = Annotated[bool, switch("adaptive-mtp", "Fit the number of drafts to their acceptance and cost.")]
NgramDraftTokens = Annotated[
    int | None, option("--ngram-draft-tokens", "N", "The most tokens in a copy, 15 by default. 0 for no copies.")
]
NgramMinMatch = Annotated[
    int | None, option("--ngram-min-match", "N", "Copy after a match of N tokens, 4 to 64. 12 by default.")
]
LookupNgram = Annotated[int, option("--lookup-ngram", "N", "NInfer's older flag for copying.", min=0, hidden=True)]


@dataclass(frozen=True)
class Flags:
    """Use as `drafting: speculation_flags.Flags = speculation_flags.DEFAULTS`, under `with_flag_groups`."""

    spec: Spec = "none"
    draft_tokens: DraftTokens = None
    lm_head_draft: LmHeadDraft = False
    full_draft_head: FullDraftHead = False
    adaptive: Adaptive = False
    ngram_draft_tokens: NgramDraftTokens = None
    ngram_min_match: NgramMinMatch = None
    lookup_ngram: LookupNgram = 0


DEFAULTS = Flags()


def chosen(flags: Flags) -> "Speculation | None":
    """The counts are checked when the model is opened, where an error can say what it holds."""
    from ninfer_cli.engine.spec.config import MAX_MATCH, MIN_MATCH, Speculation
    from ninfer_cli.ops.batch import MAX_DRAFTS

    spec, ngram_draft_tokens, ngram_min_match = flags.spec, flags.ngram_draft_tokens, flags.ngram_min_match
    if flags.lm_head_draft and flags.full_draft_head:
        raise NinferError("--lm-head-draft contradicts --full-draft-head; leave one out")
    if flags.lookup_ngram:
        spec = "ngram" if spec == "none" else spec
        ngram_draft_tokens = ngram_draft_tokens or None
        if ngram_min_match is None:
            ngram_min_match = min(max(flags.lookup_ngram, MIN_MATCH), MAX_MATCH)
        log.info("--lookup-ngram is served by n-gram copying, as --spec %s --ngram-min-match %d", spec, ngram_min_match)
    if spec == "none":
        given = {
            "--draft-tokens": flags.draft_tokens is not None,
            "--lm-head-draft": flags.lm_head_draft,
            "--full-draft-head": flags.full_draft_head,
            "--adaptive-mtp": flags.adaptive,
            "--ngram-draft-tokens": ngram_draft_tokens,
        }
        for flag in filter(given.get, given):
            raise NinferError(f"{flag} needs --spec mtp, dflash, dflash2, ngram or auto")
        if ngram_min_match is not None:
            log.info("--ngram-min-match does nothing without --spec")
        return None
    if ngram_draft_tokens is not None and MAX_DRAFTS < ngram_draft_tokens <= NINFER_MAX_COPIED:
        log.info("--ngram-draft-tokens %d is lowered to %d, the longest copy here", ngram_draft_tokens, MAX_DRAFTS)
        ngram_draft_tokens = MAX_DRAFTS
    proposal_head = flags.lm_head_draft if flags.lm_head_draft or flags.full_draft_head else None
    return Speculation(spec, flags.draft_tokens, proposal_head, flags.adaptive, ngram_draft_tokens, ngram_min_match)


def synthetic_drafters(speculation: "Speculation | None") -> tuple[str, ...]:
    """Those that a model with random weights is made with. For "auto", as in the official 27B."""
    if speculation is None or speculation.kind == "ngram":
        return ()
    return ("mtp", "dflash2") if speculation.kind == "auto" else (speculation.kind,)
