"""Converting a checkpoint's vision tower."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.quant.formats import Q4, Q5, Q6
from tests.artifact.tools import searched
from tests.support.checkpoints import QWEN, TOWER, tower_shapes, write_checkpoint

IMAGE, VIDEO, PROCESSOR = "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"
BIAS = "model.visual.merger.norm.bias"
ODD_VALUES = None, -1, 0, 3, 2**70, 1.5, True, "x", [], [1], {}, {"rope_theta": "x"}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model.ninfer"


def write_multimodal(folder, vision=TOWER, changes=None, files=None):
    """Returns the state dict. A change to None removes a tensor."""
    random = np.random.default_rng(1)
    tensors = {name.replace("model.", "model.language_model."): t for name, t in write_checkpoint(folder, QWEN).items()}
    tensors |= {
        name: random.normal(size=shape).astype(ml_dtypes.bfloat16) for name, shape in tower_shapes(TOWER).items()
    }
    tensors = {name: tensor for name, tensor in (tensors | (changes or {})).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors")
    config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": QWEN, "vision_config": vision}
    for name, document in {"config.json": config, **({IMAGE: {}} if files is None else files)}.items():
        (folder / name).write_text(json.dumps(document))
    return tensors


def expected_bindings(tensors):
    """Each binding of the tower as the format defines it, cut from a state dict."""
    renamed = {"blocks.": "layers/", "attn.proj": "attention/output", "linear_": "", "pos_embed": "position_embedding"}
    renamed |= {"patch_embed.proj": "patch_embedding", ".bias": "_bias"}
    result = {}
    for name, tensor in tensors.items():
        if (name := name.partition("model.visual.")[2]) == "":
            continue
        for theirs, ours in renamed.items():
            name = name.replace(theirs, ours)
        name = "vision/" + name.replace(".weight", "_weight" if "norm" in name else "").replace(".", "/")
        values = tensor.astype(np.float32).reshape(len(tensor), *[-1][: tensor.ndim - 1])
        if "attn/qkv" in name:
            roles = (name.replace("attn/qkv", f"attention/{role}") for role in ("query", "key", "value"))
            result |= dict(zip(roles, np.split(values, 3), strict=True))
        else:
            result[name] = values
    return result


def assert_holds(path, tensors, steps):
    """`steps` gives the largest code for a binding's name. Without a search, no value errs by over half a step."""
    expected = expected_bindings(tensors)
    with Artifact.open(path) as artifact:
        assert {name for name in artifact.directory.bindings if name.startswith("vision/")} == set(expected)
        for name, values in expected.items():
            decoded = artifact.parameter(name, values.shape).decode()
            if format := {7: Q4, 15: Q5, 31: Q6}.get(steps(name)):
                assert np.array_equal(decoded, searched(format, values)), name
                continue
            error = np.abs(decoded - values)
            most = 0.501 / steps(name) * np.abs(values).max(-1, keepdims=True)
            assert (error <= most).all(), name
            assert steps(name) == np.inf or (error > most / 2).any(), name
        sizes = {key: value for key, value in TOWER.items() if key != "out_hidden_size"}
        assert artifact.config("vision") == {"model_type": "qwen3_5_vision", **sizes}


def official_steps(name):
    ends = {"patch_embedding": 31, "merger/fc1": 127, "merger/fc2": 127, "output": 15, "fc2": 15}
    ends |= dict.fromkeys(("query", "key", "value", "fc1"), 7)
    return next((steps for end, steps in ends.items() if name.endswith(end)), np.inf)


@pytest.mark.parametrize(
    ("recipe", "steps"),
    [
        ("bf16", lambda name: np.inf),
        ("q8", lambda name: max(127, official_steps(name))),
        ("groupwise-int", official_steps),
    ],
)
def test_recipes(ninfer, tmp_path, out, monkeypatch, recipe, steps):
    monkeypatch.setattr("ninfer_cli.artifact.convert.tensors.BLOCK_VALUES", 3000)
    tensors = write_multimodal(tmp_path)
    assert ninfer.run("convert", tmp_path, out, "--recipe", recipe)[::2] == (
        0,
        "ninfer: converted the text model with vision\n",
    )
    assert_holds(out, tensors, steps)


