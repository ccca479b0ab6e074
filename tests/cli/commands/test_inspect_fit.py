"""`ninfer inspect` on whether a model fits, for this card or a stated one, and before a download."""

import hashlib
import json
from contextlib import closing

import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hub.catalogue import Published
from ninfer_cli.artifact.synthetic import SYNTHETIC, synthetic_artifact
from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.base.memory import GIB
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.ops.cuda.weights.loader import WeightLoader
from tests.engine.load.host import Host
from tests.golden.models import CONFIGS
from tests.gpu.machine import remove_driver
from tests.support.mock_hub import COMMIT, REPOSITORY, as_the_hub
from tests.support.random_models import random_artifact


@pytest.fixture
def whole(monkeypatch, model):
    """Gives a path that opens as a whole synthetic model."""

    def path_of(name, **sizes):
        monkeypatch.setattr(Artifact, "open", lambda path, mmproj: synthetic_artifact(name, **sizes))
        return model

    return path_of


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_the_35b_on_a_stated_card(ninfer, whole):
    lines = lines_of(ninfer.succeeds("inspect", whole("qwen36-35b-a3b"), "--gpu-gib", "8"))
    assert lines[lines.index("On a card of 8 GiB GiB") + 1 :] == [
        "GPU: weights 2.2",
        "GPU: 18% of the experts, cached 3.1",
        "GPU: KV cache, for a context of 33,728 tokens 0.6",
        "GPU: state and scratch 0.8",
        "GPU: left free 0.5",
        "Host: experts 17.3",
        "Host: embedding 0.5",
        "Host: in all 17.8",
        "",
        "It would be decoding without drafts; --spec ngram would take memory from the context or the weights.",
        "",
        "Decode is at most, tok/s Memory at 250 GB/s Memory at 500 GB/s Memory at 1,000 GB/s",
        "Link at 12.5 GB/s 26.3 26.3 26.3",
        "Link at 25 GB/s 52.6 52.6 52.6",
        "Link at 50 GB/s 94.5 105.1 105.1",
        "That is if experts are chosen evenly. Real text favours some, and so misses the cache less.",
    ]


def test_the_27b_on_cards_where_it_streams_fits_and_is_refused(ninfer, whole):
    def fit(*flags):
        return json.loads(ninfer.succeeds("inspect", whole("qwen38-27b"), "--json", *flags))["fit"]

    small, large = fit("--gpu-gib", "12"), fit("--gpu-gib", "24", "--kv-dtype", "rk4v4")
    assert small["link_bytes_per_token"] == small["offloaded"]["streamed"] > 6 * GIB
    assert small["bounds"][-1]["tokens_per_second"] == pytest.approx(50e9 / small["link_bytes_per_token"])
    assert small["advice"].endswith("such as this model as IQ2_M or bonsai2-27b")
    assert (large["host"], large["context"], large["bounds"][0]["link_bytes_per_second"]) == (0, 262_144, None)
    assert large["bounds"][-1]["tokens_per_second"] == pytest.approx(1000 / 16.05, rel=0.01)
    assert fit("--gpu-gib", "1")["refusal"].startswith("not enough GPU memory")


@pytest.mark.slow
def test_on_this_card_it_foresees_the_start(ninfer, whole, monkeypatch):
    host = Host(driver_free=int(11.2 * GIB)).install(monkeypatch)
    fit = json.loads(ninfer.succeeds("inspect", whole("qwen38-27b"), "--json"))["fit"]
    assert host.pinned < GIB
    assert [bound["memory_bytes_per_second"] for bound in fit["bounds"]] == [pytest.approx(288e9, rel=1e-3)]
    monkeypatch.setattr(WeightLoader, "run", lambda *arguments: None)
    options = RuntimeOptions.of(backend="cuda", device_profile="off")
    with closing(Runtime(synthetic_artifact("qwen38-27b"), options, 248_077)) as runtime:
        assert (fit["context"], fit["offloaded"]) == (runtime.max_context, vars(runtime.offloaded))
    host.available = 4 * GIB
    assert "It would not start: not enough host memory" in ninfer.succeeds("inspect", whole("qwen38-27b"))


def test_without_a_gpu_or_a_size_there_is_no_forecast(ninfer, model, monkeypatch):
    remove_driver(monkeypatch)
    assert json.loads(ninfer.succeeds("inspect", model, "--json"))["fit"] is None


@pytest.mark.parametrize("size", ["0", "-1", "nan", "inf"])
def test_a_size_that_no_card_has(ninfer, model, size):
    assert "--gpu-gib takes a number above 0" in ninfer.fails("inspect", model, "--gpu-gib", size)


@pytest.fixture
def listed(monkeypatch, tmp_path):
    """The Hub, with a listed model that has rotations and a drafter with token ids."""
    config = CONFIGS["qwen35"] | {"vocab_size": 2048, "hidden_size": 1024, "intermediate_size": 1024}
    config["linear_num_value_heads"] = 8
    artifact = random_artifact(config, SYNTHETIC["bonsai2-27b"].recipe, drafters=("mtp",), transforms=True)
    write_artifact(artifact, tmp_path / "source.ninfer")
    data = (tmp_path / "source.ninfer").read_bytes()
    entry = Published(REPOSITORY, COMMIT, "big.ninfer", len(data), hashlib.sha256(data).hexdigest())
    monkeypatch.setattr("ninfer_cli.artifact.hub.catalogue.catalogue", lambda: {"big": entry})
    with as_the_hub(monkeypatch, tmp_path) as hub:
        hub.files["big.ninfer"] = data
        yield hub


def test_a_listed_model_is_described_before_its_download_as_it_is_after(ninfer, listed, tmp_path):
    command = ("inspect", "big", "--json", "--gpu-gib", "8", "--spec", "mtp")
    listed.faults = [503, ("cut", 3)]
    before = json.loads(ninfer.succeeds(*command))
    assert listed.sent_bytes < len(listed.files["big.ninfer"]) / 50
    assert not (tmp_path / "models").exists()
    ninfer.succeeds("download", "big")
    assert (before["downloaded"], before["fit"]["context"], before["auxiliaries"]) == (False, 4096, ["hadamard_signs"])
    assert json.loads(ninfer.succeeds(*command)) == before | {"downloaded": True}


def test_a_server_that_ignores_ranges_is_not_made_to_send_the_model(ninfer, listed):
    listed.faults = ["ignore range"]
    assert "gives no ranges" in ninfer.fails("inspect", "big")
