"""Embedding models, from a folder, from the Hub and in GGUF."""

import json

import numpy as np
import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families import text_weights
from ninfer_cli.artifact.hub.resolve import resolve
from ninfer_cli.artifact.pooling import Pooling
from ninfer_cli.base.errors import NinferError
from tests.artifact.gguf.models import write_gguf
from tests.artifact.tools import edit_directory
from tests.support import mock_hub
from tests.support.checkpoints import LLAMA, write_checkpoint
from tests.support.embedders import END_ID, modules, write_embedder

POOLING, MODEL, TRANSFORMER = "1_Pooling/config.json", "config_sentence_transformers.json", "sentence_bert_config.json"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub.as_the_hub(monkeypatch, tmp_path) as hub:
        yield hub


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("NINFER_MODEL_DIR", str(tmp_path / "models"))
    return tmp_path / "embedder"


def pooling_of(model):
    with Artifact.open(resolve(f"{model}:bf16")) as artifact:
        return artifact.pooling


@pytest.mark.parametrize("architecture", ["Qwen3Model", "Qwen3ForCausalLM"])
def test_a_checkpoint_without_prefix_or_head_converts(folder, architecture):
    tensors = write_embedder(folder, config={"architectures": [architecture]})
    with Artifact.open(resolve(f"{folder}:bf16")) as artifact:
        assert artifact.pooling == Pooling("last", True, 512, (), (END_ID,), "")
        assert artifact.config()["tie_word_embeddings"]
        for weight in text_weights(artifact.config())[:-1]:
            assert np.array_equal(artifact.parameter(weight.name, weight.shape).decode(), tensors[weight.source.name])


def test_the_hub_gives_the_modules_too(hub, folder):
    write_embedder(folder, "mean", normalise=False, prompt="Q: ", files={TRANSFORMER: {"max_seq_length": 40}})
    hub.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
    assert pooling_of(mock_hub.REPOSITORY) == Pooling("mean", False, 40, (), (END_ID,), "Q: ")


def test_a_folder_is_converted_again_when_its_pooling_changes(folder):
    write_embedder(folder, "first")
    assert pooling_of(folder).mode == "first"
    (folder / POOLING).write_text(json.dumps({"pooling_mode": "lasttoken"}))
    assert pooling_of(folder).mode == "last"


def test_a_generator_and_a_reranker_have_no_pooling(folder):
    write_checkpoint(folder, LLAMA)
    assert pooling_of(folder) is None
    (folder / "modules.json").write_text(json.dumps(modules("LogitScore")))
    (folder / MODEL).write_text(json.dumps({"model_type": "CrossEncoder"}))
    assert pooling_of(folder) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"files": {"modules.json": modules("Pooling", "Dense", "Normalize")}}, "models.Dense"),
        ({"files": {"modules.json": modules()}}, "no Pooling"),
        ({"files": {"modules.json": None}}, "as a Qwen3Model it has no output head"),
        ({"files": {"modules.json": [*modules(), modules("Pooling")[1] | {"path": "../x"}]}}, "bare file name"),
        ({"files": {POOLING: None}}, "has no config.json"),
        ({"files": {POOLING: {"pooling_mode_weightedmean_tokens": True}}}, "mode ['weightedmean']"),
        ({"files": {POOLING: {"pooling_mode": ["mean", "cls"]}}}, "mode ['mean', 'cls']"),
        ({"files": {POOLING: {"include_prompt": False}}, "prompt": "Q: "}, "include_prompt"),
        ({"files": {MODEL: {"default_prompt_name": "query"}}}, "one of its prompts"),
        ({"files": {MODEL: {"truncate_dim": 64}}}, "truncate_dim = 64"),
        ({"files": {MODEL: {"model_type": "SparseEncoder"}}}, "SparseEncoder"),
        ({"files": {TRANSFORMER: {"do_lower_case": True}}}, "do_lower_case"),
        ({"files": {TRANSFORMER: {"modality_config": {"text": {}, "message": {}}}}}, "a chat template"),
        ({"config": {"architectures": ["BertModel"]}}, "the architecture 'BertModel'"),
        ({"config": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        ({"config": {"auto_map": {"AutoModel": "modeling.Qwen3Model"}}}, "auto_map"),
    ],
)
def test_what_would_give_other_vectors_is_refused_by_name(folder, changes, message):
    write_embedder(folder, **changes)
    with pytest.raises(NinferError) as refusal:
        pooling_of(folder)
    assert message in str(refusal.value)


def test_a_stored_id_outside_the_vocabulary_is_refused(folder):
    write_embedder(folder)
    path = resolve(f"{folder}:bf16")
    edit_directory(path, lambda found: found["components"]["text"]["config"]["pooling"].update(suffix_ids=[320]))
    with Artifact.open(path) as artifact, pytest.raises(NinferError, match=r"is corrupt.*suffix_ids"):
        _ = artifact.pooling


@pytest.mark.parametrize(
    ("kind", "bos", "eos", "expected"),
    [
        (None, True, True, None),
        (0, False, True, None),
        (1, True, False, Pooling("mean", True, 512, (7,), ())),
        (2, False, False, Pooling("first", True, 512)),
        (3, None, True, Pooling("last", True, 512, (), (END_ID,))),
    ],
)
def test_gguf_states_the_pooling_and_the_added_tokens(tmp_path, kind, bos, eos, expected):
    tokens = {"add_bos_token": bos, "add_eos_token": eos, "bos_token_id": 7, "eos_token_id": END_ID}
    metadata = {"llama.pooling_type": kind} | {f"tokenizer.ggml.{key}": value for key, value in tokens.items()}
    with Artifact.open(write_gguf(tmp_path / "model.gguf", "llama", metadata)) as artifact:
        assert artifact.pooling == expected


def test_a_gguf_reranker_is_refused_by_name(tmp_path):
    with pytest.raises(NinferError, match="a reranker's classifier"):
        Artifact.open(write_gguf(tmp_path / "model.gguf", "llama", {"llama.pooling_type": 4}))
