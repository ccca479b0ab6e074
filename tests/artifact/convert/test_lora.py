"""`ninfer convert --lora`. `test_lora_peft.py` has the same against PEFT itself."""

import json
import random
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

from ninfer_cli.artifact.artifact import EMBEDDING, HEAD, Artifact
from tests.artifact.tools import DFLASH2, decode_all
from tests.support.checkpoints import LLAMA, QWEN, random_tensors, tensor_shapes, write_checkpoint
from tests.support.mock_hub import COMMIT, REPOSITORY, as_the_hub

RANK = 4
UP, TABLE = "model.layers.1.mlp.up_proj", "model.embed_tokens"
CONFIG = {"peft_type": "LORA", "r": RANK, "lora_alpha": 8}


def sample(*shape):
    """Multiples of 1/8, so that sums of products are exact."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32) / 8


def factors(module, config=LLAMA, rank=RANK):
    rows, columns = tensor_shapes(config | {"tie_word_embeddings": False})[f"{module}.weight"]
    if module == TABLE:
        return {f"{module}.lora_embedding_A": sample(rank, rows), f"{module}.lora_embedding_B": sample(columns, rank)}
    return {f"{module}.lora_A.weight": sample(rank, columns), f"{module}.lora_B.weight": sample(rows, rank)}


def update(module, config=LLAMA, rank=RANK):
    a, b = factors(module, config, rank).values()
    return (b @ a).T if module == TABLE else b @ a


class Folders:
    def __init__(self, ninfer, root):
        self.ninfer, self.root = ninfer, root
        self.base, self.adapter, self.out = root / "base", root / "tuned", root / "out" / "model.ninfer"
        self.arguments = "convert", self.base, self.out, "--lora", self.adapter, "--recipe", "bf16"
        self.tensors = write_checkpoint(self.base, LLAMA)
        self.adapter.mkdir()

    def write(self, tensors, **settings):
        (self.adapter / "adapter_config.json").write_text(json.dumps(CONFIG | settings))
        named = {f"base_model.model.{name}": np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        save_file(named, self.adapter / "adapter_model.safetensors")

    def assert_gives(self, config, changes):
        """Merging gives what converting a checkpoint with these tensors does."""
        self.ninfer.succeeds(*self.arguments)
        write_checkpoint(self.root / "merged", config, self.tensors | changes)
        self.ninfer.succeeds("convert", self.root / "merged", self.root / "merged.ninfer", "--recipe", "bf16")
        with Artifact.open(self.out) as ours, Artifact.open(self.root / "merged.ninfer") as expected:
            assert ours.config() == expected.config()
            np.testing.assert_equal(decode_all(ours), decode_all(expected))

    def plus(self, module, change):
        return {f"{module}.weight": self.tensors[f"{module}.weight"] + change}

    def refusal(self, *more):
        line = self.ninfer.fails(*self.arguments, *more)
        assert not self.out.exists()
        return line


@pytest.fixture
def folders(ninfer, tmp_path, monkeypatch):
    monkeypatch.setattr("ninfer_cli.artifact.convert.tensors.BLOCK_VALUES", 5000)
    return Folders(ninfer, tmp_path)


@pytest.mark.parametrize(
    ("settings", "rank", "scale"),
    [
        ({}, RANK, 2),
        ({"use_rslora": True}, RANK, 4),
        ({"rank_pattern": {"proj": 1, "^up_proj": 1, r"1\.mlp\.up_proj": 16, "up_proj": 1}}, 16, 0.5),
        ({"alpha_pattern": {f"^{UP}": 1.0}, "eva_config": {"rho": 2}, "use_qalora": False, "note": "x"}, RANK, 0.25),
    ],
)
def test_the_scale_of_an_update(folders, settings, rank, scale):
    folders.write(factors(UP, rank=rank), **settings)
    folders.assert_gives(LLAMA, folders.plus(UP, scale * update(UP, rank=rank)))


def test_dora_sets_the_norm_of_each_row(folders):
    folders.write(factors(UP) | {f"{UP}.lora_magnitude_vector": 1 + sample(160)}, use_dora=True)
    [merged] = folders.plus(UP, 2 * update(UP)).values()
    factor = (1 + sample(160)) / np.linalg.norm(merged, axis=1)
    folders.assert_gives(LLAMA, {f"{UP}.weight": merged * factor[:, None]})


def test_an_adapter_for_the_text_model_fits_the_fused_tensors_of_a_multimodal_checkpoint(folders):
    (folders.base / "model.safetensors").unlink()
    folders.tensors = write_checkpoint(folders.base, QWEN, shards=2, multimodal=True)
    query, mixed = "model.layers.1.self_attn.q_proj", "model.layers.0.linear_attn.in_proj_qkv"
    copies = {"model.norm.weight": sample(128), "model.layers.0.linear_attn.conv1d.weight": sample(512, 1, 4)}
    folders.write(factors(query, QWEN) | factors(mixed, QWEN) | copies)
    changes = folders.plus(query, 2 * update(query, QWEN)) | folders.plus(mixed, 2 * update(mixed, QWEN))
    folders.assert_gives(QWEN, changes | copies)


@pytest.mark.parametrize("saved", [False, True])
def test_a_tied_head_does_not_get_the_embedding_s_update(folders, saved):
    table = sample(320, 96) if saved else folders.tensors[f"{TABLE}.weight"]
    folders.write(factors(TABLE) | ({f"{TABLE}.base_layer.weight": table} if saved else {}))
    changes = {f"{TABLE}.weight": table + 2 * update(TABLE), "lm_head.weight": table}
    folders.assert_gives(LLAMA | {"tie_word_embeddings": False}, changes)


def test_an_adapter_may_add_tokens_and_equal_tables_stay_tied(folders):
    tables = dict.fromkeys((f"{TABLE}.weight", "lm_head.weight"), sample(330, 96))
    folders.write(tables)
    folders.assert_gives(LLAMA | {"vocab_size": 330}, tables)
    with Artifact.open(folders.out) as artifact:
        assert artifact.directory.bindings[HEAD] == artifact.directory.bindings[EMBEDDING]


def test_a_drafter_does_not_fit_a_changed_vocabulary(folders):
    write_checkpoint(folders.base, QWEN)
    folders.write(dict.fromkeys((f"{TABLE}.weight", "lm_head.weight"), sample(330, 128)))
    (folders.root / "config.json").write_text(json.dumps(DFLASH2))
    assert "changes the vocabulary" in folders.refusal("--dflash", folders.root)


def test_the_adapter_gives_its_name_and_the_template_that_it_was_trained_with(ninfer, folders):
    folders.write(factors(UP))
    (folders.adapter / "tokenizer_config.json").write_text('{"chat_template": "T"}')
    code, _, err = ninfer.run(*folders.arguments)
    assert code == 0
    assert "taking tokenizer_config.json, chat_template.jinja from" in err
    with Artifact.open(folders.out) as artifact:
        assert (artifact.name, artifact.resource("chat_template.jinja")) == ("tuned", b"T")
        for role in ("tokenizer.json", "generation_config.json"):
            assert artifact.resource(role) == (folders.base / role).read_bytes()


def test_a_repository(ninfer, folders, monkeypatch, tmp_path):
    folders.write(factors(UP))
    folders.arguments = [REPOSITORY if each == folders.adapter else each for each in folders.arguments]
    with as_the_hub(monkeypatch, tmp_path) as hub:
        assert "adapter_config.json" in folders.refusal()
        assert "--lora takes the adapter" in ninfer.fails("convert", REPOSITORY, folders.out, "--lora", REPOSITORY)
        hub.files = {path.name: path.read_bytes() for path in folders.adapter.iterdir()}
        folders.assert_gives(LLAMA, folders.plus(UP, 2 * update(UP)))
    with Artifact.open(folders.out) as artifact:
        assert artifact.directory.provenance["lora_revision"] == COMMIT
    assert not list((tmp_path / "models").rglob("*.safetensors*"))


def test_an_adapter_for_another_model_is_refused_before_the_model_is_fetched(ninfer, folders, monkeypatch, tmp_path):
    folders.write(factors(UP, QWEN))
    with as_the_hub(monkeypatch, tmp_path) as hub:
        hub.files = {path.name: path.read_bytes() for path in folders.base.iterdir()}
        line = ninfer.fails("convert", REPOSITORY, folders.out, "--lora", folders.adapter)
    assert "has the shape [4, 128], but the model and adapter_config.json ask for [4, 96]" in line
    assert "model.safetensors" not in dict(hub.downloads)


def test_memory_does_not_grow_with_a_tensor(ninfer, folders, monkeypatch):
    monkeypatch.setattr("ninfer_cli.artifact.hf.files.MAX_RESOURCE_BYTES", 1 << 16)
    config = LLAMA | {"intermediate_size": 16_384, "num_hidden_layers": 1}
    write_checkpoint(folders.base, config, random_tensors(config))
    folders.write(factors("model.layers.0.mlp.up_proj", config))
    tracemalloc.start()
    try:
        ninfer.succeeds(*folders.arguments)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * 16_384 * 96


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peft_type": "IA3"}, "it uses peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "it uses init_lora_weights = 'pissa_niter_4'"),
        ({"target_parameters": ["experts.down_proj"]}, "it uses target_parameters"),
        ({"trainable_token_indices": [3]}, "it uses trainable_token_indices"),
        ({"alora_invocation_tokens": [3]}, "it uses alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "it uses layer_replication"),
        ({"lora_bias": True}, "it uses lora_bias"),
        ({"use_something_new": True}, "it uses use_something_new"),
        ({"arrow_config": {"top_k": 2}}, "it uses arrow_config"),
        ({"r": "4"}, "is broken: r must be an integer"),
        ({"rank_pattern": {"(": 2}}, "the pattern '(' is not a regular expression"),
        ({"r": 8}, "has the shape [4, 96], but the model and adapter_config.json ask for [8, 96]"),
        ({"use_dora": True}, f"lacks the tensor {UP}.lora_magnitude_vector"),
        ({"lora_alpha": 1e300}, f"{UP}.weight, merged with"),
    ],
)
def test_refused_configs(folders, settings, words):
    folders.write(factors(UP), **settings)
    assert words in folders.refusal()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.layers.2.mlp.up_proj.lora_A.weight": sample(4, 96)}, "2.mlp.up_proj.lora_A.weight' matches nothing"),
        ({"model.visual.blocks.0.attn.qkv.lora_A.weight": sample(4, 96)}, "qkv.lora_A.weight' matches nothing"),
        ({"score.weight": sample(2, 96)}, "score.weight' matches nothing"),
        ({f"{UP}.lora_B.bias": sample(160)}, "lora_B.bias' matches nothing"),
        ({f"{UP}.lora_magnitude_vector": sample(160)}, "lora_magnitude_vector' matches nothing"),
        ({"model.norm.lora_A.weight": sample(4)}, "norm.lora_A.weight' matches nothing"),
        ({"lm_head.lora_A.weight": sample(4, 96)}, "lacks the tensor lm_head.lora_B.weight"),
        ({"layers.1.mlp.up_proj.lora_A.weight": sample(4, 96)}, "it has both"),
        ({f"{UP}.lora_A.weight": np.zeros((4, 96), np.int8)}, "is I8"),
        ({f"{UP}.lora_A.weight": np.full((4, 96), np.nan, np.float32)}, "holds a NaN or an infinity; the adapter is"),
        ({f"{TABLE}.weight": sample(330, 96)}, "the embedding with 330 rows and the output head with 320"),
    ],
)
def test_refused_tensors(folders, changes, words):
    folders.write(factors(UP) | changes)
    assert words in folders.refusal()


def test_dora_on_an_embedding_is_refused(folders):
    folders.write(factors(TABLE) | {f"{TABLE}.lora_magnitude_vector": sample(96)}, use_dora=True)
    assert "DoRA (use_dora) is supported only on linear layers" in folders.refusal()


def test_wrong_and_missing_files(ninfer, folders):
    assert "has no adapter_config.json" in folders.refusal()
    folders.write({})
    assert "holds no tensors" in folders.refusal()
    assert "is an adapter; name its base model" in ninfer.fails("convert", folders.adapter, folders.out)
    weights = folders.adapter / "adapter_model.safetensors"
    assert "the folder that holds adapter_config.json" in folders.refusal("--lora", weights)
    weights.write_bytes(b"short")
    assert "cut short" in folders.refusal()
    weights.rename(weights.with_suffix(".bin"))
    assert "has no adapter_model.safetensors" in folders.refusal()


def test_any_config_merges_or_gives_one_line(ninfer, folders):
    choose = random.Random(0).choice
    keys = *CONFIG, "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "init_lora_weights", "a\nb_config"
    values = None, -1, 0, 4, 2**70, 1.5, True, "x", [], [1], {}, {"up_proj": "x"}, {"\n": 1}, {"a{99999999999}": 1}
    codes = set()
    for _ in range(40):
        folders.write(factors(UP), **{choose(keys): choose(values)})
        code, _, err = ninfer.run(*folders.arguments)
        assert code == 0 or (err.startswith("ninfer: error: ") and err.count("\n") == 1)
        codes.add(code)
    assert codes == {0, 1}
