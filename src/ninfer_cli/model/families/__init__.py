"""Chooses the code for an artifact from its config, never from its name."""

from collections.abc import Sequence

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families.weights import LLAMA, QWEN35, QWEN35_MOE
from ninfer_cli.base.fields import Fields
from ninfer_cli.base.memory import gc_paused
from ninfer_cli.model.config import DecoderConfig, LlamaConfig, Qwen35Config
from ninfer_cli.model.decoder import Decoder, Weights
from ninfer_cli.model.families.llama import llama_parts
from ninfer_cli.model.families.qwen35 import QWEN35_PRESETS, qwen35_parts
from ninfer_cli.model.presets import GENERAL_PRESETS, Presets
from ninfer_cli.ops.backend import StageLayers
from ninfer_cli.ops.protocol import Ops


def family_config(artifact: Artifact) -> Qwen35Config | LlamaConfig:
    """The validated config of the text model."""
    fields = Fields(artifact.config())
    architectures = fields.values.get("architectures")
    if architectures not in ([QWEN35], [QWEN35_MOE], [LLAMA]):
        fields.refuse("architectures", f"['{QWEN35}'], ['{QWEN35_MOE}'] or ['{LLAMA}']")
    return LlamaConfig.read(fields) if architectures == [LLAMA] else Qwen35Config.read(fields)


def family_presets(artifact: Artifact) -> Presets:
    """The sampling that the model's family recommends."""
    return QWEN35_PRESETS if isinstance(family_config(artifact), Qwen35Config) else GENERAL_PRESETS


@gc_paused()
def build_model(artifact: Artifact, ops: Ops, earlier: Sequence[StageLayers] = ()) -> Decoder:
    """Declare the text model on a backend, and on the stages before it. Only the small parameters are read."""
    config, weights = family_config(artifact), Weights(artifact, "text")

    def declare(ops: Ops, before: Decoder | None, layers: int | None) -> Decoder:
        parts = qwen35_parts(ops, config) if isinstance(config, Qwen35Config) else llama_parts(ops, config)
        return Decoder(ops, weights, config.decoder, parts, before, layers)

    before = None
    for share in earlier:
        before = declare(share.ops, before, share.layers)
    return declare(ops, before, None)


def read_config(artifact: Artifact) -> DecoderConfig:
    return family_config(artifact).decoder
