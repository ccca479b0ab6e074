"""Chooses the code for an artifact from its config, never from its name."""

from ninfer_cli.artifact.architectures import LLAMA, QWEN35, QWEN35_MOE
from ninfer_cli.artifact.container import Artifact
from ninfer_cli.base.garbage import uncollected
from ninfer_cli.model.config import LlamaConfig, Qwen35Config
from ninfer_cli.model.decoder import Decoder, Weights
from ninfer_cli.model.fields import Fields
from ninfer_cli.model.llama import build_llama
from ninfer_cli.model.qwen35 import build_qwen35
from ninfer_cli.ops.protocol import Ops


def read_config(artifact: Artifact) -> Qwen35Config | LlamaConfig:
    """The validated config of the text model."""
    fields = Fields(artifact.config())
    architectures = fields.values.get("architectures")
    if architectures not in ([QWEN35], [QWEN35_MOE], [LLAMA]):
        fields.refuse("architectures", f"['{QWEN35}'], ['{QWEN35_MOE}'] or ['{LLAMA}']")
    return LlamaConfig.read(fields) if architectures == [LLAMA] else Qwen35Config.read(fields)


@uncollected()
def build_model(artifact: Artifact, ops: Ops) -> Decoder:
    """Declare the text model on a backend. Only the small parameters are read."""
    config, weights = read_config(artifact), Weights(artifact, "text")
    if isinstance(config, Qwen35Config):
        return build_qwen35(ops, weights, config)
    return build_llama(ops, weights, config)
