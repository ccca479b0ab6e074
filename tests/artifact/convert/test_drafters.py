"""`ninfer convert` and `ninfer inspect` with drafters."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.model import build_model
from ninfer_cli.model.drafters import build_drafter
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.reference import ReferenceBackend
from tests.artifact.tools import DFLASH2
from tests.support.checkpoints import QWEN, random_tensors, write_checkpoint
from tests.support.fixtures import upstream
from tests.support.mock_hub import COMMIT, REPOSITORY, as_the_hub

DFLASH = DFLASH2 | {"architectures": ["DFlashDraftModel"], "layer_types": None, "sliding_window": None}
OWN = DFLASH2["dflash_config"]
LAYER = {
    "input_norm": ("input_layernorm.weight", (128,)),
    "post_attention_norm": ("post_attention_layernorm.weight", (128,)),
    "attention/query": ("self_attn.q_proj.weight", (256, 128)),
    "attention/key": ("self_attn.k_proj.weight", (64, 128)),
    "attention/value": ("self_attn.v_proj.weight", (64, 128)),
    "attention/context_key": ("self_attn.k_proj.weight", (64, 128)),
    "attention/context_value": ("self_attn.v_proj.weight", (64, 128)),
    "attention/query_norm": ("self_attn.q_norm.weight", (64,)),
    "attention/key_norm": ("self_attn.k_norm.weight", (64,)),
    "attention/output": ("self_attn.o_proj.weight", (128, 256)),
    "mlp/gate": ("mlp.gate_proj.weight", (192, 128)),
    "mlp/up": ("mlp.up_proj.weight", (192, 128)),
    "mlp/down": ("mlp.down_proj.weight", (128, 192)),
}
SOURCES = {
    "feature_projection": ("fc.weight", (128, 256)),
    "context_norm": ("hidden_norm.weight", (128,)),
    "final_norm": ("norm.weight", (128,)),
    **{f"layers/0/{name}": (f"layers.0.{source}", shape) for name, (source, shape) in LAYER.items()},
}
"""Each binding's tensor in a DFlash checkpoint."""
UNQUANTISED = {
    "layers/0/attention_conv/base_kernel": ("layers.0.attention_conv.base_kernel", (2, 2, 128)),
    "layers/0/mlp_conv/base_kernel": ("layers.0.mlp_conv.base_kernel", (2, 2, 128)),
    "layers/0/attention_conv/kernel_projection": ("layers.0.attention_conv.kernel_projection.weight", (32, 128)),
    "layers/0/mlp_conv/kernel_projection": ("layers.0.mlp_conv.kernel_projection.weight", (32, 128)),
    "candidate_selector/hidden_projection": ("candidate_selector.hidden_projection.weight", (64, 128)),
    "candidate_selector/predecessor_codebook": ("candidate_selector.predecessor_codebook", (320, 64)),
    "candidate_selector/successor_codebook": ("candidate_selector.successor_codebook", (320, 64)),
}
"""And those that DFlash2 adds."""


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with as_the_hub(monkeypatch, tmp_path) as hub:
        yield hub


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, QWEN)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "model.ninfer"


def write_drafter(folder, config, sources):
    random = np.random.default_rng(0)
    tensors = {name: random.standard_normal(shape).astype(ml_dtypes.bfloat16) for name, shape in sources.values()}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return tensors


def mtp_tensors(prefix):
    layer = {
        name.replace("model.layers.1", "layers.0"): values
        for name, values in random_tensors(QWEN, seed=1).items()
        if name.startswith("model.layers.1.")
    }
    norms = dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), np.zeros(128, np.float32))
    own = {f"{name}.weight": values for name, values in (norms | {"fc": np.ones((128, 256), np.float32)}).items()}
    return {prefix + name: values for name, values in (layer | own).items()}


def assert_declares(artifact, kind):
    backend = ReferenceBackend(BackendConfig(16, 1, 320, drafts=3))
    decoder = build_model(artifact, backend.ops)
    without = backend.plan(decoder).weights
    assert backend.plan(decoder, build_drafter(artifact, backend.draft_ops, decoder, kind, False)).weights > without


@pytest.mark.parametrize(
    ("kind", "config", "sources"), [("dflash", DFLASH, SOURCES), ("dflash2", DFLASH2, SOURCES | UNQUANTISED)]
)
def test_a_drafter_is_attached(ninfer, model, tmp_path, out, kind, config, sources):
    tensors = write_drafter(tmp_path / "drafter", config, sources)
    code, _, err = ninfer.run("convert", model, out, "--recipe", "q4", "--dflash", tmp_path / "drafter")
    assert (code, err) == (0, f"ninfer: converted the text model with {kind}\n")
    with Artifact.open(out) as artifact:
        assert {name for name in artifact.directory.bindings if "text/" not in name} == {f"{kind}/{n}" for n in sources}
        for name, (source, shape) in sources.items():
            expected = tensors[source].astype(np.float32)
            step = 0 if name in UNQUANTISED or len(shape) == 1 else np.abs(expected).max() / 127
            assert np.abs(artifact.parameter(f"{kind}/{name}", shape).decode() - expected).max() <= 0.501 * step, name
        assert artifact.config(kind)["rope_parameters"] == {"rope_theta": 1e7}
        assert_declares(artifact, kind)
    assert json.loads(ninfer.succeeds("inspect", out, "--json"))["drafters"] == [kind]


