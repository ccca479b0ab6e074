"""`mmproj` and `mtp-` files serve the model that they belong to, and no other."""

import json
import os
from contextlib import suppress
from unittest import mock

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.gguf.header import parse_header
from ninfer_cli.artifact.identity import identity
from ninfer_cli.base.errors import NinferError
from ninfer_cli.model.vision import read_tower
from tests.artifact.gguf.comparing import assert_same_model, parameters
from tests.artifact.gguf.models import Type, vocabulary, write_gguf
from tests.artifact.gguf.sidecars import (
    NAME,
    tower_state,
    write_mmproj,
    write_mtp,
    write_multimodal_checkpoint,
    write_trunk,
)
from tests.golden.scenes import noise
from tests.model.vision.scenes import SMALL
from tests.support.backends import REFERENCE, rms
from tests.support.checkpoints import TOWER

MMPROJ, MTP = "mmproj-F16.gguf", "mtp-tiny-Q8_0.gguf"
TOKENS = vocabulary(320)["tokenizer.ggml.tokens"]


@pytest.fixture
def model(tmp_path):
    return write_trunk(tmp_path / "tiny-Q4.gguf", "qwen35")


def opened(path, **options):
    with Artifact.open(path, **options) as artifact:
        return artifact


def identity_of(path, used=None, **options):
    with Artifact.open(path, **options) as artifact:
        return identity(artifact, used)


def tower_of(path, **options):
    with Artifact.open(path, **options) as artifact:
        return parameters(artifact)["vision/merger/fc2"].decode()


def cut(path):
    os.truncate(path, path.stat().st_size - 100)


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_three_files_are_the_checkpoint(ninfer, tmp_path, architecture):
    source = write_multimodal_checkpoint(tmp_path / "source", architecture)
    ninfer.succeeds("convert", source, tmp_path / "expected.ninfer", "--recipe", "bf16")
    path = write_trunk(tmp_path / "tiny.gguf", architecture)
    write_mmproj(tmp_path / MMPROJ)
    write_mtp(tmp_path / MTP, architecture)
    assert_same_model(path, tmp_path / "expected.ninfer", 2e-7)
    summary = json.loads(ninfer.succeeds("inspect", path, "--json"))
    assert [file["name"] for file in summary["files"]] == [path.name, MTP, MMPROJ]
    assert (summary["drafters"], summary["left_out"]) == (["mtp"], {})
    ninfer.succeeds("convert", path)
    assert_same_model(tmp_path / "tiny.ninfer", path)


def test_an_image_is_answered_as_the_checkpoint_answers_it(ninfer, tmp_path):
    source = write_multimodal_checkpoint(tmp_path / "source", "qwen35")
    ninfer.succeeds("convert", source, tmp_path / "expected.ninfer", "--recipe", "bf16")
    path = write_trunk(tmp_path / "tiny.gguf", "qwen35", vocabulary(320, vision=True))
    write_mmproj(tmp_path / MMPROJ)
    write_mtp(tmp_path / MTP, "qwen35", vocabulary(320, vision=True))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)).save(tmp_path / "a.png")
    messages = [{"role": "user", "content": [{"type": "image", "image": str(tmp_path / "a.png")}]}]
    (tmp_path / "ask.json").write_text(json.dumps(messages))
    run = "--backend", "cpu", "--messages", tmp_path / "ask.json", "--max-new", 8, "--greedy", "--no-thinking"
    run += "--vision", "--vision-max-merged", 64
    expected = ninfer.succeeds(tmp_path / "expected.ninfer", *run)
    assert ninfer.succeeds(path, *run, "--spec", "mtp") == expected != "\n"
    elsewhere = (tmp_path / MMPROJ).rename(source / "tower.gguf")
    assert ninfer.succeeds(path, *(word for word in run if word != "--vision"), "--mmproj", elsewhere) == expected


