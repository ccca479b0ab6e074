"""The flags of speculative decoding."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from ninfer_cli.base.errors import NinferError
from ninfer_cli.cli.config.ninfer_compat import NgramAliases
from ninfer_cli.cli.flags.common import option, switch
from ninfer_cli.cli.terminal.console import log
from ninfer_cli.cli.terminal.help import Heading

if TYPE_CHECKING:
    from ninfer_cli.engine.spec.config import Speculation

PUBLISHED_DRAFTERS = {
    **dict.fromkeys(("qwen38-27b", "qwen38-27b-nvfp4", "bonsai2-27b"), ("mtp", "dflash2")),
    **dict.fromkeys(("qwen36-27b", "qwen38-27b-gguf"), ("mtp",)),
    "qwen36-35b-a3b": ("mtp", "dflash"),
}


@dataclass(frozen=True)
class SpeculationFlags:
    heading = Heading("Speculative decoding")

    spec: Annotated[
        Literal["mtp", "dflash", "dflash2", "ngram", "auto", "none"] | None,
        option("--spec", "DRAFTER", "auto, none, mtp, dflash, dflash2 or ngram. By default auto; for bench, none."),
    ] = None
    draft_tokens: Annotated[
        int | None, option("--draft-tokens", "N", "1 to 15. By default, 3 for MTP and 7 for DFlash.")
    ] = None
    lm_head_draft: Annotated[
        bool, switch("lm-head-draft", "Require the proposal head. By default it is used if stored.")
    ] = False
    full_draft_head: Annotated[bool, switch("full-draft-head", "Draft with the model's own head.")] = False
    adaptive: Annotated[bool, switch("adaptive-mtp", "Fit the number of drafts to their acceptance and cost.")] = False
    ngram_draft_tokens: Annotated[
        int | None, option("--ngram-draft-tokens", "N", "The longest n-gram draft, 15 by default. 0 for none.")
    ] = None
    ngram_min_match: Annotated[
        int | None, option("--ngram-min-match", "N", "The shortest n-gram match to draft from, 4 to 64. 12 by default.")
    ] = None
    ngram_aliases: NgramAliases = NgramAliases()

    def chosen(self, default: str = "auto") -> "Speculation | None":
        """The counts are checked when the model is opened, where an error can say which drafters it holds."""
        from ninfer_cli.engine.spec.config import Speculation

        spec, ngram_tokens, match = self.ngram_aliases.applied(self.spec, self.ngram_draft_tokens, self.ngram_min_match)
        if (spec := spec or default) != "none":
            proposal_head = self.lm_head_draft if self.lm_head_draft or self.full_draft_head else None
            return Speculation(spec, self.draft_tokens, proposal_head, self.adaptive, ngram_tokens, match)
        given = {
            "--draft-tokens": self.draft_tokens is not None,
            "--lm-head-draft": self.lm_head_draft,
            "--full-draft-head": self.full_draft_head,
            "--adaptive-mtp": self.adaptive,
            "--ngram-draft-tokens": ngram_tokens,
        }
        for flag in filter(given.get, given):
            raise NinferError(f"{flag} needs --spec mtp, dflash, dflash2, ngram or auto")
        if match is not None:
            log.info("--ngram-min-match does nothing with --spec none")
        return None


def synthetic_drafters(name: str, speculation: "Speculation | None") -> tuple[str, ...]:
    """Return the drafters to build into a model with random weights. "auto" gets those of the published file."""
    if speculation is None or speculation.kind == "ngram":
        return ()
    return PUBLISHED_DRAFTERS.get(name, ()) if speculation.kind == "auto" else (speculation.kind,)
