"""`ninfer inspect`."""

import json

from tests.artifact.tools import CONFIG, edit_directory, write_model
from tests.support.fixtures import upstream


def test_json(ninfer, tmp_path):
    summary = json.loads(ninfer.succeeds("inspect", write_model(tmp_path / "model.ninfer"), "--json"))
    text = summary["components"]["text"]
    assert (summary["name"], summary["version"], text["config"]) == ("random", 3, CONFIG)
    assert summary["schema_version"] == 1
    formats = {entry["format"]: entry for entry in summary["formats"]}
    assert set(formats) == {"q4_g64_fp16", "q5_g64_fp16", "q8_g32_fp16", "bf16", "fp32"}
    assert formats["q8_g32_fp16"]["values"] == 2 * 320 * 128
    assert sum(entry["bytes"] for entry in formats.values()) == text["bytes"]


def test_a_file_that_cannot_run_is_still_described(ninfer, tmp_path):
    def spoil(directory):
        directory["objects"][-1]["format"] = "t2\x1b[2J"
        directory["uses"][-1]["auxiliaries"] = {
            role: {"object": "weight/000001"} for role in ("novel", "input_columns")
        }
        directory["files"].append({"path": "rest", "payload_bytes": 1234})

    edit_directory(write_model(tmp_path / "model.ninfer"), spoil)
    lines = [" ".join(line.split()) for line in ninfer.succeeds("inspect", tmp_path / "model.ninfer").splitlines()]
    assert "'t2\\x1b[2J' 1 40,960 43,520 not supported" in lines
    assert "novel not supported" in lines
    assert "input_columns" in lines
    assert "rest 1,234 missing" in lines
    assert "layer_types 1 linear_attention, 1 full_attention" in lines


def test_an_upstream_file(ninfer):
    summary = json.loads(ninfer.succeeds("inspect", upstream("tiny-sharded")[0], "--json"))
    assert list(summary["components"]) == ["text", "vision"]
    assert [file["present"] for file in summary["files"]] == [True] * 3


def test_what_is_no_model(ninfer, tmp_path):
    (tmp_path / "notes.txt").write_text("Not a model at all")
    assert "is not a .ninfer model" in ninfer.fails("inspect", tmp_path / "notes.txt")
    assert "is a folder" in ninfer.fails("inspect", tmp_path)
    assert "smollm2-135m" in ninfer.fails("inspect", tmp_path / "absent.ninfer")


def test_long_text_is_whole_and_literal_and_pads_no_other_row(ninfer, tmp_path):
    key, value = "[bold]" + "k" * 300, "[/] :smile: " * 50 + "end"
    provenance = {key: value, "short": "x"}
    edit_directory(write_model(tmp_path / "model.ninfer"), lambda directory: directory.update(provenance=provenance))
    lines = ninfer.succeeds("inspect", tmp_path / "model.ninfer").splitlines()
    assert lines[-2:] == [f"{key}  {value}", f"{'short':<60}  x"]
