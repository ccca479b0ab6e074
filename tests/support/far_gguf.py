"""The far families' checkpoints, laid out as llama.cpp's converter does, under the `gguf` package's names."""

import re

import gguf
import numpy as np

from tests.artifact.gguf.models import vocabulary
from tests.golden.far_families import CHECKPOINTS, state_dict


def write_gguf(path, name, metadata=None, tensors=None):
    """`metadata` changes keys under the architecture's name, and `tensors` changes tensors. None leaves one out."""
    config = CHECKPOINTS[name]
    state = {key: values.astype(np.float32) for key, values in state_dict(name).items()}
    architecture, own, stored = _LAYOUTS[config["model_type"]](config, state)
    common = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
    }
    keys = {f"{architecture}.{key}": value for key, value in (common | own | (metadata or {})).items()}
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (keys | vocabulary(config["vocab_size"])).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    known = next(id for id, each in gguf.MODEL_ARCH_NAMES.items() if each == architecture)
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    named = {names.get_name(key, (".weight", ".bias", ".scale")) or key: values for key, values in stored.items()}
    for key, values in (named | (tensors or {})).items():
        if values is not None:
            writer.add_tensor(key, np.ascontiguousarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _renamed(state, endings):
    def renamed(name):
        return next((name.removesuffix(old) + new for old, new in endings.items() if name.endswith(old)), name)

    return {renamed(name): values for name, values in state.items()}


def _gemma(config, state):
    slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    heads, full = config["num_key_value_heads"], config.get("num_global_key_value_heads")
    own = {
        "attention.head_count_kv": [heads if one else full for one in slides] if full else heads,
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.freq_base": config["rope_parameters"]["full_attention"]["rope_theta"],
        "rope.freq_base_swa": config["rope_parameters"]["sliding_attention"]["rope_theta"],
        "expert_count": config.get("num_experts"),
        "expert_used_count": config.get("top_k_experts"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        own |= {key: config["global_head_dim"], f"{key}_swa": config["head_dim"]}
    endings = {name: f"{name}.weight" for name in ("layer_scalar", "experts.gate_up_proj", "experts.down_proj")}
    endings |= {"router.scale": "router.proj.scale", "router.per_expert_scale": "experts.down_proj.scale"}
    pairs = config["global_head_dim"] // 2
    factors = np.where(np.arange(pairs) < pairs // 4, 1, 1e30)
    return "gemma4", own, _renamed(state, endings) | {"rope_freqs.weight": factors}


def _gpt_oss(config, state):
    own = {
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.sliding_window": config["sliding_window"],
        "expert_count": config["num_local_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_feed_forward_length": config["intermediate_size"],
    }
    stored = {}
    for name, values in _renamed(state, {"sinks": "sinks.weight", "_proj_bias": "_proj.bias"}).items():
        if name.endswith("_proj"):
            name, values = f"{name}.weight", values.swapaxes(1, 2)
        roles = enumerate(("gate", "up")) if "gate_up" in name else ()
        stored |= {name.replace("gate_up", role): values[:, at::2] for at, role in roles} or {name: values}
    return "gpt-oss", own | _rope(config), stored


def _latent(config, state):
    heads, size, plain = config["num_attention_heads"], config["kv_lora_rank"], config["qk_nope_head_dim"]
    rotated, weight = config["qk_rope_head_dim"], config.get("rope_scaling", {}).get("mscale_all_dim")
    own = {
        "attention.head_count_kv": 1,
        "attention.key_length": size + rotated,
        "attention.value_length": size,
        "attention.key_length_mla": plain + rotated,
        "attention.value_length_mla": config["v_head_dim"],
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.kv_lora_rank": size,
        "rope.dimension_count": rotated,
        "rope.scaling.yarn_log_multiplier": weight and 0.1 * weight,
        "leading_dense_block_count": config["first_k_dense_replace"],
        "expert_count": config["n_routed_experts"],
        "expert_used_count": config["num_experts_per_tok"],
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_group_count": config["n_group"],
        "expert_group_used_count": config["topk_group"],
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": config["norm_topk_prob"] or None,
        "expert_gating_func": 2 if "scoring_func" in config else None,
    }
    stored, stacks = {}, {}
    for name, values in _renamed(state, {"correction_bias": "correction.bias"}).items():
        if "kv_b_proj" in name:
            keys, rest = np.split(values.reshape(heads, -1, size), [plain], axis=1)
            stored |= {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): rest}
        elif ".experts." in name:
            stacks.setdefault(re.sub(r"experts\.\d+", "experts", name), []).append(values)
        else:
            stored[name] = values
    return "deepseek2", own | _rope(config), stored | stacks


def _rope(config):
    names = {"rope_type": "type", "factor": "factor", "original_max_position_embeddings": "original_context_length"}
    scaling = {f"rope.scaling.{own}": config.get("rope_scaling", {}).get(key) for key, own in names.items()}
    return scaling | {"rope.freq_base": config["rope_theta"]}


_LAYOUTS = {"gemma4_text": _gemma, "gpt_oss": _gpt_oss, "glm4_moe_lite": _latent, "deepseek_v3": _latent}