@pytest.mark.slow
def test_a_quantised_tower_on_every_backend(backend, model):
    qkv = tower_state()["model.visual.blocks.0.attn.qkv.weight"].astype(np.float32)
    up = tower_state()["model.visual.blocks.0.mlp.linear_fc1.weight"].astype(np.float16)
    tensors = {"v.blk.0.attn_qkv.weight": (gguf.quantize(qkv, Type.Q8_0), Type.Q8_0), "v.blk.0.ffn_up.weight": up}
    write_mmproj(model.with_name(MMPROJ), tensors=tensors)
    features, image = [], noise(3, 2, patch_size=TOWER["patch_size"])
    for kind in REFERENCE, backend:
        with Artifact.open(model) as artifact, kind.runtime(artifact, vision=SMALL) as runtime:
            features.append(runtime.tower.encode(image))
    assert rms(features[1] - features[0], axis=-1).max() <= 0.02 * rms(features[0])


UNUSABLE_TOWERS = {
    "is cut short": lambda path: cut(write_mmproj(path)),
    "is corrupt": lambda path: path.write_text("<html>"),
    "not a regular file": lambda path: path.mkdir(),
    "cannot read": lambda path: path.symlink_to("absent"),
    "is not a vision tower": lambda path: write_trunk(path, "qwen35"),
    "it gives 64 values a token, not 128": lambda path: write_mmproj(path, out_hidden_size=64),
    "the projector 'gemma3'": lambda path: write_mmproj(path, {"clip.projector_type": "gemma3"}),
    "the tensor 'v.deepstack.1": lambda path: write_mmproj(path, {}, {"v.deepstack.1.norm.bias": np.ones(4, "f4")}),
    "lacks the tensor v.post_ln.bias": lambda path: write_mmproj(path, {}, {"v.post_ln.bias": None}),
}


@pytest.mark.parametrize("words", UNUSABLE_TOWERS)
def test_an_unusable_tower_is_refused_only_when_it_is_asked_for(model, words):
    alone = identity_of(model)
    UNUSABLE_TOWERS[words](model.with_name(MMPROJ))
    assert (opened(model).components, identity_of(model)) == (("text",), alone)
    with pytest.raises(NinferError, match=f"there is no vision tower to use: .*{words}"):
        read_tower(opened(model))
    with pytest.raises(NinferError, match=words):
        opened(model, mmproj=model.with_name(MMPROJ))


UNUSABLE_DRAFTERS = {
    "is cut short": lambda path: cut(write_mtp(path, "qwen35")),
    "they differ in architectures": lambda path: write_mtp(path, "qwen35moe"),
    "they differ in rope_parameters": lambda path: write_mtp(path, "qwen35", {"qwen35.rope.freq_base": 5e5}),
    "their vocabularies differ": lambda path: write_mtp(path, "qwen35", {"tokenizer.ggml.tokens": TOKENS[::-1]}),
    "call it mtp-tiny-Q4.gguf": lambda path: write_mtp(path, "qwen35", {"general.name": "Tiny 1B Coder"}),
    "lacks the tensor blk.2.attn_v": lambda path: write_mtp(path, "qwen35", {}, {"blk.2.attn_v.weight": None}),
}


@pytest.mark.parametrize("words", UNUSABLE_DRAFTERS)
def test_an_unusable_drafter_is_left_out(ninfer, model, words):
    UNUSABLE_DRAFTERS[words](model.with_name(MTP))
    artifact = opened(model)
    assert artifact.components == ("text",)
    assert words in artifact.left_out["mtp"]
    assert words in ninfer.fails(model, "--backend", "cpu", "--prompt", "Hi", "--spec", "mtp")
    code, _, err = ninfer.run(model, "--backend", "cpu", "--prompt", "Hi", "--max-new", "1", "--max-context", "64")
    assert (code, "drafting with n-grams" in err, words in err) == (0, True, True)
    assert words in ninfer.succeeds("inspect", model)


@pytest.mark.parametrize("name", ["Tiny 1.1B", None])
def test_sidecars_of_the_right_sizes_but_another_name_are_used_only_on_request(model, name):
    mmproj = write_mmproj(model.with_name(MMPROJ), {"general.name": name})
    drafter = write_mtp(model.with_name(MTP), "qwen35", {"general.name": name})
    assert opened(model).components == ("text",)
    assert "give it to --mmproj" in opened(model).left_out["vision"]
    drafter.rename(model.with_name(f"mtp-{model.name}"))
    assert opened(model, mmproj=mmproj).components == ("text", "mtp", "vision")


