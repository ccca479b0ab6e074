"""The far families' synthetic models have the published sizes, and their work is counted as they cache it."""

import pytest

from ninfer_cli.artifact.gguf.config import gguf_config, own_settings
from ninfer_cli.artifact.gguf.header import parse_header
from ninfer_cli.artifact.summary import summarise
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.artifact.synthetic.far_families import config_gemma4_26b
from ninfer_cli.evaluate.bench.roofline import count_work
from tests.support.real_text import llama_cpp_models


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "billions", "active", "token_bytes", "window_bytes"),
    [
        ("gemma4-31b-gguf", 30.7, 29.3, 10 * 4 * 512 * 4, 50 * 1024 * 16 * 256 * 4),
        ("gemma4-26b-a4b-gguf", 25.2, 3.1, 5 * 2 * 512 * 4, 25 * 1024 * 8 * 256 * 4),
        ("gpt-oss-20b-gguf", 20.9, 3.0, 12 * 8 * 64 * 4, 12 * 128 * 8 * 64 * 4),
        ("glm47-flash-gguf", 29.9, 3.3, 47 * 576 * 2, 0),
    ],
)
def test_sizes_and_work(name, billions, active, token_bytes, window_bytes):
    """`active` leaves out the embedding and the head."""
    artifact = synthetic_artifact(name)
    work = count_work(artifact)
    assert round(summarise(artifact)["components"]["text"]["values"] / 1e9, 1) == billions
    assert round(work.prompt_flops / 2e9, 1) == active
    assert work.step_bytes(1, 5000) - work.step_bytes(1, 0) == pytest.approx(5000 * token_bytes + window_bytes)


@pytest.mark.llama_cpp
def test_the_real_metadata_of_gemmas_26b_gives_its_config():
    metadata = parse_header((llama_cpp_models() / "ggml-vocab-gemma-4.gguf").read_bytes()).metadata
    own = own_settings(metadata) | {"rope.factors": [1.0] * 64 + [1e30] * 192}
    assert gguf_config(own, 262_144, ()) == config_gemma4_26b()
