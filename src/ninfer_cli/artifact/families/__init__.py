"""How each model family is stored: its config keys, its weights, and their names in checkpoints and GGUF files.

To add a family, subclass `FamilySchema` in a module here and list it in `SCHEMAS`. Then see `model/families/`.
"""

from ninfer_cli.artifact.families.deepseek import DeepseekSchema
from ninfer_cli.artifact.families.gemma4 import Gemma4Schema
from ninfer_cli.artifact.families.gpt_oss import GptOssSchema
from ninfer_cli.artifact.families.llama import LlamaSchema
from ninfer_cli.artifact.families.qwen2 import Qwen2Schema
from ninfer_cli.artifact.families.qwen3 import Qwen3Schema
from ninfer_cli.artifact.families.qwen35 import Qwen35Schema
from ninfer_cli.artifact.families.schema import FamilySchema
from ninfer_cli.artifact.families.weights import EMBEDDING, HEAD, Config, Kind, WeightSpec, under, whole
from ninfer_cli.base.validate import Fields

SCHEMAS: list[FamilySchema] = [
    Qwen35Schema(),
    LlamaSchema(),
    Qwen2Schema(),
    Qwen3Schema(),
    Gemma4Schema(),
    GptOssSchema(),
    DeepseekSchema(),
]


def schema_of(config: Config) -> FamilySchema:
    """Find the family that a text component's config names."""
    schemas = {name: schema for schema in SCHEMAS for name in schema.model_types}
    return schemas[Fields(config).choice("architectures", *([name] for name in schemas))[0]]


def text_weights(config: Config) -> list[WeightSpec]:
    """List the text model's weights in the order of the forward pass."""
    schema, table = schema_of(config), (config["vocab_size"], config["hidden_size"])
    result = [whole(EMBEDDING, "embed_tokens.weight", Kind.VOCABULARY, table)]
    for index, layer in enumerate(schema.layers(config)):
        result += under(f"text/layers/{index}/", f"layers.{index}.", layer)
    result.append(whole("text/final_norm", "norm.weight", schema.norm, table[1:]))
    result.append(whole(HEAD, "lm_head.weight", Kind.VOCABULARY, table, "text/final_hidden"))
    return result
