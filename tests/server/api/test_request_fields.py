"""A field that one generating route knows is honoured or refused on all of them."""

import json
from dataclasses import replace

import pytest

from ninfer_cli.engine.service.worker import Service
from ninfer_cli.server.api.anthropic.request import MessagesBody
from ninfer_cli.server.api.chat.request import ChatBody
from ninfer_cli.server.api.common.unsupported import NEUTRAL
from ninfer_cli.server.api.completions import llama_cpp as llama_cpp_completion
from ninfer_cli.server.api.completions import openai as openai_completions
from ninfer_cli.server.api.responses.request import ResponsesBody
from ninfer_cli.text.grammar.notations.grammar import Grammar
from tests.server.support.served import GENERATING, HELLO

CHAT, MESSAGES, RESPONSES, COMPLETIONS, LLAMA = GENERATING
BODIES = {
    CHAT: ChatBody,
    MESSAGES: MessagesBody,
    RESPONSES: ResponsesBody,
    COMPLETIONS: openai_completions.CompletionBody,
    LLAMA: llama_cpp_completion.LlamaCompletionBody,
}
CONVERSATIONS = {CHAT, MESSAGES, RESPONSES}
SCHEMA = {"enum": [1]}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
BUDGETS = ("thinking_budget", "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget_tokens")

