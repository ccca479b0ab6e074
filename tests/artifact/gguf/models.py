"""Tiny GGUF files from the `gguf` package's writer, laid out as llama.cpp's converter lays out a checkpoint."""

import json

import gguf
import ml_dtypes
import numpy as np

from ninfer_cli.artifact.families import text_weights
from ninfer_cli.artifact.families.drafters import MTP, drafter_weights
from ninfer_cli.artifact.families.weights import Kind
from ninfer_cli.artifact.hf.config import artifact_config
from ninfer_cli.artifact.synthetic.text import text_resources
from tests.support import checkpoints

Type = gguf.GGMLQuantizationType

QWEN = checkpoints.QWEN | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
CONFIGS = {
    "llama": checkpoints.LLAMA | {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2},
    "qwen35": QWEN,
    "qwen35moe": QWEN
    | {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 128,
    },
}
MTP_MODULES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


def state_dict(config):
    """A checkpoint's random tensors, with an MTP block for Qwen3.5."""
    config, random, tensors = artifact_config(config), np.random.default_rng(0), {}
    model = text_weights(config) + ([] if config["model_type"] == "llama" else drafter_weights(MTP, {}, config))
    for weight in model:
        name, shape = weight.source.name, weight.source.shape
        values = (weight.kind is Kind.NORM_FACTOR) + random.standard_normal(shape) / np.sqrt(shape[-1])
        tensors[name if name.startswith(("mtp.", "lm_head.")) else f"model.{name}"] = values.astype(ml_dtypes.bfloat16)
    if config["tie_word_embeddings"]:
        del tensors["lm_head.weight"]
    return tensors


def dealt(rows, config):
    """Rows by value head, in llama.cpp's order of heads."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    return rows.reshape(keys, values // keys, -1).swapaxes(0, 1).reshape(rows.shape)


def _changed(name, values, config):
    if config["model_type"] == "llama":
        size = config["hidden_size"] // config["num_attention_heads"]
        turned = name.endswith(("q_proj.weight", "k_proj.weight"))
        return (
            values.reshape(-1, 2, size // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape) if turned else values
        )
    if name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight"):
        return values + 1
    if "in_proj_qkv" in name or "conv1d" in name:
        both, own = np.split(values.squeeze(), [2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]])
        return np.concatenate([both, dealt(own, config)])
    if "in_proj" in name or "dt_proj" in name:
        return dealt(values, config)
    if "A_log" in name:
        return dealt(-np.exp(values), config)
    return dealt(values.T, config).T if "out_proj" in name else values.squeeze()


def gguf_tensors(architecture):
    """Float32 tensors under the package's names."""
    config, layers = CONFIGS[architecture], CONFIGS[architecture]["num_hidden_layers"]
    known = next(id for id, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, stacks = gguf.get_tensor_name_map(known, layers + 1), {}
    for name, values in state_dict(config).items():
        name = name.replace("mtp.layers.0.", f"model.layers.{layers}.").replace("dt_bias", "dt_proj.bias")
        module = MTP_MODULES.get(name.split(".")[1]) if name.startswith("mtp.") else None
        name = f"model.layers.{layers}.{module}.weight" if module else name
        parts = name.split(".")
        if "experts" in parts:
            del parts[parts.index("experts") + 1]
        own = f"blk.{layers}.nextn.{module.replace('.', '_')}.weight" if module else None
        own = own or names.get_name(".".join(parts), (".weight", ".bias"))
        stacks.setdefault(own, []).append(_changed(name, values.astype(np.float32), config))
    return {name: np.stack(stack) if len(stack) > 1 else stack[0] for name, stack in stacks.items()}


def gguf_metadata(architecture):
    config = artifact_config(CONFIGS[architecture])
    own = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": config.get("rope_parameters", config)["rope_theta"],
        "expert_count": config.get("num_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
    }
    if architecture != "llama":
        own |= {"block_count": 3, "nextn_predict_layers": 1, "full_attention_interval": 2, "attention.key_length": 256}
        own |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "ssm.conv_kernel": 4}
        own |= {"ssm.state_size": 128, "ssm.group_count": 2, "ssm.time_step_rank": 6, "ssm.inner_size": 6 * 128}
    return {f"{architecture}.{key}": value for key, value in own.items()} | vocabulary(config["vocab_size"])


def vocabulary(size, vision=False):
    """That of `text_resources`."""
    resources = text_resources(size, vision=vision)
    tokenizer = json.loads(resources["tokenizer.json"])
    kinds = dict.fromkeys(tokenizer["model"]["vocab"], gguf.TokenType.NORMAL)
    for token in tokenizer["added_tokens"]:
        kinds[token["content"]] = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
    kinds |= {f"[PAD{id}]": gguf.TokenType.UNUSED for id in range(len(kinds), size)}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": list(kinds),
        "tokenizer.ggml.token_type": list(map(int, kinds.values())),
        "tokenizer.ggml.merges": tokenizer["model"]["merges"],
        "tokenizer.ggml.eos_token_id": list(kinds).index("<|im_end|>"),
        "tokenizer.chat_template": resources["chat_template.jinja"].decode(),
    }


def write_gguf(path, architecture, metadata=None, tensors=None, **options):
    """The tiny model, with these changes; None removes. A tensor is an array, or (bytes by row, type)."""
    writer = gguf.GGUFWriter(path, (metadata or {}).get("general.architecture", architecture), **options)
    for key, value in (gguf_metadata(architecture) | (metadata or {})).items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (gguf_tensors(architecture) | (tensors or {})).items():
        if tensor is not None:
            values, type = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=type)
    return finish(writer)


def finish(writer):
    """Returns the first file's path."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]
