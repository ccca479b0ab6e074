"""`ninfer convert` of an MoE model."""

import json

import ml_dtypes
import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.model import read_config
from tests.support.checkpoints import QWEN, random_tensors, write_checkpoint

EXPERTS, INNER, SHARED, HIDDEN = 3, 32, 48, QWEN["hidden_size"]
CONFIG = QWEN | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": INNER,
    "shared_expert_intermediate_size": SHARED,
}
LAYERS = {"model.layers.0.": "text/layers/0", "model.layers.1.": "text/layers/1", "mtp.layers.0.": "mtp/layers/0"}


def state_dict(fused):
    """With MTP, and with each layer's experts in two tensors if it is in `fused`. Also the MoE layers' bindings."""
    random = np.random.default_rng(0)

    def sample(*shape):
        return random.standard_normal(shape).astype(ml_dtypes.bfloat16)

    tensors, bindings = {name: tensor for name, tensor in random_tensors(QWEN).items() if ".mlp." not in name}, {}
    tensors |= {name.replace("model.layers.1", "mtp.layers.0"): t for name, t in tensors.items() if "layers.1" in name}
    tensors |= {
        f"mtp.{name}.weight": sample(HIDDEN) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    tensors["mtp.fc.weight"] = sample(HIDDEN, 2 * HIDDEN)
    for prefix, layer in LAYERS.items():
        own = {("router", "gate"): sample(EXPERTS, HIDDEN), ("shared_score", "shared_expert_gate"): sample(1, HIDDEN)}
        gate_up, down = sample(EXPERTS, 2 * INNER, HIDDEN), sample(EXPERTS, HIDDEN, INNER)
        for role, stack in ("gate", gate_up[:, :INNER]), ("up", gate_up[:, INNER:]), ("down", down):
            shape = (HIDDEN, SHARED) if role == "down" else (SHARED, HIDDEN)
            own[f"shared/{role}", f"shared_expert.{role}_proj"] = sample(*shape)
            own |= {(f"experts/{id}/{role}", f"experts.{id}.{role}_proj"): stack[id].copy() for id in range(EXPERTS)}
        for (ours, theirs), values in own.items():
            bindings[f"{layer}/moe/{ours}"] = values
            if not (prefix in fused and ours.startswith("experts")):
                tensors[f"{prefix}mlp.{theirs}.weight"] = values
        if prefix in fused:
            tensors |= {f"{prefix}mlp.experts.gate_up_proj": gate_up, f"{prefix}mlp.experts.down_proj": down}
    return tensors, bindings


@pytest.mark.parametrize("fused", [[], list(LAYERS)[:2], list(LAYERS)], ids=["apart", "but-mtp", "fused"])
def test_every_expert_keeps_its_values(ninfer, tmp_path, monkeypatch, fused):
    monkeypatch.setattr("ninfer_cli.artifact.convert.tensors.BLOCK_VALUES", 3000)
    tensors, bindings = state_dict(fused)
    write_checkpoint(tmp_path / "checkpoint", CONFIG, tensors, shards=2)
    ninfer.succeeds("convert", tmp_path / "checkpoint", tmp_path / "model.ninfer", "--recipe", "bf16")
    with Artifact.open(tmp_path / "model.ninfer") as artifact:
        assert read_config(artifact).mlp.top_k == 2
        assert artifact.config("mtp") == {"architectures": ["Qwen3_5MoeMTP"]}
        for name, values in bindings.items():
            assert np.array_equal(artifact.parameter(name, values.shape).decode(), values.astype(np.float32)), name
    summary = json.loads(ninfer.succeeds("inspect", tmp_path / "model.ninfer", "--json"))
    assert summary["components"]["text"]["config"]["num_experts"] == EXPERTS


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_experts_per_tok": 4}, "num_experts_per_tok must be an integer from 1 to 3"),
        ({"num_experts": 10**7}, "num_experts must be an integer from 1 to"),
        ({"moe_intermediate_size": 16}, "has the shape [3, 64, 128], but its config asks for [3, 32, 128]"),
        ({"mlp_only_layers": [0]}, "dense layers among those with experts"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"architectures": QWEN["architectures"]}, "experts in a dense architecture"),
    ],
)
def test_refused_configs(ninfer, tmp_path, changes, words):
    write_checkpoint(tmp_path / "checkpoint", CONFIG | changes, state_dict(LAYERS)[0])
    assert words in ninfer.fails("convert", tmp_path / "checkpoint", tmp_path / "model.ninfer")