@pytest.mark.parametrize(
    ("changes", "stored"),
    [
        ({}, [True]),
        ({"is_causal": None}, [True]),
        ({"is_causal": False}, None),
        ({"dflash_config": OWN | {"causal": False}}, None),
        ({"layer_types": ["full_attention"], "dflash_config": OWN | {"causal": True}}, [True]),
    ],
)
def test_causal_layers_are_stored(ninfer, model, tmp_path, out, changes, stored):
    write_drafter(tmp_path / "drafter", DFLASH2 | changes, SOURCES | UNQUANTISED)
    ninfer.succeeds("convert", model, out, "--dflash", tmp_path / "drafter")
    with Artifact.open(out) as artifact:
        assert artifact.config("dflash2")["dflash_config"].get("causal_layers") == stored
        assert_declares(artifact, "dflash2")


def test_a_drafter_comes_from_a_repository(ninfer, hub, model, tmp_path, out):
    write_drafter(tmp_path / "drafter", DFLASH, SOURCES)
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "drafter").iterdir()}
    assert ninfer.run("convert", model, out, "--dflash", REPOSITORY)[0] == 0
    with Artifact.open(out) as artifact:
        assert artifact.directory.provenance["dflash_revision"] == COMMIT
    assert "another checkpoint" in ninfer.fails("convert", REPOSITORY, out, "--dflash", REPOSITORY)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": 256}, "its hidden_size is 256, and the model's is 128"),
        ({"vocab_size": 1000}, "its vocab_size is 1,000, and the model's is 320"),
        ({"num_target_layers": 64}, "its num_target_layers is 64, and the model's is 2"),
        ({"dflash_config": OWN | {"target_layer_ids": [0, 2]}}, "reads layer 2, and the model's are 0 to 1"),
        ({"dflash_config": OWN | {"target_layer_ids": [1]}}, "fc.weight of"),
        ({"dflash_config": OWN | {"mask_token_id": 320}}, "mask_token_id must be an integer from 0 to 319"),
        ({"dflash_config": OWN | {"selector_top_k": 32}}, "selector_top_k of 32, and not 16"),
        ({"dflash_config": OWN | {"conv_group_size": 48}}, "conv_group_size"),
        ({"dflash_config": None}, "dflash_config is missing"),
        ({"architectures": ["Qwen3ForCausalLM"]}, "architecture 'Qwen3ForCausalLM'; --dflash takes"),
        ({"architectures": ["DFlashDraftModel"]}, "its config has no place for it"),
        ({"is_causal": "no"}, "is_causal must be true or false"),
        ({"dflash_config": OWN | {"sample_from_anchor": True}}, "it uses sample_from_anchor = True; --dflash takes"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "RoPE scaling"),
        ({"sliding_window": None}, "sliding_window is missing"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(ninfer, model, tmp_path, out, changes, words):
    write_drafter(tmp_path / "drafter", DFLASH2 | changes, SOURCES | UNQUANTISED)
    assert words in ninfer.fails("convert", model, out, "--dflash", tmp_path / "drafter")
    assert not out.parent.exists()


@pytest.mark.parametrize("prefix", ["mtp.", "model.mtp."])
def test_mtp_is_carried_over(ninfer, tmp_path, out, prefix):
    tensors = write_checkpoint(tmp_path / "model", QWEN, random_tensors(QWEN) | mtp_tensors(prefix))
    code, _, err = ninfer.run("convert", tmp_path / "model", out, "--recipe", "bf16")
    assert (code, err) == (0, "ninfer: converted the text model with mtp\n")
    with Artifact.open(out) as artifact:
        gate = artifact.parameter("mtp/layers/0/attention/gate", (512, 128)).decode()
        fused = tensors[f"{prefix}layers.0.self_attn.q_proj.weight"].astype(np.float32)
        assert np.array_equal(gate, fused.reshape(2, 2, 256, 128)[:, 1].reshape(512, 128))
        assert_declares(artifact, "mtp")


def test_an_mtp_block_of_another_shape_is_refused(ninfer, tmp_path, out):
    tensors = random_tensors(QWEN) | mtp_tensors("mtp.") | {"mtp.fc.weight": np.ones((128, 128), np.float32)}
    write_checkpoint(tmp_path / "model", QWEN, tensors)
    assert "mtp.fc.weight of" in ninfer.fails("convert", tmp_path / "model", out)


def test_inspect_names_the_flags(ninfer):
    lines = [" ".join(line.split()) for line in ninfer.succeeds("inspect", upstream("tiny-dense")[0]).splitlines()]
    assert "mtp 804,352 --spec mtp" in lines
    assert "proposal head 17,920 --lm-head-draft" in lines
