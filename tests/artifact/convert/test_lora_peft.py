"""Adapters that PEFT saves, against PEFT's own merge."""

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.convert.recipes import Recipe
from ninfer_cli.artifact.convert.run import convert
from ninfer_cli.artifact.families import text_weights
from ninfer_cli.artifact.families.vision import VISION, vision_weights
from ninfer_cli.artifact.hf.files import Files
from ninfer_cli.artifact.quant.formats import FP32
from ninfer_cli.artifact.synthetic.text import text_resources
from ninfer_cli.base.errors import NinferError
from tests.support.checkpoints import LLAMA, QWEN, TOWER

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

EXACT = Recipe("fp32", FP32, FP32, FP32, tower=FP32)
TEXT = {key: value for key, value in QWEN.items() if key not in ("architectures", "model_type")}
EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
TABLES = ["embed_tokens", "lm_head"]
CASES = {
    "all-linear": ("tied", {"target_modules": "all-linear", "lora_alpha": 12}),
    "rslora-patterns": (
        "untied",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {r"0\.mlp\..*": 2, "down_proj": 6},
            "alpha_pattern": {"^model.layers.1.self_attn.q_proj": 5, "v_proj": 30},
        },
    ),
    "dora": ("qwen", {"target_modules": "all-linear", "use_dora": True}),
    "tables": ("untied", {"target_modules": TABLES}),
    "saved-modules": ("qwen", {"target_modules": ["in_proj_qkv"], "modules_to_save": [*TABLES, "norm", "conv1d"]}),
    "saved-embedding": ("tied", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    "saved-tied": ("tied", {"target_modules": ["q_proj"], "modules_to_save": TABLES[:1], "ensure_weight_tying": True}),
    "added-tokens": ("tied", {"target_modules": ["q_proj"], "modules_to_save": TABLES}),
    "tower": ("vision", {"target_modules": ["q_proj", "qkv", "proj", "linear_fc2", "pos_embed"], "bias": "lora_only"}),
    "moe": ("moe", {"target_modules": ["q_proj", "up_proj", "shared_expert_gate"]}),
}


def base_model(kind, folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    if kind == "qwen":
        model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**TEXT))
    elif kind == "moe":
        model = transformers.Qwen3_5MoeForCausalLM(transformers.Qwen3_5MoeTextConfig(**TEXT, **EXPERTS))
    elif kind == "vision":
        config = transformers.Qwen3_5Config(text_config=TEXT, vision_config=TOWER)
        model = transformers.Qwen3_5ForConditionalGeneration(config)
    else:
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**LLAMA | {"tie_word_embeddings": kind == "tied"})
        )
    save(model, folder)
    return model


def save(model, folder):
    model.save_pretrained(folder)
    for name, data in (text_resources(LLAMA["vocab_size"]) | {"preprocessor_config.json": b"{}"}).items():
        (folder / name).write_bytes(data)


def trained(model, folder, settings, **saving):
    """Add an adapter, move all that it would train, and save it."""
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)
    return model


def converted(folder, adapter=None):
    def files(folder):
        return Files(str(folder), folder.name, lambda name: folder / name if (folder / name).exists() else None)

    path = (adapter or folder).with_suffix(".ninfer")
    convert(files(folder), path, EXACT, lora=adapter and files(adapter))
    return path


def weights(path):
    with Artifact.open(path) as artifact:
        config = artifact.config()
        tower = vision_weights(artifact.config(VISION), config) if VISION in artifact.components else []
        return config, {
            each.name: artifact.parameter(each.name, each.shape).decode() for each in text_weights(config) + tower
        }


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_those_of_merge_and_unload(tmp_path, monkeypatch, case):
    monkeypatch.setattr("ninfer_cli.artifact.convert.tensors.BLOCK_VALUES", 3000)
    kind, settings = CASES[case]
    model = base_model(kind, tmp_path / "base")
    if case == "added-tokens":
        model.resize_token_embeddings(330)
    save(trained(model, tmp_path / "adapter", settings).merge_and_unload(), tmp_path / "merged")
    config, ours = weights(converted(tmp_path / "base", tmp_path / "adapter"))
    expected_config, expected = weights(converted(tmp_path / "merged"))
    assert (config, ours.keys()) == (expected_config, expected.keys())
    for name, values in expected.items():
        np.testing.assert_allclose(ours[name], values, rtol=0, atol=1e-6, equal_nan=False, err_msg=name)
    _, original = weights(converted(tmp_path / "base"))
    assert not all(np.array_equal(ours[name], values) for name, values in original.items())


@pytest.mark.parametrize(
    ("targets", "tied"), [(TABLES[:1], False), (TABLES[1:], False), (TABLES, False), (TABLES[:1], True)]
)
def test_tied_tables_give_the_logits_of_the_adapter_as_it_was_trained(tmp_path, targets, tied):
    """PEFT's merge does not: it adds each table's update to the one tensor that they share."""
    model = base_model("tied", tmp_path / "base")
    model = trained(model, tmp_path / "adapter", {"target_modules": targets, "ensure_weight_tying": tied})
    from tests.support.transformers_oracle import Oracle, torch

    ids = list(range(5, 300, 7))
    with Artifact.open(converted(tmp_path / "base", tmp_path / "adapter")) as artifact, torch.no_grad():
        assert artifact.config()["tie_word_embeddings"] == tied
        expected = model(torch.tensor([ids])).logits[0].numpy()
        np.testing.assert_allclose(Oracle(artifact).logits(ids), expected, rtol=0, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("moe", {"target_parameters": ["mlp.experts.down_proj"]}),
        ("untied", {"trainable_token_indices": [1, 2]}),
        ("untied", {"init_lora_weights": "pissa"}),
    ],
)
def test_what_cannot_be_merged_is_named(tmp_path, kind, settings):
    trained(base_model(kind, tmp_path / "base"), tmp_path / "adapter", {"target_modules": ["q_proj"], **settings})
    with pytest.raises(NinferError, match=f"it uses {next(iter(settings))}"):
        converted(tmp_path / "base", tmp_path / "adapter")