def test_a_model_without_a_tower_is_told_of_mmproj(model):
    with pytest.raises(NinferError, match="put its mmproj file beside it"):
        read_tower(opened(model))


def test_files_without_names_are_not_paired(tmp_path):
    write_mmproj(tmp_path / MMPROJ, {"general.name": None})
    assert opened(write_trunk(tmp_path / "a.gguf", "qwen35", {"general.name": None})).components == ("text",)


def test_a_folder_of_several_models(model):
    other = write_trunk(model.with_name("other.gguf"), "qwen35", {"general.name": "Other"})
    write_mmproj(model.with_name("mmproj-BF16.gguf"), {"general.name": "Other"}, seed=1)
    write_mmproj(model.with_name("z.mmproj-f16.gguf"), {"general.name": "tiny-1b"}, seed=2)
    cut(write_mmproj(model.with_name("mmproj-tiny.gguf")))
    for path, seed in (other, 1), (model, 2):
        assert np.array_equal(tower_of(path), tower_state(seed)["model.visual.merger.linear_fc2.weight"])
        assert not opened(path).left_out
    assert np.array_equal(tower_of(model, mmproj=model.with_name("mmproj-BF16.gguf")), tower_of(other))
    assert opened(write_gguf(model.with_name("llama.gguf"), "llama", NAME)).components == ("text",)


def test_a_tower_for_a_model_that_can_have_none(tmp_path):
    mmproj = write_mmproj(tmp_path / MMPROJ)
    with pytest.raises(NinferError, match="a model that is not Qwen3"):
        opened(write_gguf(tmp_path / "llama.gguf", "llama"), mmproj=mmproj)
    with pytest.raises(NinferError, match="--mmproj goes with a GGUF model"):
        opened(tmp_path / "model.ninfer", mmproj=mmproj)


def test_the_identity_covers_the_sidecars_that_are_used(model, tmp_path):
    alone, far = identity_of(model), tmp_path / "elsewhere" / "tower"
    far.parent.mkdir()
    for component, path, options in [
        ("vision", write_mmproj(model.with_name(MMPROJ)), {}),
        ("vision", write_mmproj(far), {"mmproj": far}),
        ("mtp", write_mtp(model.with_name(MTP), "qwen35"), {}),
    ]:
        before = identity_of(model, [component], **options), identity_of(model, **options)
        os.utime(path, ns=(1, 1))
        after = identity_of(model, [component], **options), identity_of(model, **options)
        assert before[0] != after[0] != alone
        assert before[1] != after[1] != alone
        assert identity_of(model, [], **options) == alone


def test_a_sidecar_as_the_model(ninfer, tmp_path):
    assert "is a vision tower (mmproj), not a model" in ninfer.fails("inspect", write_mmproj(tmp_path / "a"))
    assert "is an MTP drafter, not a model" in ninfer.fails("inspect", write_mtp(tmp_path / "a", "qwen35"))


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sidecars")
    paths = write_trunk(folder / "a.gguf", "qwen35"), write_mtp(folder / MTP, "qwen35"), write_mmproj(folder / MMPROJ)
    return paths[0], [path.read_bytes() for path in paths]


@settings(max_examples=60)
@given(data=st.data())
def test_no_metadata_of_a_sidecar_stops_the_model(trio, data):
    headers = [parse_header(each) for each in trio[1]]
    metadata = data.draw(st.sampled_from(headers[1:])).metadata
    scalars = st.integers(-1, 5) | st.integers() | st.floats() | st.booleans() | st.text(max_size=2)
    for key in data.draw(st.lists(st.sampled_from([*metadata, "clip.vision.temporal_patch_size"]), max_size=2)):
        metadata[key] = data.draw(scalars | scalars.map(lambda value: [value] * 3))
    with mock.patch("ninfer_cli.artifact.gguf.files.parse_header", side_effect=headers), Artifact.open(trio[0]) as one:
        assert {*one.components, *one.left_out} == {"text", "mtp", "vision"}
        with suppress(NinferError):
            read_tower(one)
