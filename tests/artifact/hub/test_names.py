"""Parsing the names of models, and sorting a repository's files into quants."""

import re
from urllib.parse import quote

import pytest
from huggingface_hub import hf_hub_url
from huggingface_hub.utils import validate_repo_id
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.artifact.hub.names import ModelName, hub_name
from ninfer_cli.artifact.hub.quants import SourceFile, quants_of, recipes_of, tagged
from ninfer_cli.base.errors import NinferError


@pytest.mark.parametrize(
    ("text", "revision", "tag"),
    [
        ("a/b", "main", None),
        ("a/b:Q4_K_M", "main", "Q4_K_M"),
        ("a/b:x-Q4_0.gguf", "main", "x-Q4_0.gguf"),
        ("a/b:Q8_0/x.gguf", "main", "Q8_0/x.gguf"),
        ("hf.co/a/b:latest", "main", None),
        ("huggingface.co/a/b:UD-IQ1_S", "main", "UD-IQ1_S"),
        ("https://huggingface.co/a/b/", "main", None),
        ("https://huggingface.co/a/b/tree/v2", "v2", None),
        ("https://huggingface.co/a/b/tree/main/Q8_0", "main", "Q8_0"),
        ("https://hf.co/a/b/blob/main/Q8/x%20y.gguf#top", "main", "Q8/x y.gguf"),
        ("https://huggingface.co/a/b/resolve/refs%2Fpr%2F3/x.gguf?download=true", "refs/pr/3", "x.gguf"),
        ("https://huggingface.co/a/b/blob/refs/pr/3/model.safetensors", "refs/pr/3", None),
    ],
)
def test_spellings(text, revision, tag):
    assert hub_name(text) == ModelName("a/b", revision, tag)


@pytest.mark.parametrize(
    "text",
    [
        *("", "b", "b:7b", "./b", "../b", "/a/b", "~/b", "a/b/", "a/b/c", "models/b.gguf", "a/b c", "a/b:\x1b"),
        *("hf.co/a", "hf.co/datasets/a/b", "hf.co/a/b/tree/..", "https://example.com/a/b", "hf.co/a/b/blob/x/%0A"),
    ],
)
def test_what_names_no_repository(text):
    assert hub_name(text) is None


@given(st.lists(st.sampled_from([*"/:.-?%# é", "a", "a/b", "hf.co/", "/tree/", "/blob/", "main", "%2F"])).map("".join))
def test_any_text_gives_nothing_or_an_id_that_the_official_client_takes(text):
    if name := hub_name(text):
        validate_repo_id(name.source)


@given(
    st.sampled_from(["main", "v1.0", "refs/pr/12", "c0ffee" * 6 + "abcd"]),
    st.lists(st.text("aZ9 _+é#?%:", min_size=1, max_size=4), min_size=1, max_size=3).map("/".join),
)
def test_the_official_clients_urls_are_read_back(revision, stem):
    url = hf_hub_url("a/b", f"{stem}.gguf", revision=revision, endpoint="https://huggingface.co")
    assert hub_name(url) == ModelName("a/b", revision, f"{stem}.gguf")
    assert hub_name(str(name := ModelName("a/b", revision, quote(stem, safe="")))) == name


def listed(*names):
    return [SourceFile(name, "", size, None) for size, name in enumerate(names, start=1)]


def files_of(tag, *names):
    return [file.name for file in tagged(quants_of(listed(*names)), ModelName("a/b", tag=tag)).files]


REPOSITORY = (
    *("README.md", "imatrix_unsloth.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf"),
    *("mtp-M-Q8_0.gguf", "mtp-M-Q4_0.gguf", "dflash-M-Q8_0.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf"),
    *("M-UD-Q4_K_XL.gguf", "M.f16.gguf", "M-Q6_K.gguf", "M-Q6_K_L.gguf", "M-MXFP4_MOE.gguf", "Q8_0/M-Q8_0.gguf"),
    *("BF16/M-BF16-00002-of-00002.gguf", "BF16/M-BF16-00001-of-00002.gguf", "M-Q2_K-00001-of-00002.gguf"),
)


