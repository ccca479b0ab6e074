"""What Ollama's routes say about models, and `keep_alive`."""

import math
import os
import random
from datetime import UTC, datetime

import ollama
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.server.api.ollama.descriptions import show_body, tags_entry
from ninfer_cli.server.api.ollama.keep_alive import parse_keep_alive
from ninfer_cli.server.http.errors import ApiError
from tests.server.support.model_file import model  # noqa: F401
from tests.server.support.ollama_client import ollama_of


def test_the_client_lists_and_shows_the_served_model(server):
    client = ollama_of(server)
    [listed], [running], shown = client.list().models, client.ps().models, client.show("any")
    meta = server.http.get("/v1/models").json()["data"][0]["meta"]
    assert (listed.model, listed.size, listed.details.quantization_level) == ("tiny", meta["size"], "BF16")
    assert (running.digest, running.details, shown.details) == (listed.digest, listed.details, listed.details)
    assert running.expires_at.year > datetime.now(UTC).year + 90
    assert running.size == running.size_vram > 0
    assert running.context_length == shown.modelinfo["qwen35.context_length"] == 4096
    assert (shown.modelinfo["general.architecture"], shown.capabilities) == (
        "qwen35",
        ["completion", "tools", "thinking"],
    )
    assert shown.parameters.splitlines()[-1].split() == ["num_ctx", "4096"]
    assert server.http.get("/api/version").json()["version"].count(".") == 2


def test_a_file_is_described_without_loading_it(model, tmp_path):  # noqa: F811
    with Artifact.open(model) as artifact:
        os.utime(model, (0, 86_400))
        before = ollama.ListResponse.Model(**tags_entry(artifact, "mine"))
        (template := tmp_path / "mine.jinja").write_text("Q: {{ messages[-1].content }}")
        shown = ollama.ShowResponse(**show_body(artifact, Frontend.of(artifact, template, RuntimeOptions.of()), {}))
        os.utime(model)
        assert tags_entry(artifact, "mine")["digest"] != before.digest
    assert (before.model, before.modified_at) == ("mine", datetime(1970, 1, 2, tzinfo=UTC))
    assert (before.details.format, before.details.family) == ("ninfer", "llama")
    assert (shown.modelinfo["llama.context_length"], "num_ctx" in shown.parameters) == (65_536, False)
    assert shown.template == template.read_text()


def test_the_store_s_routes_say_what_to_do_instead(server):
    client = ollama_of(server)
    for ask, advice in (client.pull, "ninfer pull"), (client.delete, "ninfer rm"), (client.create, "ninfer convert"):
        with pytest.raises(ollama.ResponseError, match=f"does not manage Ollama's models; .*{advice}") as refused:
            ask("any")
        assert refused.value.status_code == 501


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(None, None), ("", None), (0, 0), ("0", 0), ("-0s", 0), (1.5, 1.5), ("300", 300), (".5h", 1800), ("250ms", 0.25)]
    + [(value, math.inf) for value in (-1, "-1", "-1m", 10**400, "2562047h47m16.854775807s")],
)
def test_keep_alive(value, seconds):
    assert parse_keep_alive(value) == seconds


def test_keep_alive_adds_its_terms():
    luck = random.Random(0)
    for _ in range(200):
        hours, minutes, seconds, milliseconds = (luck.randrange(1000) for _ in range(4))
        expected = 3600 * hours + 60 * minutes + seconds + milliseconds / 1000
        assert parse_keep_alive(f"{hours}h{minutes}m{seconds}s{milliseconds}ms") == pytest.approx(expected)


@pytest.mark.parametrize("value", ["1d", "m", "5 m", "1m5", "nan", "--1s", "\u0663s", "1s" * 33, True, [], {}])
def test_a_bad_keep_alive_is_refused(value):
    with pytest.raises(ApiError, match="keep_alive must be"):
        parse_keep_alive(value)
