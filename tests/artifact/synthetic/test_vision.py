"""The vision tower of random artifacts."""

import json

import numpy as np
import pytest
from jinja2 import Template
from tokenizers import Tokenizer

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.summary import summarise
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.artifact.writer import write_artifact
from tests.artifact.tools import CONFIG, decode_all
from tests.support.fixtures import upstream
from tests.support.random_models import random_artifact


def packing(artifact):
    """The tower's stored tensors with their members, and its uses."""
    directory, members = artifact.directory, {}
    for name, binding in directory.bindings.items():
        if name.startswith("vision/"):
            id, begin = (binding, 0) if isinstance(binding, str) else binding[0][:2]
            members.setdefault(id, set()).add((name, begin))
    stored = {
        frozenset(own): (directory.tensors[id].shape, directory.tensors[id].format) for id, own in members.items()
    }
    return stored, {(use.parameter, use.input) for use in directory.uses if use.parameter.startswith("vision/")}


@pytest.mark.parametrize(("name", "size"), [("qwen38-27b", 295_711_648), ("qwen36-35b-a3b", 280_664_992)])
def test_the_tower_has_the_official_size(name, size):
    assert summarise(synthetic_artifact(name, layers=1, vision=True))["components"]["vision"]["bytes"] == size


def test_the_tower_is_packed_as_by_ninfer():
    with Artifact.open(upstream("tiny-sharded")[0]) as theirs:
        ours = random_artifact(theirs.config(), vision=theirs.config("vision"))
        assert packing(ours) == packing(theirs)
        assert ours.directory.components["vision"] == theirs.directory.components["vision"]


def test_a_tower_is_saved_and_leaves_the_text_model_alone(tmp_path):
    write_artifact(random_artifact(CONFIG, seed=3, vision={"depth": 1}), tmp_path / "a.ninfer")
    plain = random_artifact(CONFIG, seed=3)
    with Artifact.open(tmp_path / "a.ninfer") as saved:
        np.testing.assert_equal(decode_all(saved), decode_all(plain))
        assert saved.resource("generation_config.json") == plain.resource("generation_config.json")
        assert Tokenizer.from_buffer(saved.resource("tokenizer.json")).token_to_id("<|video_pad|>") is not None
        assert json.loads(saved.resource("video_preprocessor_config.json", "vision"))["merge_size"] == 2
        assert "vision/layers/1/mlp/fc1" not in saved.directory.bindings
        gains = np.linalg.norm(saved.parameter("vision/layers/0/mlp/fc2", (144, 176)).decode(), axis=1)
        assert np.abs(gains - 1).max() < 0.3


def test_media_get_qwens_tokens():
    artifact = synthetic_artifact("qwen38-27b", layers=1, vision=True)
    content = [{"type": "image"}, {"type": "text", "text": "!"}, {"type": "video"}]
    text = Template(artifact.resource("chat_template.jinja").decode()).render(
        messages=[{"role": "user", "content": content}]
    )
    added = json.loads(artifact.resource("tokenizer_config.json"))["added_tokens_decoder"]
    start, end, image, video = (added[str(id)]["content"] for id in (248_053, 248_054, 248_056, 248_057))
    assert text == f"<|im_start|>user\n{start}{image}{end}!{start}{video}{end}<|im_end|>\n"
