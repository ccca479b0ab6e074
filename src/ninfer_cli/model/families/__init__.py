"""The model families. An artifact's config chooses one, never its name.

To add a family, subclass `Family` in a module here and list it in `FAMILIES`. See `artifact/families/` too.
"""

from collections.abc import Sequence

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.memory import gc_paused
from ninfer_cli.model.config import DecoderConfig, config_fields
from ninfer_cli.model.decoder import Decoder, Family, Weights
from ninfer_cli.model.families.deepseek import Deepseek
from ninfer_cli.model.families.gemma4 import Gemma4
from ninfer_cli.model.families.gpt_oss import GptOss
from ninfer_cli.model.families.llama import Llama
from ninfer_cli.model.families.qwen2 import Qwen2
from ninfer_cli.model.families.qwen3 import Qwen3
from ninfer_cli.model.families.qwen35 import Qwen35
from ninfer_cli.ops.backend import StageLayers
from ninfer_cli.ops.protocol import Ops

FAMILIES: list[Family] = [Qwen35(), Llama(), Qwen2(), Qwen3(), Gemma4(), GptOss(), Deepseek()]


def family_of(artifact: Artifact) -> Family:
    fields, families = config_fields(artifact), {name: each for each in FAMILIES for name in each.schema.model_types}
    if fields.array("architectures") not in [[name] for name in families]:
        fields.refuse("architectures", f"of a family that runs ({', '.join(each.schema.name for each in FAMILIES)})")
    return families[fields["architectures"][0]]


def read_config(artifact: Artifact) -> DecoderConfig:
    """Validate the text model's config."""
    return family_of(artifact).read_config(config_fields(artifact))


@gc_paused()
def build_model(artifact: Artifact, ops: Ops, earlier: Sequence[StageLayers] = ()) -> Decoder:
    """Declare the text model on a backend, and on the pipeline stages before it. Only small parameters are read."""
    family, config, weights = family_of(artifact), read_config(artifact), Weights(artifact, "text")
    before = None
    for stage in earlier:
        before = Decoder(stage.ops, weights, config, family, before, stage.layers)
    return Decoder(ops, weights, config, family, before, None)