def test_only_whole_models_are_quants():
    quants = {quant.tags[0]: quant.bits for quant in quants_of(listed(*REPOSITORY))}
    fours = dict.fromkeys(["Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "MXFP4_MOE"], 4)
    assert quants == fours | {"F16": 16, "Q6_K": 6, "Q6_K_L": 6, "Q8_0": 8, "BF16": 16}


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("q4_k_m", ["M-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("F16", ["M.f16.gguf"]),
        ("Q6_K", ["M-Q6_K.gguf"]),
        ("MXFP4_MOE", ["M-MXFP4_MOE.gguf"]),
        ("M-Q8_0.gguf", ["Q8_0/M-Q8_0.gguf"]),
        ("BF16/M-BF16-00002-of-00002.gguf", ["BF16/M-BF16-00001-of-00002.gguf", "BF16/M-BF16-00002-of-00002.gguf"]),
    ],
)
def test_tags(tag, expected):
    assert files_of(tag, *REPOSITORY) == expected


@pytest.mark.parametrize(
    ("tag", "words"),
    [("Q4", "choose one of Q4_K_M, UD"), ("Q2_K", "choose one of"), ("mmproj-F16.gguf", "a/b, with --vision")],
)
def test_tags_that_name_no_model(tag, words):
    with pytest.raises(NinferError, match=words):
        files_of(tag, *REPOSITORY)


def test_a_tag_that_two_models_have_names_neither():
    with pytest.raises(NinferError, match="choose one of small-Q4_0, large-Q4_0"):
        files_of("Q4_0", "small-Q4_0.gguf", "large-Q4_0.gguf")


def test_a_model_that_is_there_whole_and_split_is_taken_once():
    assert files_of("Q4_0", "m-q4_0-00001-of-00002.gguf", "m-q4_0-00002-of-00002.gguf", "m-q4_0.gguf") == [
        "m-q4_0.gguf"
    ]


def test_a_ninfer_file_comes_with_its_continuations():
    names = ["m.ninfer", "m.ninfer.part-0001", "m.ninfer.part-0002"]
    assert files_of("m", "other.ninfer.part-0001", *reversed(names)) == names


def test_each_quant_gets_the_sidecars_that_suit_it():
    def sidecars(*names):
        quants = quants_of(listed(*names))
        return {quant.tags[0]: [file.base_name for file in quant.sidecars.values()] for quant in quants}

    found = sidecars(*REPOSITORY)
    assert found["Q8_0"] == ["mmproj-BF16.gguf", "mtp-M-Q8_0.gguf"]
    assert found["Q4_K_M"] == ["mmproj-BF16.gguf", "mtp-M-Q4_0.gguf"]
    assert sidecars("a-4B-Q4_0.gguf", "a-9B-Q8_0.gguf", "a-4B.mmproj-f16.gguf", "mmproj-a-9B-Q8_0.gguf") == {
        "Q4_0": ["a-4B.mmproj-f16.gguf"],
        "Q8_0": ["mmproj-a-9B-Q8_0.gguf"],
    }
    assert sidecars("a/m-Q4_0.gguf", "b/mmproj.gguf", "MTP/mtp-m.gguf") == {"Q4_0": ["mtp-m.gguf"]}


def test_a_checkpoint_needs_a_config_and_weights_of_its_own():
    assert recipes_of(listed("config.json", "adapter_model.safetensors", "onnx/model.safetensors")) == []
    recipes = recipes_of(listed("config.json", "model.safetensors", "consolidated.safetensors", "README.md"))
    assert [quant.tags for quant in recipes] == [("q4",), ("groupwise-int",), ("q8",), ("bf16",)]
    assert [file.name for file in recipes[0].files] == ["config.json", "model.safetensors"]


PIECES = ["m", "M", "-", ".", "d/", "Q4_0", "UD-", "F16", "mmproj", "mtp-", "-00001-of-00002", "-00002-of-00002"]
FILE_NAMES = st.builds(
    "{}{}".format, st.lists(st.sampled_from(PIECES), max_size=4).map("".join), st.sampled_from([".gguf", ".ninfer"])
)


@given(st.sets(FILE_NAMES, max_size=8))
def test_in_any_repository_a_tag_names_one_quant_and_never_a_sidecar(names):
    quants = quants_of(listed(*sorted(names)))
    tags = [tag.lower() for quant in quants for tag in quant.tags]
    assert len(set(tags)) == len(tags)
    for quant in quants:
        assert tagged(quants, ModelName("a/b", tag=quant.tags[0])) == quant
        assert not any(re.match(r"(mtp-|.*mmproj).*\.gguf", file.base_name) for file in quant.files)
