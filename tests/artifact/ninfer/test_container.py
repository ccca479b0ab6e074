"""Reading and writing sound files."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.parameter import RowRun
from ninfer_cli.artifact.quant.quantise import encode
from ninfer_cli.base.errors import NinferError
from tests.artifact.tools import CONFIG, decode_all, edit_directory, write_model
from tests.support.random_models import random_artifact

GATE, UP, DOWN = (f"text/layers/0/mlp/{name}" for name in ("gate", "up", "down"))
SQUARE = 128, 128


@pytest.fixture
def path(tmp_path):
    return write_model(tmp_path / "model.ninfer")


@pytest.mark.parametrize("file_limit", [None, 50_000])
def test_a_written_model_reads_back(tmp_path, file_limit):
    original = random_artifact(CONFIG)
    with Artifact.open(write_model(tmp_path / "model.ninfer", file_limit=file_limit)) as artifact:
        assert (artifact.name, artifact.components, artifact.config()) == ("random", ("text",), CONFIG)
        assert artifact.resource("tokenizer.json") == original.resource("tokenizer.json")
        assert artifact.resource("something.json") is None
        assert GATE in artifact.directory.bindings
        assert "mtp/final_norm" not in artifact.directory.bindings
        expected = decode_all(original)
        assert all(np.array_equal(values, expected[name]) for name, values in decode_all(artifact).items())
    sizes = [file.stat().st_size for file in sorted(tmp_path.iterdir())]
    assert set(sizes[:-1]) == ({49_152} if file_limit else set())


@pytest.mark.parametrize("positional", [True, False])
def test_threads_read_rows_across_files(tmp_path, monkeypatch, positional):
    if not positional:
        monkeypatch.delattr(os, "preadv", raising=False)
    with Artifact.open(write_model(tmp_path / "model.ninfer", file_limit=16_384)) as artifact:
        parameter = artifact.parameter("text/layers/1/attention/gate", (512, 128))
        (run,) = parameter.row_runs()
        planes = encode(run.tensor.format, parameter.decode())

        def matches(first):
            out = bytearray(run.tensor.rows_bytes(301))
            offsets = run.tensor.read_rows(first, 301, out)
            assert offsets == (0, 19_456, 24_320)
            wanted = [plane[first : first + 301].tobytes() for plane in planes]
            return [out[at : at + len(plane)] for at, plane in zip(offsets, wanted, strict=True)] == wanted

        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(matches, range(200)))


def test_rows_outside_the_tensor_or_the_buffer_are_refused(path):
    with Artifact.open(path) as artifact:
        tensor = artifact.parameter(DOWN, SQUARE).parts[0].tensor
        with pytest.raises(ValueError, match="outside"):
            tensor.read_rows(127, 2, bytearray(4096))
        with pytest.raises(ValueError, match="need"):
            tensor.read_rows(0, 2, bytearray(tensor.rows_bytes(2) - 1))


def test_parts_may_cut_rows_and_mix_formats(path):
    def bind(directory):
        bindings = directory["bindings"]
        q4, q5, bf16 = (
            bindings[GATE]["parts"][0]["object"],
            bindings[DOWN]["object"],
            bindings["text/final_norm"]["object"],
        )
        ranges = (q5, [100, 300]), (bf16, [1, 8]), (q4, [127, 176])
        bindings["cut"] = {"parts": [{"object": id, "range": run} for id, run in ranges]}
        bindings["halves"] = {"parts": [{"object": q5, "range": run} for run in ([0, 77], [77, 128 * 128])]}

    edit_directory(path, bind)
    with Artifact.open(path) as artifact:
        flat = {name: values.ravel() for name, values in decode_all(artifact).items()}
        expected = np.concatenate([flat[DOWN][100:300], flat["text/final_norm"][1:8], flat[GATE][127:176]])
        cut = artifact.parameter("cut", (2, 128))
        assert np.array_equal(cut.decode().ravel(), expected)
        assert np.array_equal(cut.decode_rows(1, 1)[0], expected[128:])
        assert cut.row_runs() is None
        assert artifact.parameter("halves", SQUARE).parts == artifact.parameter(DOWN, SQUARE).parts
        assert artifact.parameter("halves", (256, 64)).row_runs() is None
        up = artifact.parameter(UP, SQUARE)
        assert up.row_runs() == (RowRun(artifact.parameter(GATE, SQUARE).parts[0].tensor, 128, 128),)


def test_decoding_in_blocks_gives_the_same_values(path, monkeypatch):
    with Artifact.open(path) as artifact:
        whole = artifact.parameter(UP, SQUARE).decode()
        monkeypatch.setattr("ninfer_cli.artifact.parameter.DECODE_BLOCK", 1000)
        assert np.array_equal(artifact.parameter(UP, SQUARE).decode(), whole)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left on device"), NinferError)],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, failure, raised):
    def progress(stage, done, total, unit):
        if done > total // 2:
            raise failure

    before = path.read_bytes()
    with pytest.raises(raised):
        write_model(path, progress=progress, file_limit=50_000)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_a_write_that_cannot_fit_is_refused_first(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(NinferError, match=r"needs [\d,]+ bytes, but .* has 1,000 free"):
        write_model(tmp_path / "new" / "model.ninfer")
    assert not list(tmp_path.iterdir())


def test_a_file_limit_below_the_directory_is_refused(tmp_path):
    with pytest.raises(NinferError, match="cannot hold the directory"):
        write_model(tmp_path / "model.ninfer", file_limit=8192)
