"""GGUF vocabularies as tokenizers. The optional tests need llama.cpp, and Tekken's `mistral-common` and `tiktoken`."""

import json
import os
import subprocess
from pathlib import Path

import gguf
import pytest
import tokenizers

from ninfer_cli.artifact.gguf.header import parse_header
from ninfer_cli.artifact.gguf.text import CONTROL
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.artifact.gguf.models import finish
from tests.support import real_text
from tests.support.real_text import TEXTS, gguf_vocabulary, resources_of


def small(pre, *words):
    """The bytes, `words`, which no merges lead to, and BOS."""
    ranks = {data: rank for rank, data in enumerate([*(bytes([byte]) for byte in range(256)), *map(str.encode, words)])}
    metadata = gguf_vocabulary(pre, ranks, after=[("<s>", CONTROL)])
    return resources_of(metadata | {"tokenizer.ggml.merges": ["x y"], "tokenizer.ggml.bos_token_id": len(ranks)})


@pytest.mark.parametrize("pre", ["tekken", "pixtral"])
def test_tekken_splits_at_case_and_digits_and_keeps_whole_words(pre):
    words = ["camel", "Case", " HTTPServer", " été", "École", "'ll", "1", "2", ";\n/", "xy"]
    tokenizer = Tokenizer(small(pre, *(word for word in words if len(word) > 1)).get)
    assert [tokenizer.decode([token_id]) for token_id in tokenizer.encode("".join(words))] == words


@pytest.mark.parametrize(("pre", "starts"), [("tekken", True), ("llama-bpe", True), ("qwen2", False)])
def test_which_vocabularies_start_a_text_with_bos(pre, starts):
    assert Tokenizer(small(pre, "xy").get).start_id == (257 if starts else None)


def test_sentencepiece_has_llama_cpps_default_ids():
    own = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", "a"], "token_type": [2, 3, 3, 1], "scores": [0.0] * 4}
    tokenizer = Tokenizer(resources_of({f"tokenizer.ggml.{key}": value for key, value in own.items()}).get)
    assert (tokenizer.start_id, tokenizer.stop_ids) == (1, {2})


def test_a_tokenizer_json_may_ask_for_bos_in_its_post_processor():
    inner = tokenizers.Tokenizer.from_buffer(small("llama-bpe", "xy")["tokenizer.json"])
    files = {"tokenizer_config.json": b'{"bos_token": "<s>"}', "tokenizer.json": inner.to_str().encode()}
    assert Tokenizer(files.get).start_id is None
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    tokenizer = Tokenizer((files | {"tokenizer.json": inner.to_str().encode()}).get)
    assert (tokenizer.start_id, tokenizer.encode("xy")) == (257, [256])


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "qwen2", "qwen35"])
def test_the_ids_that_llama_cpp_expects(name):
    path = real_text.llama_cpp_models() / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(resources_of(parse_header(path.read_bytes()).metadata).get)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40
    assert tokenizer.encode_many(texts) == expected


@pytest.fixture(scope="module")
def nemo():
    return real_text.tekken_vocabulary(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])


@pytest.mark.slow
def test_tekken_gives_the_ids_of_mistrals_tokenizer(nemo):
    pattern, specials, ranks = real_text.tekken()
    theirs = pytest.importorskip("tiktoken").Encoding(
        "tekken", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
    )
    tokenizer = Tokenizer(resources_of(nemo).get)
    for text in (*TEXTS, "étéÉcole ПриветМир ǅa"):
        assert tokenizer.encode(text) == [specials + rank for rank in theirs.encode(text)]
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.llama_cpp
def test_tekken_gives_the_ids_of_llama_cpp(nemo, tmp_path):
    programs = Path(os.environ.get("LLAMA_CPP_BIN") or pytest.skip("LLAMA_CPP_BIN is not set"))
    writer, text = gguf.GGUFWriter(tmp_path / "nemo.gguf", "llama"), f"[INST]{' '.join(TEXTS)}[/INST]."
    text = text.replace("हिन्दी", "")  # Some builds, such as 9222, split words at combining marks.
    for key, value in nemo.items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    path = finish(writer)
    (tmp_path / "text.txt").write_bytes(text.encode())
    command = programs / "llama-tokenize", "-m", path, "-f", tmp_path / "text.txt", "--ids", "--no-escape"
    theirs = json.loads(subprocess.run([*command, "--log-disable"], capture_output=True, check=True).stdout)
    tokenizer = Tokenizer(resources_of(parse_header(path.read_bytes()).metadata).get)
    assert [tokenizer.start_id, *tokenizer.encode(text)] == theirs
