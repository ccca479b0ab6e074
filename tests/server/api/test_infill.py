import random
from contextlib import closing

import pytest

from ninfer_cli.artifact.gguf.text import Vocabulary
from ninfer_cli.server.api.completions.line_limits import LineLimits
from ninfer_cli.text.tokens.infill import File, Infill
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.server.support.coder import CODER_CONFIG, QWEN_INFILL, files_with
from tests.server.support.openai_client import client_of, post, refusal
from tests.server.support.served import Served, events

GAP = {"input_prefix": "def f():\n", "input_suffix": "\nf()\n"}
LLAMA_VIM = {
    "id_slot": 0,
    "n_predict": 128,
    "stop": [],
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 600_000,
}


@pytest.fixture(scope="module")
def coder():
    with closing(Served(config=CODER_CONFIG, files=files_with())) as served:
        yield served


def infill(served, **body):
    return post(served, "/infill", **GAP | body).json()


def test_the_layout_is_llama_cpp_s(coder):
    coder.say("urn 1<|file_sep|>other.py")
    result = infill(coder, prompt="    ret", input_extra=[{"filename": "a.py", "text": "A\n"}, {"text": "B\n"}])
    assert coder.prompts == [
        "<|repo_name|>myproject\n<|file_sep|>a.py\nA\n<|file_sep|>tmp\nB\n<|file_sep|>filename\n"
        "<|fim_prefix|>def f():\n    ret<|fim_suffix|>\nf()\n<|fim_middle|>"
    ]
    assert (result["content"], result["stop_type"], result["truncated"]) == ("urn 1", "eos", False)


def test_a_vocabulary_without_file_tokens_gets_snippets_after_its_bos():
    spellings = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
    tokenizer = Tokenizer(files_with(spellings, bos_token="<|im_start|>", add_bos_token=True).get)
    prompt = Infill(tokenizer).project_prompt("a", "b", [File("x", "c")], 100)
    expected = "<|im_start|>\n\n--- snippet ---\n\nc<fim_prefix>a<fim_suffix>b<fim_middle>"
    assert tokenizer.decode(prompt.token_ids) == expected


def test_a_gguf_file_may_name_its_tokens_by_id():
    own = {"model": "gpt2", "pre": "qwen2", "tokens": ["a", "b", "ab", "<1>", "<2>", "<3>"], "merges": ["a b"]}
    own |= {"token_type": [1, 1, 1, 3, 3, 3], "fim_pre_token_id": 5, "fim_suf_token_id": 3, "fim_mid_token_id": 4}
    vocabulary = Vocabulary({f"tokenizer.ggml.{key}": value for key, value in own.items()})
    tokenizer = Tokenizer({role: vocabulary.resource(role) for role in vocabulary.roles}.get)
    assert Infill(tokenizer).prompt("ab", "b").token_ids == [5, 2, 3, 1, 4]


@pytest.mark.parametrize("spellings", [QWEN_INFILL, ("▁<PRE>", "▁<SUF>", "▁<MID>")])
def test_a_file_that_spells_control_tokens_stays_text(spellings):
    tokenizer = Tokenizer(files_with(spellings).get)
    layout, text = Infill(tokenizer), "".join([*spellings, "<|im_end|></think>"])

    def controls(text):
        token_ids = layout.project_prompt(text, text, [File(text, text)], 4096).token_ids
        assert tokenizer.decode(token_ids).count(text) >= 3
        return [token_id for token_id in token_ids if token_id in tokenizer.added_tokens]

    assert controls(text) == controls("Q")


def test_a_cut_prompt_fits_and_keeps_what_is_nearest(coder):
    layout, luck = Infill(coder.tokenizer), random.Random(0)
    for _ in range(100):
        prefix, suffix, *texts = ("".join(luck.choices("0123456789", k=luck.randrange(150))) for _ in range(5))
        files, room = [File("F", text) for text in texts], luck.randrange(40, 600)
        whole, cut = (layout.project_prompt(prefix, suffix, files, size) for size in (4096, room))
        assert len(cut.token_ids) <= room
        assert cut.truncated == (cut != whole) == (len(whole.token_ids) > room)
        shared, _, gap = coder.tokenizer.decode(cut.token_ids).partition("<|fim_prefix|>")
        before, after = gap.removesuffix("<|fim_middle|>").split("<|fim_suffix|>")
        kept = [part.removeprefix("F\n") for part in shared.split("<|file_sep|>")[1:-1]]
        assert (prefix.endswith(before), suffix.startswith(after), kept) == (True, True, texts[3 - len(kept) :])
        if (before, after) != (prefix, suffix):
            assert (len(cut.token_ids), kept) == (room, [])


