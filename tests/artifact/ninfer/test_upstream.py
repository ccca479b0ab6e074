"""Files in NInfer's own packing."""

import json
from math import prod

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.convert.recipes import RECIPES
from ninfer_cli.artifact.convert.run import convert
from ninfer_cli.artifact.families import text_weights
from ninfer_cli.artifact.families.drafters import drafter_weights
from ninfer_cli.artifact.families.weights import EMBEDDING, HEAD
from ninfer_cli.artifact.hub.sources import checkpoint_files
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.base.progress import silent
from tests.support.checkpoints import write_checkpoint
from tests.support.fixtures import upstream

NAMES = ["tiny-dense", "tiny-moe", "tiny-sharded", "tiny-nvfp4"]


def stored_shape(artifact, name):
    binding = artifact.directory.bindings[name]
    if isinstance(binding, str):
        return artifact.directory.tensors[binding].shape
    return (sum(span.end - span.begin for span in binding),)


@pytest.mark.parametrize("name", NAMES)
def test_every_binding_has_its_checksum(name):
    path, expected = upstream(name)
    with Artifact.open(path) as artifact:
        assert set(artifact.directory.bindings) == set(expected["binding_names"])
        for binding, checksum in zip(expected["binding_names"], expected["binding_checksums"], strict=True):
            shape = stored_shape(artifact, binding)
            values = artifact.parameter(binding, shape).decode().astype(np.float64).ravel()
            assert values @ (1 + np.arange(prod(shape)) % 251) == pytest.approx(checksum, rel=1e-9, abs=1e-9), binding


def test_a_tied_head_has_the_parts_of_the_embedding():
    with Artifact.open(upstream("tiny-sharded")[0]) as artifact:
        embedding, head = (artifact.parameter(name, (384, 128)) for name in (EMBEDDING, HEAD))
        assert {embedding.parts} == {head.parts}
        assert artifact.components == ("text", "vision")
        assert json.loads(artifact.resource("preprocessor_config.json", "vision"))


@pytest.mark.parametrize("name", ["tiny-dense", "tiny-sharded", "tiny-nvfp4"])
def test_rows_decode_alone_as_they_do_together(name):
    with Artifact.open(upstream(name)[0]) as artifact:
        for weight in text_weights(artifact.config()):
            parameter = artifact.parameter(weight.name, weight.shape)
            first, count = weight.shape[0] // 3, weight.shape[0] // 2
            assert np.array_equal(parameter.decode_rows(first, count), parameter.decode()[first : first + count])


@pytest.mark.parametrize("name", NAMES)
def test_a_copy_has_the_same_directory_and_bytes(name, tmp_path):
    with Artifact.open(upstream(name)[0]) as original:
        write_artifact(original, tmp_path / "copy.ninfer", file_limit=200_000)
        with Artifact.open(tmp_path / "copy.ninfer") as copy:
            assert copy.directory == original.directory
            for id in original.store.placement.extents:
                assert copy.store.resource(id) == original.store.resource(id)


@pytest.mark.parametrize("name", ["tiny-dense", "tiny-moe"])
def test_groupwise_int_gives_the_bytes_and_uses_of_the_official_recipe(name, tmp_path):
    """Quantising decoded values gives the same codes and scales again, so these stand in for the checkpoint."""
    with Artifact.open(upstream(name)[0]) as theirs:
        config = dict(theirs.config())
        model = text_weights(config) + (drafter_weights("mtp", {}, config) if "mtp" in theirs.components else [])
        write_checkpoint(tmp_path / "checkpoint", config, state_dict(theirs, model))
        with checkpoint_files(str(tmp_path / "checkpoint"), None, tmp_path, silent) as files:
            convert(files, tmp_path / "ours.ninfer", RECIPES["groupwise-int"])
        with Artifact.open(tmp_path / "ours.ninfer") as ours:
            assert ours.config() == config
            assert ours.directory.components.get("mtp") == theirs.directory.components.get("mtp")
            for weight in model:
                assert stored_form(ours, weight) == stored_form(theirs, weight), weight.name
            uses = {(u.parameter, u.input, u.policy) for u in theirs.directory.uses if u.parameter != "proposal/head"}
            assert {(u.parameter, u.input, u.policy) for u in ours.directory.uses} == uses


def stored_form(artifact, weight):
    (part,) = artifact.parameter(weight.name, weight.shape).parts
    return part.begin, part.end, part.tensor.shape, part.tensor.format, artifact.store.resource(part.tensor.id)


def state_dict(artifact, model):
    tensors = {}
    for weight in model:
        source, value = weight.source, artifact.parameter(weight.name, weight.shape).decode()
        name = source.name if weight.name == HEAD or weight.component == "mtp" else f"model.{source.name}"
        tensor = tensors.setdefault(name, np.empty(source.shape, np.float32))
        rows = [row for run in source.rows for row in run] if source.rows else slice(None)
        tensor[rows] = value.T[:, None] if tensor.ndim == 3 else value
    return tensors
