"""Chooses which of an artifact's weights are loaded, and at how many bits."""

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.requantise import requantised
from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.spec.config import SpecConfig
from ninfer_cli.model.drafters import has_proposal_head, held_drafters


def as_loaded(artifact: Artifact, options: RuntimeOptions) -> Artifact:
    """Return a view of the artifact in which the matrices that `options.numerics` names are requantised."""
    numerics = options.numerics
    return requantised(artifact, numerics.embedding_bits, numerics.lm_head_bits, 4 if numerics.mtp_experts_q4 else None)


def resolve_spec(artifact: Artifact, options: RuntimeOptions) -> SpecConfig:
    if options.speculation is None:
        return SpecConfig()
    if reason := artifact.left_out.get(options.speculation.kind):
        raise NinferError(f"--spec {options.speculation.kind} has no drafter: {reason}")
    return options.speculation.resolve(held_drafters(artifact), has_proposal_head(artifact))


def automatic_specs(artifact: Artifact, options: RuntimeOptions) -> list[SpecConfig]:
    """List what `--spec auto` chooses from, besides no drafts. The best comes first."""
    if options.speculation is None or not resolve_spec(artifact, options).automatic:
        return []
    return options.speculation.choices(held_drafters(artifact), has_proposal_head(artifact))
