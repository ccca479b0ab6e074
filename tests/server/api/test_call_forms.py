"""A tool loop in the forms of Llama 3 and Mistral, with the official client of each protocol."""

import json
from contextlib import closing

import anthropic
import openai
import pytest

from tests.server.support.served import Served
from tests.support.near_families import FAMILIES, resources, written

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALLS = [("weather", {"city": "Zürich"}), ("weather", {"city": "x" * 300})]
QUESTION = {"role": "user", "content": "Weather?"}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    with closing(Served(files=resources(request.param))) as served:
        yield request.param, served


def chat(url, stream, forced):
    client, history = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), [QUESTION]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]

    def ask(choice):
        request = {"model": "tiny", "messages": history, "tools": tools, "tool_choice": choice}
        if not stream:
            return client.chat.completions.create(**request).choices[0].message
        with client.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0].message

    with client:
        calls = ask("required" if forced else "auto").tool_calls
        history.append({"role": "assistant", "tool_calls": [call.model_dump() for call in calls]})
        history += [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in calls]
        return [(call.function.name, json.loads(call.function.arguments)) for call in calls], ask("auto").content


def responses(url, stream, forced):
    client, history = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), [QUESTION]
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]

    def ask(choice):
        request = {"model": "tiny", "input": history, "tools": tools, "tool_choice": choice}
        if not stream:
            return client.responses.create(**request)
        with client.responses.stream(**request) as events:
            return events.get_final_response()

    with client:
        output = ask("required" if forced else "auto").output
        calls = [item for item in output if item.type == "function_call"]
        history += [item.model_dump(exclude_none=True) for item in output]
        history += [{"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"} for call in calls]
        return [(call.name, json.loads(call.arguments)) for call in calls], ask("auto").output_text


def messages(url, stream, forced):
    client, history = anthropic.Anthropic(base_url=url, api_key="none"), [QUESTION]
    tools = [{"name": "weather", "input_schema": SCHEMA}]

    def ask(choice):
        request = {"model": "tiny", "max_tokens": 900, "messages": history, "tools": tools}
        if not stream:
            return client.messages.create(**request, tool_choice={"type": choice}).content
        with client.messages.stream(**request, tool_choice={"type": choice}) as events:
            return events.get_final_message().content

    with client:
        blocks = ask("any" if forced else "auto")
        calls = [block for block in blocks if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"} for call in calls]
        history.append({"role": "assistant", "content": blocks})
        history.append({"role": "user", "content": [*results, {"type": "text", "text": "Be brief."}]})
        return [(call.name, call.input) for call in calls], ask("auto")[-1].text


@pytest.mark.parametrize("loop", [chat, responses, messages])
@pytest.mark.parametrize(
    ("stream", "forced"), [(False, False), (True, True), pytest.param(True, False, marks=pytest.mark.slow)]
)
def test_a_tool_loop(family, loop, stream, forced):
    name, served = family
    thinks = name == "mistral-named" and forced and loop is not messages  # The prompt has opened the reasoning.
    served.say("Hm.[/THINK]" * thinks + written(name, *CALLS), '{"sky": "clear"}')
    assert loop(served.url, stream, forced) == (CALLS, '{"sky": "clear"}')
    assert (served.prompts[1].count("Sunny"), served.prompts[1].count('{"city": "Zürich"}')) == (2, 1)


def test_tokenize_adds_the_bos_token(family):
    name, served = family
    tokens = served.http.post("/tokenize", json={"content": "a", "add_special": True}).json()["tokens"]
    assert served.tokenizer.decode(tokens) == FAMILIES[name][1][0] + "a"
