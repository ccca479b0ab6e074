"""The drafters that an artifact holds beside its text model."""

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.drafters import DRAFTERS, MTP, drafter_architecture
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.fields import Fields
from ninfer_cli.model.config import AttentionConfig, DecoderConfig, Qwen35Config
from ninfer_cli.model.decoder import Decoder, Weights
from ninfer_cli.model.drafters.dflash import DFlash
from ninfer_cli.model.drafters.dflash_config import DFlashConfig
from ninfer_cli.model.drafters.mtp import Mtp
from ninfer_cli.model.families import family_config
from ninfer_cli.ops.drafting import Drafter, DraftOps, Head


def held_drafters(artifact: Artifact) -> tuple[str, ...]:
    """Of "mtp", "dflash" and "dflash2", in that order."""
    return tuple(kind for kind in DRAFTERS if kind in artifact.components)


def has_proposal_head(artifact: Artifact) -> bool:
    return artifact.directory.components["text"].proposal is not None


def build_drafter(artifact: Artifact, draft_ops: DraftOps, decoder: Decoder, kind: str, proposal_head: bool) -> Drafter:
    """Declare a drafter on the decoder's backend, before that plans its memory."""
    if kind not in (held := held_drafters(artifact)):
        raise NinferError(f"{artifact.path} has no {kind} drafter; it holds {' and '.join(held) or 'none'}")
    fields, text = Fields(artifact.config(kind), f"{kind}."), family_config(artifact)
    fields.exactly("architectures", [drafter_architecture(kind, artifact.config())])
    head = (
        _proposal_head(artifact, draft_ops, text.decoder) if proposal_head else draft_ops.draft_head(decoder.head, None)
    )
    weights = Weights(artifact, kind)
    if kind != MTP:
        return DFlash(draft_ops, weights, DFlashConfig.read(fields, text.decoder, kind), decoder, head)
    if not isinstance(text, Qwen35Config):
        raise NinferError(f"cannot run the mtp drafter of {artifact.path}: only Qwen3.5 models have one")
    return Mtp(
        draft_ops, weights, text.decoder, AttentionConfig.read_multimodal(Fields(artifact.config())), decoder, head
    )


def _proposal_head(artifact: Artifact, draft_ops: DraftOps, config: DecoderConfig) -> Head:
    """A cheaper head: fewer bits, and usually only the rows of frequent tokens."""
    record = artifact.directory.components["text"].proposal
    if record is None:
        raise NinferError(f"{artifact.path} has no proposal head; use --full-draft-head")
    fields, weights = Fields(record, "proposal."), Weights(artifact, "proposal")
    if record.get("domain") == "full":
        return draft_ops.draft_head(
            draft_ops.ops.matrix(weights.matrix("head", config.vocab_size, config.hidden_size)), None
        )
    if record.get("domain") != "indexed":
        fields.refuse("domain", "'indexed' or 'full'")
    rows = fields.count("rows")
    ids = weights.values("token_ids", rows)
    if np.isin(np.unique(ids), np.arange(config.vocab_size, dtype=np.float32)).sum() != rows:
        raise NinferError(
            f"{artifact.path} is corrupt: proposal/token_ids must be different ids of its vocabulary; "
            "use --full-draft-head, or download it again"
        )
    return draft_ops.draft_head(
        draft_ops.ops.matrix(weights.matrix("head", rows, config.hidden_size)), ids.astype(np.int32)
    )