@pytest.mark.slow
def test_a_model_saved_by_transformers(ninfer, tmp_path, out):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    write_checkpoint(tmp_path, QWEN)
    config = transformers.Qwen3_5Config(text_config=QWEN, vision_config=TOWER)
    model = transformers.Qwen3_5ForConditionalGeneration(config).to(torch.bfloat16)
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model.save_pretrained(tmp_path)
    transformers.Qwen2VLImageProcessorPil(patch_size=4).save_pretrained(tmp_path)
    ninfer.succeeds("convert", tmp_path, out, "--recipe", "groupwise-int")
    assert_holds(out, {name: tensor.float().numpy() for name, tensor in model.state_dict().items()}, official_steps)
    with Artifact.open(out) as artifact:
        assert json.loads(artifact.resource(VIDEO, "vision"))["patch_size"] == 4


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({IMAGE: {"n": 1}, VIDEO: {"n": 2}, PROCESSOR: {"image_processor": None}}, [1, 2]),
        ({IMAGE: {"n": 1}}, [1, 1]),
        (
            {IMAGE: {"n": 1}, VIDEO: {"n": 2}, PROCESSOR: {"image_processor": {"n": 3}, "video_processor": {"n": 4}}},
            [3, 4],
        ),
        ({IMAGE: {"n": 1}, PROCESSOR: {"image_processor": {"n": 3}}}, [3, 1]),
        ({PROCESSOR: {"image_processor": {"n": 3}}}, [3, 3]),
    ],
)
def test_the_preprocessors_are_found_as_by_transformers(ninfer, tmp_path, out, files, expected):
    write_multimodal(tmp_path, files=files)
    ninfer.succeeds("convert", tmp_path, out, "--recipe", "bf16")
    with Artifact.open(out) as artifact:
        assert [json.loads(artifact.resource(role, "vision"))["n"] for role in (IMAGE, VIDEO)] == expected


@pytest.mark.parametrize(
    ("flaw", "warning"),
    [
        ({"files": {}}, f"no {IMAGE}; copy that"),
        ({"changes": {BIAS: None}}, "no tensor visual.merger.norm.bias"),
        ({"vision": TOWER | {"depth": 1}}, "no place for"),
        ({"vision": TOWER | {"hidden_act": "relu"}}, "hidden_act 'relu'"),
        ({"vision": TOWER | {"deepstack_visual_indexes": [1]}}, "deepstack"),
        ({"vision": TOWER | {"rope_parameters": {"rope_theta": 100}}}, "rope_parameters"),
        ({"vision": TOWER | {"rope_theta": 100}}, "rope_parameters"),
        ({"vision": TOWER | {"rope_scaling": {"type": "yarn"}}}, "rope_parameters"),
        ({"vision": TOWER | {"num_heads": 16}}, "hidden_size must be a multiple of 64"),
        ({"vision": None}, "vision_config must be an object"),
    ],
)
def test_a_tower_that_cannot_be_used_costs_only_itself(ninfer, tmp_path, out, flaw, warning):
    write_multimodal(tmp_path, **flaw)
    code, _, err = ninfer.run("convert", tmp_path, out, "--recipe", "bf16")
    assert code == 0
    assert warning in err.splitlines()[0]
    with Artifact.open(out) as artifact:
        assert artifact.components == ("text",)


def test_a_damaged_tower_is_refused(ninfer, tmp_path, out):
    for tensor, complaint in (np.ones(3), "has the shape"), (np.full(32, np.nan), "holds a NaN"):
        write_multimodal(tmp_path, changes={BIAS: tensor.astype(np.float32)})
        assert complaint in ninfer.fails("convert", tmp_path, out)
        assert not out.exists()


def test_no_config_gives_a_traceback(ninfer, tmp_path, out):
    write_multimodal(tmp_path)
    config, random = json.loads((tmp_path / "config.json").read_text()), np.random.default_rng(0)
    for key in [*TOWER, "rope_parameters", "hidden_act"] * 3:
        vision = TOWER | {key: ODD_VALUES[random.integers(len(ODD_VALUES))]}
        (tmp_path / "config.json").write_text(json.dumps(config | {"vision_config": vision}))
        code, _, err = ninfer.run("convert", tmp_path, out, "--recipe", "bf16")
        assert code == ("error: " in err)


@pytest.mark.parametrize("repeats", [1, 3])
def test_the_names_that_transformers_5_5_saved(ninfer, tmp_path, out, repeats):
    folder = tmp_path / "checkpoint"
    tensors = write_multimodal(folder)
    nested = {
        name.replace("language_model.", "language_model." * repeats).replace("visual.", "language_model.visual."): each
        for name, each in tensors.items()
    }
    save_file(nested, folder / "model.safetensors")
    ninfer.succeeds("convert", folder, out, "--recipe", "bf16")
    assert_holds(out, tensors, lambda _: np.inf)
    with Artifact.open(out) as artifact:
        norm = artifact.parameter("text/final_norm", (128,)).decode()
    assert np.array_equal(norm, tensors["model.language_model.norm.weight"])


def test_a_tensor_under_two_names_is_refused(ninfer, tmp_path, out):
    write_multimodal(tmp_path / "checkpoint", changes={"model.norm.weight": np.zeros(128, np.float32)})
    assert "norm.weight', and its config has no place" in ninfer.fails("convert", tmp_path / "checkpoint", out)
