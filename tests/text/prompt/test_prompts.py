"""Agents' histories on a template with Qwen's rules: what renders, where prompts branch, and what is tokenised."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.text.prompt.messages import parse_conversation
from ninfer_cli.text.prompt.sandbox import Program
from ninfer_cli.text.prompt.template import ChatTemplate
from ninfer_cli.text.tokens import segments
from ninfer_cli.text.tokens.plain_mark import PLAIN_MARK
from ninfer_cli.text.tokens.segments import SegmentCache
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.support.tiny_model import TEMPLATE, tokenizer
from tests.text.samples import quick, resources

TOOLS = [{"type": "function", "function": {"name": "f"}}]
SYSTEM, USER, RESULT = ({"role": role, "content": role[0].upper()} for role in ("system", "user", "tool"))
ANSWER = {"role": "assistant", "content": "A", "reasoning_content": "Hm"}
CALL = {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [{"name": "f"}]}
OPENER = "<|im_start|>assistant\n<think>\n"


@cache
def template(source=TEMPLATE):
    return ChatTemplate(Program(source, "t"), tokenizer())


def render(history, tools=None, markers=(), source=TEMPLATE, **options):
    return template(source).render(parse_conversation(history, tools, markers), **options)


def turns_before_breakpoints(prompt):
    starts = [tokenizer().decode(prompt.token_ids[:position]) for position in prompt.breakpoints]
    assert all(prompt.text.startswith(start + "<|im_start|>") for start in starts)
    return [start.count("<|im_start|>") for start in starts]


messages = st.sampled_from(
    [
        *(SYSTEM, USER, RESULT, ANSWER, CALL),
        *({"role": role, "content": None} for role in ("system", "developer", "user", "assistant", "tool")),
        {"role": "user", "name": "Ann", "content": "<tool_response>x</tool_response>"},
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": '{"p":"a'}]},
    ]
)


@quick
@given(st.lists(messages, min_size=1, max_size=6), st.sampled_from([None, TOOLS]), st.lists(st.integers(-1, 6)))
def test_any_history_renders_in_whole_turns(history, tools, markers):
    prompt = render(history, tools, markers)
    *closed, opener = prompt.text.split("<|im_end|>\n")
    assert opener == OPENER
    assert all(turn.startswith("<|im_start|>") and turn.count("<|im_start|>") == 1 for turn in closed)
    assert tokenizer().decode(prompt.token_ids) == prompt.text
    assert not any(character.isdigit() for character in prompt.text)
    assert turns_before_breakpoints(prompt)[-1:] == [len(closed)][: len(closed)]


def test_a_history_without_a_question_gains_no_turn():
    assert render([SYSTEM]).text == f"<|im_start|>system\nS<|im_end|>\n{OPENER}"
    assert render([RESULT]).text == f"<|im_start|>user\n<tool_response>\nT\n</tool_response><|im_end|>\n{OPENER}"


def test_a_final_assistant_message_is_continued_only_on_request():
    history = [USER, {"role": "assistant", "content": "It is "}]
    continued = render(history, continue_final=True)
    assert continued.text.endswith(f"{OPENER}\n</think>\n\nIt is ")
    assert not continued.in_reasoning
    assert turns_before_breakpoints(continued) == [1]
    assert render(history).text.endswith(f"It is<|im_end|>\n{OPENER}")
    assert render([USER, CALL], continue_final=True) == render([USER, CALL])


@pytest.mark.parametrize(
    ("content", "reasoning", "answer"),
    [
        ("Write `</think>` to end it.", "", "Write `</think>` to end it."),
        ("Like so:\n<think>\na\n</think>\nb", "", "Like so:\n<think>\na\n</think>\nb"),
        ("<think>\nHm\n</think>\n\nUse </think>.", "Hm", "Use </think>."),
        (" <think>Hm</think>A", "Hm", "A"),
        ("Hm\n</think>\n\nA", "Hm", "A"),
    ],
)
def test_reasoning_in_an_answer_is_told_from_a_mention_of_its_tag(content, reasoning, answer):
    history = [USER, {"role": "assistant", "content": content}]
    assert f"{OPENER}{reasoning}\n</think>\n\n{answer}<|im_end|>" in render(history).text
    assert f"<|im_start|>assistant\n{answer}<|im_end|>" in render([*history, USER]).text
    assert render(history, source="{{ messages[1].content }}").text == content


@pytest.mark.parametrize(("ids", "order"), [("cab", "abc"), ("xba", "abx"), ("yx", "yx")])
def test_results_are_put_in_the_order_of_their_calls(ids, order):
    calls = {"role": "assistant", "tool_calls": [{"id": id, "name": "f"} for id in "abc"]}
    results = [{"role": "tool", "tool_call_id": id, "content": id} for id in ids]
    assert re.findall(r"<tool_response>\n(.)", render([USER, calls, *results]).text) == list(order)


def test_more_variables_reach_the_template_but_replace_none_of_ours():
    history = [USER, ANSWER, USER]
    assert "Hm" not in render(history).text
    assert "Hm" in render(history, extra={"preserve_thinking": True}).text
    assert render(history, extra={"messages": [], "tools": TOOLS, "add_generation_prompt": False}) == render(history)


@pytest.mark.parametrize(
    ("history", "tools", "markers", "expected"),
    [
        ([USER], None, (), [1]),
        ([USER], TOOLS, (), [1, 2]),
        ([SYSTEM, SYSTEM, USER, ANSWER, USER], None, (), [1, 4]),
        ([SYSTEM, USER, ANSWER, USER, CALL, RESULT, RESULT, CALL, RESULT], None, (), [1, 4, 8]),
        ([USER, SYSTEM, CALL, RESULT, SYSTEM], None, (), [2, 5]),
        ([SYSTEM, USER, CALL, RESULT, RESULT, ANSWER, USER], None, (0, 3), [1, 4, 6]),
        ([USER, ANSWER] * 4 + [USER], None, range(6), [3, 4, 5, 6, 9]),
    ],
)
def test_breakpoints(history, tools, markers, expected):
    assert turns_before_breakpoints(render(history, tools, markers)) == expected


def test_an_agents_next_prompt_starts_with_a_breakpoint_near_the_end_of_the_last():
    history = [SYSTEM, USER]
    first = previous = render(history, TOOLS)
    for _ in range(5):
        history += [{**CALL, "reasoning_content": None}, RESULT]
        prompt, position = render(history, TOOLS), previous.breakpoints[-1]
        assert prompt.token_ids[:position] == previous.token_ids[:position]
        previous = prompt
    asked_again, position = render([*history, ANSWER, USER], TOOLS), previous.breakpoints[1]
    assert position == first.breakpoints[-1]
    assert asked_again.token_ids[:position] == previous.token_ids[:position]


def test_a_template_without_control_tokens_has_one_breakpoint_before_its_opener():
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}{{ 'BOT:' if add_generation_prompt }}"
    prompt = render([SYSTEM, USER], source=source)
    assert [tokenizer().decode(prompt.token_ids[:position]) for position in prompt.breakpoints] == ["system: S.user: U"]


def test_only_new_turns_are_tokenised(monkeypatch):
    history = [{"role": "user", "content": "a long story " * 100}, ANSWER, USER]
    render(history[:1])
    encoded, encode_many = [], tokenizer().encode_many
    monkeypatch.setattr(tokenizer(), "encode_many", lambda texts: encoded.extend(texts) or encode_many(texts))
    render([*history, ANSWER, {"role": "user", "content": "What next?"}])
    assert "What next?" in "".join(encoded)
    assert "story" not in "".join(encoded)


@cache
def awkward(kind):
    """Tokenizers whose added tokens strip, overlap or need word edges. One is in the manner of SentencePiece."""
    inner = tokenizers.Tokenizer.from_buffer(resources()["tokenizer.json"])
    if kind == "metaspace":
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("_", prepend_scheme="first")
        inner.decoder = tokenizers.decoders.Metaspace("_")
    inner.normalizer = tokenizers.normalizers.NFC()
    flags = {"<l>": {"lstrip": True}, "<r>": {"rstrip": True}, "<w>": {"single_word": True}, "<s>": {}, "<o>": {}}
    inner.add_special_tokens([tokenizers.AddedToken(text, **more) for text, more in flags.items()])
    inner.add_tokens([tokenizers.AddedToken("a<o", normalized=False), tokenizers.AddedToken("a a", rstrip=True)])
    ours = Tokenizer({"tokenizer.json": inner.to_str().encode()}.get)
    return ours, SegmentCache(ours)


pieces = ["<l>", "<r>", "<w>", "<s>", "<o>", "<|im_end|>", "<think>", "<", f"<{PLAIN_MARK}s>", " ", "\n", "a", "\u0338"]


@quick
@given(st.sampled_from(["byte-level", "metaspace"]), st.lists(st.sampled_from(pieces), max_size=12).map("".join))
def test_segments_give_the_ids_of_a_whole_encode(kind, text):
    whole, cached = awkward(kind)
    assert cached.encode(text) == cached.encode(text) == whole.encode(text)


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
def test_slices_give_the_ids_of_a_whole_encode(kind, monkeypatch):
    monkeypatch.setattr(segments, "SLICE_CHARACTERS", 400)
    monkeypatch.setattr(segments, "OVERLAP_CHARACTERS", 100)
    (whole, cached), luck = awkward(kind), random.Random(0)
    words = [*pieces, "7", " the", "Hello", "\u4e2d", "\U0001f600", "="]
    for _ in range(60):
        text = "".join(word * luck.choice([1, 1, 1, 2, 5, 300 // len(word)]) for word in luck.choices(words, k=40))
        assert segments.encode_in_slices(whole, text).tolist() == cached.encode(text) == whole.encode(text)


def test_segments_are_shared_only_within_a_salt(monkeypatch):
    cached, encoded, encode_many = SegmentCache(tokenizer()), [], tokenizer().encode_many
    monkeypatch.setattr(tokenizer(), "encode_many", lambda texts: encoded.extend(texts) or encode_many(texts))
    for salt in ("mine", "theirs", None, "mine", None):
        cached.encode("A secret", salt)
    assert encoded == ["A secret"] * 3


def test_the_cache_is_bounded_and_shared_by_threads(monkeypatch):
    monkeypatch.setattr(segments, "MAX_CHARACTERS", 1000)
    cached = SegmentCache(tokenizer())
    texts = ["".join(f"<|im_start|>{json.dumps([turn % 7, at])}" for at in range(turn % 11)) for turn in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cached.encode, texts)) == [tokenizer().encode(text) for text in texts]
    assert 0 < sum(len(text) for _, text in cached._known) <= cached._size <= 1000