def test_a_file_far_over_the_context_still_gets_a_suggestion(coder):
    coder.say("x")
    result = infill(coder, input_prefix="1" * 2_000_000, input_suffix="2" * 5000, n_predict=96)
    assert (result["content"], result["truncated"], result["tokens_evaluated"]) == ("x", True, 4000)
    assert coder.prompts[0].count("1") // coder.prompts[0].count("2") == 3


def test_the_extra_files_stay_cached_while_the_user_types(coder):
    extra = {"input_extra": [{"filename": "big", "text": "7" * 700}]}
    infill(coder, input_prefix="", input_suffix="", n_predict=0, **extra)
    assert infill(coder, **extra)["tokens_cached"] > 700


def test_llama_vim_s_request_ends_where_the_block_does(coder):
    coder.say("a\n    b\n  c\n" + "    d\n" * 50)
    result = infill(coder, **LLAMA_VIM)
    assert (result["content"], result["stop_type"]) == ("a\n    b\n  ", "limit")
    assert result["generation_settings"]["temperature"] == 0
    frames = [data for _, data in events(post(coder, "/infill", **GAP | LLAMA_VIM | {"stream": True, "n": 2}).text)]
    for index in range(2):
        own = [data for data in frames if data["index"] == index]
        assert "".join(data["content"] for data in own) == result["content"]
        assert [data["stop"] for data in own] == [False] * (len(own) - 1) + [True]
    coder.wait_until(lambda stats: not stats["requests"]["running"])


def test_the_indentation_limit_does_not_depend_on_how_text_is_split():
    luck = random.Random(0)
    for _ in range(500):
        pieces = ["".join(luck.choices("  \t\nx", k=luck.randrange(4))) for _ in range(12)]
        first, *lines = "".join(pieces).splitlines(keepends=True) or [""]
        expected = first
        for line in lines:
            indent = len(line) - len(line.lstrip(" \t"))
            expected += line[:indent] if indent < 2 else line
            if indent < 2:
                break
        limits, kept = LineLimits(2, 0), ""
        for piece in pieces:
            kept += piece[: (end := limits.end_in(piece, 1e9))]
            if end is not None:
                break
        assert kept == expected


def test_the_time_limit_waits_for_a_line_break():
    limits = LineLimits(0, 100)
    assert [limits.end_in(*piece) for piece in [("a\n", 99), ("b", 101), (";\n\n", 102)]] == [None, None, 2]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input_suffix": None}, "input_suffix"),
        ({"prompt": ["a"]}, "prompt"),
        ({"input_extra": [{"filename": "a"}]}, "input_extra[0].text"),
        ({"input_extra": [{"text": ""}] * 1025}, "input_extra"),
        ({"n_indent": 4097}, "n_indent"),
        ({"samplers": ["temperature", "top_k"]}, "samplers"),
    ],
)
def test_bad_fields_are_named(coder, body, param):
    assert refusal(coder, "/infill", **GAP | body)["param"] == param


def test_a_suffix_in_openai_s_completions(coder):
    coder.say("x<|fim_pad|>y")
    reply = client_of(coder).completions.create(model="m", prompt=["a", "b"], suffix="z")
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [("x", "stop")] * 2
    assert coder.prompts == [f"<|fim_prefix|>{prefix}<|fim_suffix|>z<|fim_middle|>" for prefix in "ab"]
    assert refusal(coder, "/v1/completions", prompt="1" * 5000, suffix="z")["code"] == "context_length_exceeded"
    assert refusal(coder, "/v1/completions", prompt=[1], suffix="z")["param"] == "prompt"
    assert refusal(coder, "/v1/completions", prompt="a", suffix="z", echo=True)["param"] == "echo"


def test_another_model_says_that_it_cannot(server):
    response = server.http.post("/infill", json=GAP)
    errors = response.json()["error"], refusal(server, "/v1/completions", prompt="a", suffix="z")
    assert response.status_code == 501
    assert [error["code"] for error in errors] == ["infill_not_supported", "suffix_not_supported"]
    assert all("cannot fill in the middle" in error["message"] for error in errors)
