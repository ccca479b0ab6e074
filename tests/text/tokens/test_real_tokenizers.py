"""The `tokenizer.json` that transformers writes for each near family, against transformers' own ids.

Mistral's vocabularies come from the package `mistral-common`, and need its dependencies and `protobuf`.
"""

import shutil

import pytest

from ninfer_cli.text.tokens.segments import SegmentCache
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.support.real_text import TEXTS, llama_cpp_models, package_folder

TURNS = "<s>[INST] Hi[/INST][TOOL_CALLS] [{}]</s>[INST]a [/INST]<|eot_id|>\n<|im_start|> b"


def assert_same_ids(theirs, folder):
    theirs.save_pretrained(folder)
    ours = Tokenizer({path.name: path.read_bytes() for path in folder.iterdir()}.get)
    for text in (*TEXTS, TURNS):
        assert ours.encode(text) == SegmentCache(ours).encode(text) == theirs.encode(text, add_special_tokens=False)
    assert [ours.decode(ours.encode(text)) for text in TEXTS] == TEXTS


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", ["llama-bpe", "qwen2"])
def test_llama_and_qwen(name, tmp_path):
    load = pytest.importorskip("transformers").AutoTokenizer.from_pretrained
    assert_same_ids(load(llama_cpp_models(), gguf_file=f"ggml-vocab-{name}.gguf"), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "source", "name"),
    [
        ("LlamaTokenizer", "mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model"),
        ("TokenizersBackend", "tekken_240718.json", "tekken.json"),
    ],
)
def test_mistral(kind, source, name, tmp_path):
    shutil.copy(package_folder("mistral_common") / "data" / source, tmp_path / name)
    pytest.importorskip("google.protobuf")
    assert_same_ids(getattr(pytest.importorskip("transformers"), kind).from_pretrained(tmp_path), tmp_path / "saved")