EVERYWHERE = {
    # A field: a value, and the settings that it must give.
    **{name: (0.5, {name: 0.5}) for name in ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")},
    **dict.fromkeys(LIMITS, (3, {"max_new": 3})),
    "min_tokens": (0, {"min_tokens": 0}),
    "top_k": (7, {"top_k": 7}),
    "repetition_penalty": (1.5, {"repetition_penalty": 1.5, "repeat_last_n": None}),
    "repeat_penalty": (1.5, {"repetition_penalty": 1.5, "repeat_last_n": 64}),
    "repeat_last_n": (7, {"repeat_last_n": 7}),
    "seed": (7, {"seed": 7}),
    "logit_bias": ({"5": -1}, {"logit_bias": {5: -1}}),
    "stop": ("x", {"stop": ["x"]}),
    "stop_sequences": (["x"], {"stop": ["x"]}),
    "stop_token_ids": ([5], {"stop_token_ids": [5]}),
    "ignore_eos": (True, {"ignore_eos": True}),
    "cache_prompt": (False, {"cache_prompt": False}),
    "cache_salt": ("tenant", {"cache_salt": "tenant"}),
    "response_format": (FORMAT, {"json_schema": SCHEMA}),
    "json_schema": (SCHEMA, {"json_schema": SCHEMA}),
    "guided_json": (json.dumps(SCHEMA), {"json_schema": SCHEMA}),
    "guided_choice": (["a", "b"], {"grammar": Grammar("choice", ("a", "b"))}),
    "structured_outputs": ({"json": SCHEMA, "regex": None}, {"json_schema": SCHEMA}),
    **dict.fromkeys(("regex", "guided_regex"), ("a+", {"grammar": Grammar("regex", "a+")})),
    **dict.fromkeys(("grammar", "ebnf"), ('root ::= "a"', {"grammar": Grammar("gbnf", 'root ::= "a"')})),
    "guided_grammar": ('start: "a"', {"grammar": Grammar("lark", 'start: "a"')}),
}
IN_CONVERSATIONS = {
    **dict.fromkeys(BUDGETS, (9, {"thinking": True, "thinking_budget": 9})),
    "post_thinking": ({"top_k": -1, "seed": 4}, {"post_thinking": {"top_k": 0, "seed": 4}}),
    "enable_thinking": (True, {"thinking": True}),
    "preserve_thinking": (True, {"template_variables": {"preserve_thinking": True}}),
    "chat_template_kwargs": ({"a": 1}, {"template_variables": {"a": 1}}),
    "reasoning_effort": ("low", {"thinking": True, "reasoning_effort": "low"}),
    "reasoning": ({"effort": "low", "max_tokens": 9}, {"reasoning_effort": "low", "thinking_budget": 9}),
    "thinking": ({"type": "enabled", "budget_tokens": 9}, {"thinking": True, "thinking_budget": 9}),
    "output_config": ({"format": FORMAT}, {"json_schema": SCHEMA}),
    "output_format": (FORMAT, {"json_schema": SCHEMA}),
    "text": ({"format": FORMAT}, {"json_schema": SCHEMA}),
    "parallel_tool_calls": (False, {"parallel_tool_calls": False}),
}
OWN = {
    # A field: a value, and the routes that take it. The tests of each route show what it does there.
    "messages": (HELLO, {CHAT, MESSAGES}),
    "prompt": ("a", {COMPLETIONS, LLAMA}),
    "suffix": ("a", {COMPLETIONS}),
    "system": ("a", {MESSAGES}),
    "context_management": ({"edits": [{"type": "clear_thinking", "keep": "all"}]}, {MESSAGES}),
    "input": ("a", {RESPONSES}),
    "instructions": ("a", {RESPONSES}),
    "previous_response_id": ("resp_1", {RESPONSES}),
    "include": (["reasoning.encrypted_content"], {RESPONSES}),
    "tools": ([{"name": "f"}], CONVERSATIONS),
    "tool_choice": ("required", CONVERSATIONS),
    "continue_final_message": (True, CONVERSATIONS),
    "add_generation_prompt": (False, CONVERSATIONS),
    "n": (2, {CHAT, COMPLETIONS, LLAMA}),
    "n_cmpl": (2, {CHAT, COMPLETIONS, LLAMA}),
    "timings_per_token": (True, {CHAT, COMPLETIONS, LLAMA}),
    "return_progress": (True, {CHAT, COMPLETIONS, LLAMA}),
    "logprobs": (2, {CHAT, COMPLETIONS, LLAMA}),
    "top_logprobs": (2, {CHAT, RESPONSES}),
    "n_probs": (2, {LLAMA}),
    "reasoning_format": ("none", {CHAT}),
    "echo": (True, {COMPLETIONS}),
    "prompt_logprobs": (0, {CHAT, COMPLETIONS}),
    "return_tokens": (True, {LLAMA}),
    "response_fields": (["content"], {LLAMA}),
}
HARMLESS = {"model", "store", "metadata", "stream_options", "stream"}
"""Every route streams and reports usage. The others are labels and hints."""

each_route = pytest.mark.parametrize("path", GENERATING)


@pytest.fixture
def settings_of(server, monkeypatch):
    jobs, submit = [], Service.submit
    monkeypatch.setattr(Service, "submit", lambda service, given: jobs.extend(given) or submit(service, given))

    def settings_of(path, **fields):
        limit = {} if fields.keys() & set(LIMITS) else {"n_predict": 0, "max_tokens": 0, "max_output_tokens": 0}
        response = server.http.post(path, json=GENERATING[path]("Hello") | limit | fields)
        assert response.status_code == 200, (fields, response.text)
        return jobs[-1].request.settings

    return settings_of


def complaint(server, path, **fields):
    response = server.http.post(path, json=GENERATING[path]("Hello") | fields)
    assert response.status_code == 400, fields
    return response.json()["error"]["message"]


def test_every_declared_field_is_walked_here():
    declared = set()
    for body in BODIES.values():
        for name, field in body.model_fields.items():
            declared |= set(getattr(field.validation_alias, "choices", [field.validation_alias or name]))
    assert declared == {*EVERYWHERE, *IN_CONVERSATIONS, *OWN, *HARMLESS}


@each_route
def test_a_shared_field_reaches_the_settings(settings_of, path):
    for name, (value, expected) in (EVERYWHERE | (IN_CONVERSATIONS if path in CONVERSATIONS else {})).items():
        settings = settings_of(path, **{name: value})
        assert settings == replace(settings, **expected), name


@each_route
def test_any_other_known_field_is_refused_by_name(server, path):
    foreign = {name: value for name, (value, routes) in OWN.items() if path not in routes}
    if path not in CONVERSATIONS:
        foreign |= {name: value for name, (value, _) in IN_CONVERSATIONS.items()}
    unimplemented = dict.fromkeys(NEUTRAL, 0.5) | {"best_of": 3, "samplers": ["temperature", "top_k"]}
    for name, value in (foreign | unimplemented).items():
        assert complaint(server, path, **{name: value}).startswith(f"{name} is not supported")


@each_route
def test_values_that_ask_for_nothing_pass(settings_of, path):
    idle = {name: values[0] for name, values in NEUTRAL.items() if values}
    idle |= {"n": 1, "echo": False, "tools": [], "n_probs": 0, "return_progress": False, "chat_template_kwargs": {}}
    idle |= {"store": True, "metadata": {"user_id": "u"}, "stream_options": {"include_usage": True}, "novelty": 1}
    assert settings_of(path, **idle) == settings_of(path, logprobs=False) == settings_of(path)


@pytest.mark.parametrize("fields", [{"n_probs": 3}, {"logprobs": 3}, {"n_probs": 0, "logprobs": 3}])
def test_llama_cpp_s_route_takes_either_name_for_alternatives(settings_of, fields):
    assert settings_of(LLAMA, **fields).top_logprobs == 3


@each_route
def test_llama_cpp_s_random_seeds_are_random(settings_of, path):
    assert [settings_of(path, seed=seed).seed for seed in (-1, 2**32 - 1, 2**32)] == [None, None, 2**32]


@each_route
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stop": ["a"] * 257}, "stop: List should have at most 256 items, not 257"),
        ({"stop": 5}, "stop: Input should be a valid string or an array"),
        ({"logit_bias": 5}, "logit_bias: Input should be an object or an array"),
        ({"cache_salt": 5}, "cache_salt: Input should be a valid string"),
        ({"cache_salt": ""}, "cache_salt: String should have at least 1 character"),
        ({"cache_salt": "a" * 1025}, "cache_salt: String should have at most 1024 characters"),
        (
            {"response_format": {"type": "json_object"}, "json_schema": SCHEMA},
            "json_schema and response_format both constrain the answer; give only one",
        ),
    ],
)
def test_a_bad_value_gets_its_true_cause(server, path, fields, message):
    assert complaint(server, path, **fields) == message


def test_a_stop_string_ends_a_message_and_a_response(server):
    server.say("One. Two.")
    fields = {"stop": " Two", "enable_thinking": False}
    message = server.http.post(MESSAGES, json={"messages": HELLO, **fields}).json()
    assert (message["content"][0]["text"], message["stop_sequence"]) == ("One.", " Two")
    response = server.http.post(RESPONSES, json={"input": HELLO, **fields}).json()
    assert (response["output"][0]["content"][0]["text"], response["status"]) == ("One.", "completed")


@pytest.mark.parametrize("path", sorted(CONVERSATIONS))
@pytest.mark.parametrize("continues", [False, True])
def test_continuing_a_final_message_can_be_chosen(server, path, continues):
    turns = [*HELLO, {"role": "assistant", "content": "Once upon"}]
    body = {"input" if path == RESPONSES else "messages": turns, "continue_final_message": continues}
    server.http.post(path, json=body).raise_for_status()
    assert server.prompts[0].endswith("Once upon") == continues
