"""The weights of each model family, and their names in checkpoints and GGUF files."""

from collections.abc import Mapping
from typing import Any

from ninfer_cli.artifact.families.weights import (
    EMBEDDING,
    FULL_ATTENTION,
    HEAD,
    LLAMA,
    Kind,
    WeightSpec,
    llama_layer,
    qwen_layer,
    under,
    whole,
)


def text_weights(config: Mapping[str, Any]) -> list[WeightSpec]:
    """Every binding of a Qwen3.5 or Llama model, in the order of the forward pass."""
    llama = config["architectures"] == [LLAMA]
    table = config["vocab_size"], config["hidden_size"]
    result = [whole(EMBEDDING, "embed_tokens.weight", Kind.VOCABULARY, table)]
    types = [FULL_ATTENTION] * config["num_hidden_layers"] if llama else config["layer_types"]
    own = {type: list(llama_layer(config) if llama else qwen_layer(config, type)) for type in set(types)}
    for layer in range(config["num_hidden_layers"]):
        result += under(f"text/layers/{layer}/", f"layers.{layer}.", own[types[layer]])
    result.append(whole("text/final_norm", "norm.weight", Kind.NORM_FACTOR if llama else Kind.NORM_OFFSET, table[1:]))
    result.append(whole(HEAD, "lm_head.weight", Kind.VOCABULARY, table, "text/final_hidden"))
    return result
