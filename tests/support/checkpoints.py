"""Tiny random checkpoints in Hugging Face's layout, written without torch."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from ninfer_cli.artifact.synthetic.text import text_resources

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 96,
    "vocab_size": 320,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100_000,
    "rope_scaling": None,
    "tie_word_embeddings": True,
}
QWEN = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": 128,
    "vocab_size": 320,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}

TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "patch_size": 4,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 9,
    "out_hidden_size": QWEN["hidden_size"],
}


def tensor_shapes(config):
    """The state dict of transformers' text-only model, as names and shapes."""
    hidden, inner, qwen = config["hidden_size"], config["intermediate_size"], config["model_type"] != "llama"
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = config["vocab_size"], hidden
    for index in range(config["num_hidden_layers"]):
        linear = qwen and config["layer_types"][index] == "linear_attention"
        layer = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            "mlp.gate_proj.weight": (inner, hidden),
            "mlp.up_proj.weight": (inner, hidden),
            "mlp.down_proj.weight": (hidden, inner),
            **(_linear_shapes(config) if linear else _attention_shapes(config, qwen)),
        }
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _attention_shapes(config, qwen):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    size = config.get("head_dim", hidden // heads)
    return {
        "self_attn.q_proj.weight": (heads * size * (2 if qwen else 1), hidden),
        "self_attn.k_proj.weight": (config["num_key_value_heads"] * size, hidden),
        "self_attn.v_proj.weight": (config["num_key_value_heads"] * size, hidden),
        "self_attn.o_proj.weight": (hidden, heads * size),
        **({"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,)} if qwen else {}),
    }


def _linear_shapes(config):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    return {
        "linear_attn.in_proj_qkv.weight": (channels, hidden),
        "linear_attn.in_proj_z.weight": (values, hidden),
        "linear_attn.in_proj_a.weight": (heads, hidden),
        "linear_attn.in_proj_b.weight": (heads, hidden),
        "linear_attn.A_log": (heads,),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "linear_attn.norm.weight": (config["linear_value_head_dim"],),
        "linear_attn.out_proj.weight": (hidden, values),
    }


def tower_shapes(vision):
    """The state dict of transformers' tower, as names and shapes."""
    width, inner, side = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    merged = width * vision["spatial_merge_size"] ** 2
    block = {"norm1": (width,), "norm2": (width,), "attn.qkv": (3 * width, width), "attn.proj": (width, width)}
    block |= {"mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner)}
    modules = {
        "patch_embed.proj": (width, 3, vision["temporal_patch_size"], side, side),
        **{f"blocks.{index}.{name}": shape for index in range(vision["depth"]) for name, shape in block.items()},
        "merger.norm": (width,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (vision["out_hidden_size"], merged),
    }
    shapes = {"model.visual.pos_embed.weight": (vision["num_position_embeddings"], width)}
    for name, shape in modules.items():
        shapes |= {f"model.visual.{name}.weight": shape, f"model.visual.{name}.bias": shape[:1]}
    return shapes


def random_tensors(config, seed=0, dtype=ml_dtypes.bfloat16):
    """A state dict in which matrices have unit gain."""
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in tensor_shapes(config).items():
        plain_norm = name.endswith("linear_attn.norm.weight") or (config["model_type"] == "llama" and len(shape) == 1)
        tensors[name] = (plain_norm + random.standard_normal(shape) / np.sqrt(shape[-1])).astype(dtype)
    return tensors


def write_checkpoint(folder, config, tensors=None, *, shards=1, multimodal=False):
    """Write a whole checkpoint, with a tokenizer, and return its text model's state dict.

    `multimodal` nests the config and the names as Qwen's releases do, and adds a vision and an MTP tensor.
    """
    tensors = random_tensors(config) if tensors is None else tensors
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in text_resources(config["vocab_size"]).items():
        (folder / name).write_bytes(data)
    stored = tensors
    if multimodal:
        text = {key: value for key, value in config.items() if key != "architectures"}
        config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5", "text_config": text}
        stored = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
        stored |= dict.fromkeys(("model.visual.patch_embed.proj.bias", "mtp.fc.weight"), np.ones(4, np.float32))
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        save_file(stored, folder / "model.safetensors")
        return tensors
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    weight_map = {name: files[index % shards] for index, name in enumerate(stored)}
    for file in files:
        save_file({name: tensor for name, tensor in stored.items() if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return tensors
