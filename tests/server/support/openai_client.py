"""The official client, and checks of our JSON against its types."""

import json
from functools import cache

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.support.served import HELLO, events

CHAT = "/v1/chat/completions"
CALL = {"id": "call_1", "type": "function", "function": {"name": "write", "arguments": '{"path": "a"}'}}
ROUND = [
    *HELLO,
    {"role": "assistant", "content": None, "reasoning_content": "Why", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "ok"},
]


def tool(name, **properties):
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [tool("write", path="string", text="string", force="boolean", line="integer"), tool("clock"), tool("rest")]


def calls_of(choice):
    return [(made.function.name, json.loads(made.function.arguments)) for made in choice.message.tool_calls or ()]


@cache
def client_of(served):
    http = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0, http_client=http)


def post(served, path, **body):
    response = served.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response


def refusal(served, path, **body):
    response = served.http.post(path, json=body)
    assert (response.status_code, response.headers["content-type"]) == (400, "application/json"), response.text
    return response.json()["error"]


def streamed(served, path, **body):
    """The JSON of each chunk before `[DONE]`."""
    *chunks, end = [data for _, data in events(post(served, path, **body, stream=True).text)]
    assert end == "[DONE]"
    return chunks


def chat(served, *, stream=False, messages=HELLO, **body):
    """A completion that fits the client's types strictly. A stream is put together by the client's own code."""
    if not stream:
        return ChatCompletion.model_validate_json(post(served, CHAT, messages=messages, **body).text, strict=True)
    state = ChatCompletionStreamState()
    for chunk in streamed(served, CHAT, messages=messages, stream_options={"include_usage": True}, **body):
        state.handle_chunk(ChatCompletionChunk.model_validate_json(json.dumps(chunk), strict=True))
    return state.current_completion_snapshot


def rendered(served, messages=HELLO, **body):
    return post(served, "/apply-template", messages=messages, **body).json()["prompt"]
