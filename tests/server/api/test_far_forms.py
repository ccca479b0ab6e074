"""Reasoning, a tool loop and a schema in the far families' syntax, with the official client of each protocol."""

import json
from contextlib import closing

import anthropic
import openai
import pytest

from ninfer_cli.engine.request.frontend import Frontend
from tests.server.support.ollama_client import ollama_of
from tests.server.support.served import Served
from tests.support.far_text import FAMILIES, MODELS, resources, written

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": CITY}
CALL, ANSWER = ("weather", {"city": "Zürich"}), '{"city": "Bern"}'
QUESTION = {"role": "user", "content": "Weather?"}


class Writing(Served):
    """Its model calls the tool, and answers once the prompt has the result."""

    form = None

    def _script(self, prompt_ids):
        self.prompts.append(prompt := self.tokenizer.decode(prompt_ids))
        turn = ("So.", ANSWER) if "Sunny" in prompt else ("Ponder.", "", [CALL])
        return self.tokenizer.encode(written(self.form, prompt, *turn))


@pytest.fixture(scope="module", params=MODELS)
def served(request):
    files = resources(*request.param)
    with closing(Writing(files=files)) as served:
        served.form, served.tokenizer = request.param[0], Frontend(files.get).tokenizer
        yield served


def chat(served, forced):
    history, tools = [QUESTION], [{"type": "function", "function": FUNCTION}]
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none") as client:
        request = {"model": "tiny", "messages": history, "tools": tools}
        with client.chat.completions.stream(**request, tool_choice="required" if forced else "auto") as events:
            first = events.get_final_completion().choices[0].message
        [call] = first.tool_calls
        history.append(
            {"role": "assistant", "reasoning_content": first.reasoning_content, "tool_calls": [call.to_dict()]}
        )
        history.append({"role": "tool", "tool_call_id": call.id, "content": "Sunny"})
        schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        last = client.chat.completions.create(**request, response_format=schema).choices[0].message
    return (call.function.name, json.loads(call.function.arguments)), first.reasoning_content, last.content


def responses(served, forced):
    history = [QUESTION]
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none") as client:
        request = {"model": "tiny", "input": history, "tools": [{"type": "function", **FUNCTION}]}
        with client.responses.stream(**request, tool_choice="required" if forced else "auto") as events:
            *_, call = output = events.get_final_response().output
        history += [item.model_dump(exclude_none=True) for item in output]
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"})
        last = client.responses.create(**request, text={"format": {"type": "json_schema", "name": "a", "schema": CITY}})
    return (call.name, json.loads(call.arguments)), output[0].content[0].text, last.output_text


def messages(served, forced):
    history, tools = [QUESTION], [{"name": "weather", "input_schema": CITY}]
    with anthropic.Anthropic(base_url=served.url, api_key="none") as client:
        request = {"model": "tiny", "max_tokens": 900, "messages": history, "tools": tools}
        request["thinking"] = {"type": "adaptive"}
        with client.messages.stream(**request, tool_choice={"type": "any" if forced else "auto"}) as events:
            *_, call = blocks = events.get_final_message().content
        history.append({"role": "assistant", "content": blocks})
        history.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}]}
        )
        schema = {"format": {"type": "json_schema", "schema": CITY}}
        *_, answer = client.messages.create(**request, output_config=schema).content
    return (call.name, call.input), blocks[0].thinking, answer.text


def ollama(served, forced):
    history, request = (
        [QUESTION],
        {"model": "tiny", "tools": [{"type": "function", "function": FUNCTION}], "think": True},
    )
    first = ollama_of(served).chat(messages=history, **request).message
    history += [first, {"role": "tool", "tool_name": "weather", "content": "Sunny"}]
    last, [call] = ollama_of(served).chat(messages=history, format=CITY, **request).message, first.tool_calls
    return (call.function.name, call.function.arguments), first.thinking, last.content


@pytest.mark.parametrize(
    ("loop", "forced"),
    [
        *((loop, False) for loop in (chat, responses, messages, ollama)),
        *(pytest.param(loop, True, marks=pytest.mark.slow) for loop in (chat, responses, messages)),
    ],
)
def test_a_tool_loop_that_ends_in_a_schema(served, loop, forced):
    served.prompts.clear()
    assert loop(served, forced) == (CALL, "Ponder.", ANSWER)
    shown = [served.prompts[1].count(text) for text in ("Sunny", "Zürich", "Ponder.")]
    assert shown == [1, 1, FAMILIES[served.form].thinks_in_loops]
