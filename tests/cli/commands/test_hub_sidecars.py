"""A repository's drafter and tower, from the Hub to the answer."""

import json

from tests.artifact.gguf.models import vocabulary
from tests.artifact.gguf.sidecars import write_mmproj, write_mtp, write_trunk
from tests.support.mock_hub import REPOSITORY, as_the_hub


def test_fetched_sidecars_are_taken_as_the_models_own(ninfer, tmp_path, monkeypatch):
    words = vocabulary(320, vision=True)
    paths = {
        "Q4_0/tiny-Q4_0.gguf": write_trunk(tmp_path / "a.gguf", "qwen35", words),
        "tiny.mmproj-f16.gguf": write_mmproj(tmp_path / "b.gguf"),
        "MTP/mtp-tiny-Q8_0.gguf": write_mtp(tmp_path / "c.gguf", "qwen35", words),
    }
    with as_the_hub(monkeypatch, tmp_path) as hub:
        hub.files = {name: path.read_bytes() for name, path in paths.items()}
        run = REPOSITORY, "--backend", "cpu", "--prompt", "Hi", "--max-new", 8, "--greedy", "--no-thinking"
        plain = ninfer.succeeds(*run)
        assert ninfer.succeeds(*run, "--spec", "mtp", "--vision", "--vision-max-merged", 64) == plain
        assert set(json.loads(ninfer.succeeds("inspect", REPOSITORY, "--json"))["components"]) == {
            "text",
            "mtp",
            "vision",
        }
