import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.base.errors import NinferError
from ninfer_cli.text.prompt.messages import parse_conversation, read_messages
from tests.text.samples import quick

HELLO = {"role": "user", "content": "héllo 茶"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("document", [[HELLO], {"messages": [HELLO]}, {"messages": [HELLO], "tools": None}])
def test_files_are_read_as_people_save_them(tmp_path, document, encoding):
    path = tmp_path / "chat.json"
    path.write_text(json.dumps(document, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert parse_conversation(**read_messages(path)).messages == [HELLO]


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert parse_conversation([{"role": "user", "content": parts}]).messages[0]["content"] == "ab"


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"p": 1}, {"p": 1}), ('{"p": 1}', {"p": 1}), ("", {}), ('{"p":"a', {"arguments": '{"p":"a'})],
)
def test_calls_take_one_shape(arguments, expected, nested):
    function = {"name": "f", "arguments": arguments}
    call = {"id": "1", "function": function} if nested else {"id": "1", **function}
    [message] = parse_conversation([{"role": "assistant", "content": None, "tool_calls": [call]}]).messages
    assert message["content"] == ""
    assert message["tool_calls"] == [{"id": "1", "type": "function", "function": {"name": "f", "arguments": expected}}]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "not valid JSON at line 1"),
        ('[\n{"role": "user",}]', "not valid JSON at line 2"),
        ("[]", "non-empty array"),
        ('{"role": "user"}', "unknown key 'role'"),
        ('[{"role": "bot", "content": ""}]', r"messages\[0\].role must be one of"),
        ('[{"role": "user"}]', r"messages\[0\].content must be"),
        ('[{"role": "user", "content": "", "tool_calls": []}]', "unknown key 'tool_calls'"),
        ('[{"role": "user", "content": "a", "content": "b"}]', "'content' twice"),
        ('[{"role": "user", "content": [{"type": "image_url", "image_url": 1}]}]', "image_url must be a string"),
        ('{"messages": [{"role": "user", "content": ""}], "tools": [{}]}', r"tools\[0\].name"),
        pytest.param("[" * 100 + "]" * 100, "nested more than", id="deep"),
        pytest.param("[" * 100_000, "nested more than", id="deeper than the stack"),
        pytest.param("9" * 10_000, "too many digits", id="long number"),
    ],
)
def test_a_broken_file_gets_one_line_with_its_name(tmp_path, text, complaint):
    path = tmp_path / "chat.json"
    path.write_text(text)
    with pytest.raises(NinferError, match=complaint) as error:
        read_messages(path)
    assert str(path) in str(error.value)
    assert "\n" not in str(error.value)


def test_the_size_limit(tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps([HELLO]))
    with pytest.raises(NinferError, match="limit of 10 bytes"):
        read_messages(tmp_path / "chat.json", 10)


words = st.sampled_from(["type", "text", "function", "name", "arguments", "id", "image", "{}", ""])
values = st.recursive(
    st.none() | st.integers() | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)
message = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool", []]), "content": words | values},
    optional={"tool_calls": values, "reasoning_content": values},
)


@quick
@given(st.lists(message, max_size=2), st.none() | values)
def test_any_json_is_refused_or_reaches_a_fixed_point(given_messages, tools):
    try:
        conversation = parse_conversation(given_messages, tools)
    except NinferError:
        return
    assert all(isinstance(message["content"], str) for message in conversation.messages)
    assert parse_conversation(conversation.messages, conversation.tools) == conversation


def test_half_a_character_is_replaced_in_a_file_and_in_a_list(tmp_path):
    made = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": r'{"k\udc00": "\ud83d"}'}]}
    document = {"messages": [made, {"role": "tool", "content": "cut \ud83d"}], "tools": [{"name": "f\ud83d"}]}
    (tmp_path / "chat.json").write_text(json.dumps(document))
    for conversation in (parse_conversation(**read_messages(tmp_path / "chat.json")), parse_conversation(**document)):
        assert conversation.messages[0]["tool_calls"][0]["function"]["arguments"] == {"k\ufffd": "\ufffd"}
        assert (conversation.messages[1]["content"], conversation.tools) == ("cut \ufffd", [{"name": "f\ufffd"}])


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "No.", "refusal": None, "annotations": [], "audio": None, "function_call": None, "new": None},
        {"content": None, "refusal": "No.", "tool_calls": None},
        {"content": "No.", "parsed": {"a": 1}, "audio": {"id": "a"}, "annotations": [{"type": "url_citation"}]},
        {"content": [{"type": "text", "text": "No.", "citations": None, "cache_control": {"type": "ephemeral"}}]},
        {"content": [{"type": "redacted_thinking", "data": "z"}, {"type": "output_text", "text": "No."}]},
    ],
)
def test_a_reply_is_read_as_clients_dump_it(reply):
    conversation = parse_conversation([{"role": "assistant", **reply}, HELLO])
    assert conversation.messages[0] == {"role": "assistant", "content": "No."}


def test_a_misspelt_key_is_refused_in_any_message_since_its_text_would_be_lost():
    with pytest.raises(NinferError, match=r"messages\[0\] has the unknown key 'contnet'"):
        parse_conversation([{"role": "assistant", "contnet": "No."}, HELLO])


def test_a_message_that_holds_itself_is_refused():
    looped = {"role": "tool"}
    looped["content"] = [looped, looped]
    with pytest.raises(NinferError, match="nested more than"):
        parse_conversation([looped])
