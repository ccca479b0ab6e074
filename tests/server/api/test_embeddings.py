"""Embeddings of a tiny random Qwen3, through the official clients."""

from contextlib import closing, contextmanager

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hub.resolve import resolve
from ninfer_cli.server.api import embeddings
from tests.server.support.ollama_client import ollama_of
from tests.server.support.openai_client import client_of, post, refusal
from tests.server.support.served import GENERATING, Served
from tests.support.backends import EMULATOR, GPU, REFERENCE
from tests.support.embedders import END_ID, write_embedder

PATH = "/v1/embeddings"
TEXTS = ["A cat.", "Köln am Rhein \N{CAT}", " spaces around \n", "", "many words " * 27, "a <|im_end|> b"]
"""The longest takes two prefill chunks."""
LONG = "0123456789" * 60
"""It is past the model's 512 tokens."""


@contextmanager
def serving(folder, kind=REFERENCE):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NINFER_MODEL_DIR", str(folder.parent / "models"))
        path = resolve(f"{folder}:bf16")
    with Artifact.open(path) as artifact, closing(Served(1024, artifact=artifact, make_backend=kind.make)) as served:
        yield served


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    write_embedder(folder := tmp_path_factory.mktemp("embeddings") / "embedder")
    with serving(folder) as served:
        yield served


def embed(served, given, **body):
    return np.array([entry["embedding"] for entry in post(served, PATH, input=given, **body).json()["data"]])


def assert_close(actual, expected, limit=1e-5):
    assert np.shape(actual) == np.shape(expected)
    assert np.abs(np.subtract(actual, expected)).max() <= limit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "options"), [("last", {}), ("mean", {"normalise": False, "prompt": "Query: "}), ("first", {})]
)
def test_vectors_are_those_of_sentence_transformers(tmp_path, mode, options):
    library = pytest.importorskip("sentence_transformers")
    write_embedder(folder := tmp_path / "embedder", mode, **options)
    model = library.SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": "float32"})
    expected = [model.encode(text) for text in [*TEXTS, LONG]]
    with serving(folder) as served:
        assert_close(embed(served, [*TEXTS, LONG], truncate=True), expected)


@pytest.mark.parametrize(
    "kind",
    [pytest.param(EMULATOR, marks=pytest.mark.slow), pytest.param(GPU, marks=pytest.mark.gpu)],
    ids=["emulator", "gpu"],
)
def test_the_kernels_give_the_references_vectors(tmp_path, kind):
    write_embedder(folder := tmp_path / "embedder", "mean")
    with serving(folder) as reference, serving(folder, kind) as served:
        assert np.linalg.norm(embed(served, TEXTS[:2]) - embed(reference, TEXTS[:2]), axis=1).max() <= 0.03


def test_the_last_tokens_state_is_what_the_head_multiplies(embedder):
    ids = [*embedder.tokenizer.encode(TEXTS[0]), END_ID]
    head = embedder.server.readiness.serving.loaded.artifact.parameter("text/token_embedding", (320, 128)).decode()
    state = np.linalg.lstsq(head, embedder.runtime.logits(ids)[-1])[0]
    for given in (TEXTS[0], ids, [ids]):
        assert_close(embed(embedder, given), [state / np.linalg.norm(state)])


def test_every_client_gets_the_same_vectors_alone_or_in_a_batch(embedder):
    expected = np.concatenate([embed(embedder, text) for text in TEXTS])
    reply = client_of(embedder).embeddings.create(model="any", input=TEXTS)  # It asks for base64.
    assert [entry.index for entry in reply.data] == list(range(len(TEXTS)))
    assert reply.usage.prompt_tokens == sum(len(embedder.tokenizer.encode(text)) + 1 for text in TEXTS)
    assert_close([entry.embedding for entry in reply.data], expected)
    assert_close(ollama_of(embedder).embed("any", TEXTS).embeddings, expected)
    assert_close(ollama_of(embedder).embeddings("any", TEXTS[1]).embedding, expected[1])
    assert_close(post(embedder, "/embedding", content=TEXTS[1]).json()[0]["embedding"], expected[1:2])
    assert ollama_of(embedder).embed("any", "").embeddings == []


def test_fewer_dimensions_are_the_first_ones_scaled_again(embedder):
    cut = embed(embedder, TEXTS[:2])[:, :32]
    assert_close(embed(embedder, TEXTS[:2], dimensions=32), cut / np.linalg.norm(cut, axis=1, keepdims=True))


def test_a_long_input_is_cut_only_if_the_request_or_its_protocol_says_so(embedder):
    error = refusal(embedder, PATH, input=["a", LONG])
    assert (error["param"], error["code"]) == ("input[1]", "context_length_exceeded")
    expected = embed(embedder, [*embedder.tokenizer.encode(LONG)[:511], END_ID])
    assert_close(ollama_of(embedder).embed("any", LONG * 1000).embeddings, expected)
    assert embedder.http.post("/api/embed", json={"input": LONG, "truncate": False}).status_code == 400


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": [[]]}, "input[0]"),
        ({"input": [1, "a"]}, "input"),
        ({"input": ["a", 1]}, "input"),
        ({"input": [[1, True]]}, "input"),
        ({"input": [[1], [-1]]}, "input[1]"),
        ({"input": ["a"] * (embeddings.MAX_INPUTS + 1)}, "input"),
        ({"input": ["abc"] * 40}, "input"),
        ({"input": "a", "dimensions": 129}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "embd_normalize": -1}, "embd_normalize"),
    ],
)
def test_bad_input_is_refused_by_name(embedder, monkeypatch, body, param):
    monkeypatch.setattr(embeddings, "MAX_TOKENS", 50)
    assert refusal(embedder, PATH, **body)["param"] == param


@pytest.mark.parametrize("path", [PATH, "/embedding", "/api/embed"])
def test_a_model_that_is_no_embedder_says_so(server, path):
    response = server.http.post(path, json={"input": "a"})
    assert response.status_code == 501
    assert "is no embedding model" in response.text


@pytest.mark.parametrize("path", GENERATING)
def test_an_embedder_writes_no_text(embedder, path):
    response = embedder.http.post(path, json=GENERATING[path]("Hello"))
    assert response.status_code == 400
    assert "this is an embedding model" in response.text


def test_an_embedder_describes_itself(embedder):
    shown, props = ollama_of(embedder).show("any"), embedder.http.get("/props").raise_for_status().json()
    assert (shown.capabilities, shown.parameters.split()) == (["embedding"], ["num_ctx", "1024"])
    assert props["default_generation_settings"] == {"n_ctx": 1024, "speculative": False, "params": {}}
    [model] = embedder.http.get("/v1/models").json()["data"]
    assert model["architecture"]["output_modalities"] == ["embeddings"]
