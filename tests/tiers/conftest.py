import pytest

from ninfer_cli.artifact.synthetic import random_artifact
from ninfer_cli.artifact.writer import write_artifact
from tests.artifact.tools import Terminal
from tests.golden.models import CONFIGS


@pytest.fixture(autouse=True)
def own_settings(request, monkeypatch, tmp_path):
    """Tests without a GPU choose their own tiers, and keep out of the user's caches."""
    if request.node.get_closest_marker("gpu"):
        return
    for variable in ("NINFER_TIER", "NINFER_PDL", "NINFER_DEVICE_PROFILES"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("NINFER_KERNEL_CACHE", str(tmp_path / "kernels"))


@pytest.fixture
def ninfer(monkeypatch, capsys):
    return Terminal(monkeypatch, capsys)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A file with a tokenizer, random weights, and shapes that the kernels take."""
    path = tmp_path_factory.mktemp("tiers") / "model.ninfer"
    write_artifact(random_artifact({**CONFIGS["qwen35"], "vocab_size": 512}), path)
    return path
