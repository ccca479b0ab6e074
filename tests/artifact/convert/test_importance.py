"""Columns that multiply the large channels of the residual stream are quantised with more care."""

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.convert.importance import MAX_IMPORTANCE, column_importance, writes_residual
from ninfer_cli.artifact.families import text_weights
from ninfer_cli.artifact.synthetic import config_35b
from tests.support.checkpoints import LLAMA, random_tensors, write_checkpoint

CHANNEL = 70
DOWN, UP = "model.layers.0.mlp.down_proj.weight", "model.layers.{}.mlp.up_proj.weight"


def converted_errors(ninfer, tmp_path, factor):
    """The squared error in `CHANNEL` of each layer's up projection, when the first MLP writes it this strongly."""
    tensors = random_tensors(LLAMA, dtype=np.float32)
    tensors[DOWN][CHANNEL] *= factor
    write_checkpoint(tmp_path / "checkpoint", LLAMA, tensors)
    ninfer.succeeds("convert", tmp_path / "checkpoint", tmp_path / "model.ninfer", "--recipe", "q4")
    with Artifact.open(tmp_path / "model.ninfer") as artifact:
        ups = [artifact.parameter(f"text/layers/{index}/mlp/up", (160, 96)).decode() for index in (0, 1)]
    return [np.square(up - tensors[UP.format(index)])[:, CHANNEL].sum() for index, up in enumerate(ups)]


def test_a_large_channel_errs_less_in_the_layers_after_it_is_written(ninfer, tmp_path):
    (first, second), (first_large, second_large) = (converted_errors(ninfer, tmp_path, factor) for factor in (1, 4))
    assert first_large == first
    assert second_large < 0.5 * second


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_damaged_output_projection_is_the_one_that_is_named(ninfer, tmp_path, value):
    tensors = random_tensors(LLAMA, dtype=np.float32)
    tensors[DOWN][:60, 0] = value
    write_checkpoint(tmp_path, LLAMA, tensors)
    assert f"{DOWN} holds a NaN" in ninfer.fails("convert", tmp_path, tmp_path / "model.ninfer", "--recipe", "q4")


@pytest.mark.parametrize(("usual", "expected"), [(1, MAX_IMPORTANCE), (0, 1)])
def test_routed_experts_read_the_stream_but_do_not_count_as_writing_it(usual, expected):
    weights = text_weights(config_35b(1) | {"num_experts": 2})
    writers = [weight.name for weight in weights if writes_residual(weight)]
    assert writers == ["text/layers/0/gdn/output", "text/layers/0/moe/shared/down"]
    found = column_importance(weights, dict.fromkeys(writers, np.array([usual, usual, 0, 9, usual], np.float32)))
    readers = (f"moe/{expert}/{role}" for expert in ("experts/0", "experts/1", "shared") for role in ("gate", "up"))
    assert {name: each.tolist() for name, each in found.items()} == {
        f"text/layers/0/{reader}": [1, 1, 1, expected, 1] for reader in readers
    }
