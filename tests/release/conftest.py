import os
import tempfile

import pytest

from ninfer_cli.artifact.synthetic import random_artifact
from ninfer_cli.artifact.writer import write_artifact
from tests.golden.models import CONFIGS, MOE_CONFIG

SIZES = {"vocab_size": 512, "max_position_embeddings": 262_144, "num_key_value_heads": 1, "tie_word_embeddings": False}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with tiny models that have the names and the components of the official ones."""
    folder = tmp_path_factory.mktemp("models")
    for name, config, drafters in (
        ("qwen3_8_27b", CONFIGS["qwen35"], ("mtp", "dflash2")),
        ("qwen3_6_35b_a3b", MOE_CONFIG, ("mtp", "dflash")),
    ):
        write_artifact(random_artifact(config | SIZES, drafters=drafters, vision=True), folder / f"{name}.ninfer")
    write_artifact(random_artifact(CONFIGS["qwen35"] | SIZES, drafters=("dflash2",)), folder / "blind.ninfer")
    return folder


@pytest.fixture(autouse=True)
def _own_surroundings(monkeypatch, tmp_path, models):
    for name in [name for name in os.environ if name.startswith("NINFER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NINFER_MODEL_DIR", str(models))
    for name in ("XDG_CACHE_HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
