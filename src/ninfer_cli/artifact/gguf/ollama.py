"""Gives what Ollama's converter wrote the names and meanings of llama.cpp's. Other files pass unchanged."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ninfer_cli.artifact.families.drafters import MTP_GGUF_NAMES, MTP_MODULES
from ninfer_cli.artifact.gguf.tensors import GgufTensor
from ninfer_cli.artifact.gguf.text import UNUSED, USER_DEFINED
from ninfer_cli.base.validate import MalformedError, quoted

_NAMES = (
    (r"\.ssm_dt$", ".ssm_dt.bias"),
    (r"^v\.pos_embed\.", "v.position_embd."),
    (r"^v\.patch_embed\.bias$", "v.patch_embd.bias"),
    (r"^v\.merger\.norm\.", "v.post_ln."),
    (r"^v\.merger\.linear_fc1\.", "mm.0."),
    (r"^v\.merger\.linear_fc2\.", "mm.2."),
    (r"^(v\.blk\.\d+)\.norm([12])\.", r"\1.ln\2."),
    (r"^(v\.blk\.\d+)\.mlp\.linear_fc1\.", r"\1.ffn_up."),
    (r"^(v\.blk\.\d+)\.mlp\.linear_fc2\.", r"\1.ffn_down."),
)
_MTP_STEM = {f"mtp.{module}.weight": MTP_GGUF_NAMES[role] for role, module in MTP_MODULES.items()}
_MTP_LAYER = "mtp.layers.0."


def renamed(tensors: Mapping[str, GgufTensor]) -> dict[str, GgufTensor]:
    """Rename the tensors of DeltaNet and of the vision tower."""
    result: dict[str, GgufTensor] = {}
    for name, tensor in tensors.items():
        if name.startswith("v.") or name.endswith(".ssm_dt"):
            for pattern, replacement in _NAMES:
                name = re.sub(pattern, replacement, name)
        if result.setdefault(name, tensor) is not tensor:
            raise MalformedError(f"it has both {quoted(tensor.name)} and {quoted(result[name].name)}")
    return result


def mtp_block(tensors: Mapping[str, GgufTensor], block: int) -> dict[str, GgufTensor]:
    """Give the `mtp.*` tensors as that block. Ollama added 1 to the norms of its layer, but not to the other three."""
    result = {}
    for name, tensor in tensors.items():
        if stem := _MTP_STEM.get(name):
            result[f"blk.{block}.nextn.{stem}.weight"] = replace(tensor, lacks_one=stem.endswith("norm"))
        elif name.startswith(_MTP_LAYER):
            result[f"blk.{block}.{name.removeprefix(_MTP_LAYER)}"] = tensor
    return result


def with_unused_padding(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """Mark the tokens that pad the vocabulary as unused. Ollama calls them user-defined, so text could spell them."""
    tokens, types = metadata.get("tokenizer.ggml.tokens"), metadata.get("tokenizer.ggml.token_type")
    if not isinstance(tokens, list) or not isinstance(types, list) or len(tokens) != len(types):
        return metadata
    used = len(tokens)
    while used and types[used - 1] == USER_DEFINED and re.fullmatch(r"\[PAD\d+\]", str(tokens[used - 1])):
        used -= 1
    return {**metadata, "tokenizer.ggml.token_type": types[:used] + [UNUSED] * (len(types) - used)}
