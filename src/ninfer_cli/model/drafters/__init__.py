"""The drafters that an artifact holds beside its text model."""

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.drafters import DRAFTERS, MTP, drafter_architecture
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.validate import Fields
from ninfer_cli.model.config import CANNOT_RUN, DecoderConfig, config_fields
from ninfer_cli.model.decoder import Decoder, Weights
from ninfer_cli.model.drafters.dflash import DFlash, DFlashConfig
from ninfer_cli.model.drafters.mtp import Mtp
from ninfer_cli.model.families import family_of, read_config
from ninfer_cli.model.families.qwen35 import Qwen35, read_attention
from ninfer_cli.ops.drafting import Drafter, DraftOps
from ninfer_cli.ops.protocol import Matrix, Ops


def held_drafters(artifact: Artifact) -> tuple[str, ...]:
    """List the artifact's drafters, in the order "mtp", "dflash", "dflash2"."""
    return tuple(kind for kind in DRAFTERS if kind in artifact.components)


def has_proposal_head(artifact: Artifact) -> bool:
    return artifact.directory.components["text"].proposal is not None


def build_drafter(artifact: Artifact, draft_ops: DraftOps, decoder: Decoder, kind: str, proposal_head: bool) -> Drafter:
    """Declare a drafter on the decoder's backend, before that plans its memory."""
    if kind not in (held := held_drafters(artifact)):
        raise NinferError(f"{artifact.path} has no {kind} drafter; it holds {' and '.join(held) or 'none'}")
    fields, text, weights = config_fields(artifact, kind), read_config(artifact), Weights(artifact, kind)
    fields.choice("architectures", [drafter_architecture(kind, artifact.config())])
    matrix, ids = _proposal_head(artifact, draft_ops.ops, text) if proposal_head else (decoder.head, None)
    head = draft_ops.draft_head(matrix, ids)
    if kind != MTP:
        return DFlash(draft_ops, weights, DFlashConfig.read(fields, text, kind), decoder, head)
    if not isinstance(family_of(artifact), Qwen35):
        raise NinferError(f"cannot run the mtp drafter of {artifact.path}: only Qwen3.5 models have one")
    return Mtp(draft_ops, weights, text, read_attention(config_fields(artifact)), decoder, head)


def _proposal_head(artifact: Artifact, ops: Ops, config: DecoderConfig) -> tuple[Matrix, NDArray[np.int32] | None]:
    """Declare the cheaper head, and give its rows' token ids. It has fewer bits, and usually only frequent tokens."""
    record = artifact.directory.components["text"].proposal
    if record is None:
        raise NinferError(f"{artifact.path} has no proposal head; use --full-draft-head")
    fields, weights = Fields(record, f"{CANNOT_RUN}proposal."), Weights(artifact, "proposal")
    if fields.choice("domain", "indexed", "full") == "full":
        return ops.matrix(weights.matrix("head", config.vocab_size, config.hidden_size)), None
    rows = fields.size("rows")
    ids = weights.values("token_ids", rows)
    if np.isin(np.unique(ids), np.arange(config.vocab_size, dtype=np.float32)).sum() != rows:
        raise NinferError(
            f"{artifact.path} is corrupt: proposal/token_ids must be different ids of its vocabulary; "
            "use --full-draft-head, or download it again"
        )
    return ops.matrix(weights.matrix("head", rows, config.hidden_size)), ids.astype(np.int32)
