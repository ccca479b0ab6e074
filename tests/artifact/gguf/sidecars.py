"""A tiny vision tower as llama.cpp's converter and Ollama's store it, and an MTP block in a file of its own."""

import json

import gguf
import ml_dtypes
import numpy as np

from ninfer_cli.artifact.synthetic.text import text_resources, vision_resources
from tests.artifact.gguf.models import CONFIGS, finish, gguf_tensors, state_dict, write_gguf
from tests.support.checkpoints import TOWER, tower_shapes, write_checkpoint

NAME = {"general.name": "Tiny 1B"}


def tower_state(seed=0, **sizes):
    random = np.random.default_rng(seed)
    return {
        name: (random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(ml_dtypes.bfloat16)
        for name, shape in tower_shapes(TOWER | sizes).items()
    }


def write_multimodal_checkpoint(folder, architecture):
    text = CONFIGS[architecture] | {"mtp_num_hidden_layers": 1, "full_attention_interval": 2}
    tensors = {name.replace("model.", "model.language_model."): values for name, values in state_dict(text).items()}
    write_checkpoint(folder, text, tensors | tower_state())
    config = {
        "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": text,
        "vision_config": TOWER,
    }
    (folder / "config.json").write_text(json.dumps(config))
    for name, data in (text_resources(text["vocab_size"], vision=True) | vision_resources(TOWER)).items():
        (folder / name).write_bytes(data)
    return folder


def write_mmproj(path, metadata=None, tensors=None, **tower):
    """The tower, with these changes; None removes. A tensor is an array, or (bytes by row, type)."""
    names, stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, TOWER["depth"]), {}
    merger = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}
    for name, values in tower_state(**tower).items():
        module, _, suffix = name.removeprefix("model.").rpartition(".")
        own = merger[module.rpartition(".")[2]] if "merger" in module else names.get_name(module)
        stored[f"{own}.{suffix}"] = values.astype(np.float32)
    patches = stored["v.patch_embd.weight"]
    stored |= {"v.patch_embd.weight": patches[:, :, 0], "v.patch_embd.weight.1": patches[:, :, 1]}
    own = {
        "clip.projector_type": "qwen3vl_merger",
        "clip.vision.block_count": TOWER["depth"],
        "clip.vision.embedding_length": TOWER["hidden_size"],
        "clip.vision.attention.head_count": TOWER["num_heads"],
        "clip.vision.patch_size": TOWER["patch_size"],
        "clip.vision.image_mean": [0.5] * 3,
    }
    writer = gguf.GGUFWriter(path, "clip")
    for key, value in (NAME | own | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            values, type = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=type)
    return finish(writer)


def write_trunk(path, architecture, metadata=None):
    """The model without its MTP block."""
    own = {f"{architecture}.block_count": 2, f"{architecture}.nextn_predict_layers": None}
    dropped = [name for name in gguf_tensors(architecture) if name.startswith("blk.2.")]
    return write_gguf(path, architecture, NAME | own | (metadata or {}), dict.fromkeys(dropped))


def write_mtp(path, architecture, metadata=None, tensors=None):
    dropped = [name for name in gguf_tensors(architecture) if name.startswith(("blk.0.", "blk.1."))]
    return write_gguf(path, architecture, NAME | (metadata or {}), dict.fromkeys(dropped) | (tensors or {}))
