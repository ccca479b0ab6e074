"""Where a chat completion carries its reasoning."""

import pytest

from tests.server.support.openai_client import chat, client_of
from tests.server.support.served import HELLO, THOUGHT
from tests.text.samples import call

TAGGED = "<think>\n" + THOUGHT
PING = [{"type": "function", "function": {"name": "ping"}}]


def parts(server, stream, messages=HELLO, **fields):
    """The reasoning, the content and the number of calls, as the official client reads them."""
    reply = client_of(server).chat.completions.create(model="any", messages=messages, stream=stream, extra_body=fields)
    said = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    reasoning = "".join(getattr(one, "reasoning_content", "") for one in said)
    calls = sum(bool(entry.id) for one in said for entry in one.tool_calls or ())
    return reasoning, "".join(one.content or "" for one in said), calls


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        (THOUGHT + "Hi.", {"reasoning_format": "deepseek"}, ("Hm.\n", "Hi.", 0)),
        (THOUGHT + "Hi.", {"reasoning_format": "none"}, ("", TAGGED + "Hi.", 0)),
        (THOUGHT + "Hi.", {"reasoning_format": "deepseek-legacy"}, ("Hm.\n", TAGGED + "Hi.", 0)),
        (THOUGHT + call("ping"), {"reasoning_format": "none", "tools": PING}, ("", TAGGED, 1)),
        ("12345", {"reasoning_format": "none", "max_tokens": 3}, ("", "<think>\n123", 0)),
        ("Hi.", {"reasoning_format": "none", "enable_thinking": False}, ("", "Hi.", 0)),
    ],
)
def test_each_format(server, stream, script, fields, expected):
    server.say(script)
    assert parts(server, stream, **fields) == expected


def test_continued_reasoning_is_not_opened_again(server):
    server.say(THOUGHT + "Hi.")
    begun = [*HELLO, {"role": "assistant", "content": "<think>\nWell", "prefix": True}]
    assert parts(server, False, begun, reasoning_format="none")[1] == THOUGHT + "Hi."


def test_the_flag_is_a_default_and_its_content_can_be_sent_back(serve):
    server = serve(defaults={"reasoning_format": "none"})
    content = chat(server).choices[0].message.content
    assert content == TAGGED + "Hello."
    history = [*HELLO, {"role": "assistant", "content": content}, *HELLO]
    assert parts(server, False, history, reasoning_format="auto", preserve_thinking=True) == ("Hm.\n", "Hello.", 0)
    assert server.prompts[1].startswith(f"{server.prompts[0]}{THOUGHT}Hello.<|im_end|>")
