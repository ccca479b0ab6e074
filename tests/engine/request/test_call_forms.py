"""Replies in the forms of Llama 3 and Mistral, through the tokenizer, the grammar and the parser."""

import json

import jsonschema
import pytest

from ninfer_cli.engine.request.settings import MAX_BIAS, Settings
from ninfer_cli.text.grammar.schemas import GrammarError
from tests.engine.request.scripted import END, SCHEMA, TOOLS, WRITE, near_model, tool
from tests.support.near_families import FAMILIES, written

each_family = pytest.mark.parametrize("family", FAMILIES)
CALLS = [("write", {"path": "a", "text": '[TOOL_CALLS]x[ARGS]{"a": "b"} <|python_tag|>\n'}), ("ping", {})]
STRICT = [tool("write", WRITE, strict=True), tool("ping")]
FILL = [tool("fill", SCHEMA, strict=True)]
PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "n": {"type": "integer"}}, "required": ["n"]}


def answer(family, script, tools=None, **settings):
    return near_model(family).answer(script + END, tools, **settings)


@each_family
@pytest.mark.parametrize(
    ("tools", "settings"),
    [(TOOLS, {}), (TOOLS, {"tool_choice": "required"}), (STRICT, {}), (TOOLS, {"json_schema": PERSON})],
)
def test_calls_are_read_and_allowed(family, tools, settings):
    outcome = answer(family, written(family, *CALLS), tools, **settings)
    assert (outcome.text, outcome.calls, outcome.reply.made_calls) == ("", CALLS, True)


@pytest.mark.parametrize(
    ("family", "script"),
    [
        ("llama3", '<|python_tag|>{"name": "write", "parameters": {"path": "a"}}<|eom_id|>'),
        ("mistral-array", '[TOOL_CALLS] [{"name": "write", "arguments": {"path": "a"}}]</s>'),
        ("mistral-named", '[TOOL_CALLS]write[ARGS]{"path": "a"}</s>'),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"tool_name": "write"}, {"json_schema": {"type": "object"}}])
def test_the_other_spellings_of_each_family(family, script, settings):
    outcome = answer(family, script + "more", STRICT, **settings)
    assert (outcome.text, outcome.calls) == ("", [("write", {"path": "a"})])


@each_family
@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_sampled_a_forced_call_fits(family, seed):
    outcome = near_model(family).answer([], FILL, wanders=True, seed=seed, tool_name="fill")
    [(name, arguments)] = outcome.calls
    assert (name, outcome.text) == ("fill", "")
    jsonschema.validate(arguments, SCHEMA)


@pytest.mark.parametrize(
    ("family", "start"),
    [
        ("llama3", '{"name": "fill", "parameters":'),
        ("llama3", ' {"type": "function",\n  "function" : "fill","arguments":'),
        ("llama3", '{"name": "ping", "parameters": {}}; {"name": "fill", "parameters":'),
        ("llama3", '<think>\nHm\n</think>\n\n{"name": "fill", "parameters":'),
        ("llama3", 'So.<|python_tag|>{"name": "f'),
        ("mistral-array", 'So.[TOOL_CALLS][{"name": "f'),
        ("mistral-named", "So.[TOOL_CALLS]ping[ARGS]{}[TOOL_CALLS]f"),
    ],
)
def test_whatever_is_sampled_a_strict_call_fits(family, start):
    outcome = near_model(family).answer(start, [*FILL, tool("ping")], wanders=True, seed=1, max_new=300)
    jsonschema.validate(dict(outcome.calls[:2])["fill"], SCHEMA)


@each_family
@pytest.mark.parametrize("text", ['{"name": "Ada", "parameters": {}}', "Just [text] {here}."])
def test_a_strict_tool_leaves_text_free(family, text):
    outcome = answer(family, text, STRICT)
    assert (outcome.text, outcome.calls) == (text, [])


@each_family
@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (PERSON, '{"name": "write", "n": 1}'),
        (PERSON, '{"name":"Ada [TOOL_CALLS]ping[ARGS]{} <|python_tag|>", "n": 1}'),
        (PERSON, '{\n  "n": 1\n}'),
        ({"type": "array"}, '[{"name": "ping", "arguments": {}}]'),
        ({"type": "object"}, '{"name": "write", "parameters": {"path": 4}}'),
        ({"properties": {"name": {}, "parameters": {}, "n": {}}}, '{"name": "write", "parameters": {}, "n": 1}'),
    ],
)
def test_beside_tools_an_answer_that_fits_its_schema_is_text(family, schema, text):
    outcome = answer(family, text, STRICT, json_schema=schema)
    assert (outcome.text, outcome.calls) == (text, [])


@each_family
@pytest.mark.parametrize("seed", range(6))
def test_beside_a_schema_a_reply_is_a_valid_answer_or_valid_calls(family, seed):
    start = written(family, ("fill", {}))[: seed * 4]
    settings = {"seed": seed, "json_schema": SCHEMA, "parallel_tool_calls": False}
    outcome = near_model(family).answer(start, FILL, wanders=True, **settings)
    [value] = [arguments for _, arguments in outcome.calls] + ([json.loads(outcome.text)] if outcome.text else [])
    jsonschema.validate(value, SCHEMA)


@each_family
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_without_parallel_calls_the_first_ends_the_reply(family, choice):
    outcome = answer(family, written(family, *CALLS), TOOLS, tool_choice=choice, parallel_tool_calls=False)
    assert (outcome.text, outcome.calls, outcome.reason) == ("", CALLS[:1], "stop-token")


@each_family
def test_the_choice_none_suppresses_the_marker(family):
    model = near_model(family)
    [(token_id, bias)] = model.prepare(TOOLS, tool_choice="none").sampling.biases
    assert (model.tokenizer.decode([token_id]), bias) == (model.tokenizer.syntax.call_open, -MAX_BIAS)


def test_a_name_that_a_call_cannot_spell_is_refused():
    with pytest.raises(GrammarError, match="cannot be written in a call"):
        near_model("mistral-named").prepare([tool("a[0]")], tool_choice="required")


def test_mistral_opens_its_own_reasoning():
    outcome = answer("mistral-named", f"[THINK]Hm.[/THINK]{written('mistral-named', *CALLS)}", TOOLS, thinking=True)
    assert (outcome.reasoning, outcome.text, outcome.calls) == ("Hm.", "", CALLS)


def test_under_a_grammar_the_prompt_opens_mistrals_reasoning():
    assert near_model("mistral-named").prepare(json_schema=PERSON).prompt.text.endswith("[/INST][THINK]")
    outcome = answer("mistral-named", 'Hm.[/THINK]"é"', thinking=True, json_schema={"type": "string"})
    assert (outcome.reasoning, outcome.text) == ("Hm.", '"é"')
    for tools, choice in ((TOOLS, "required"), (STRICT, "auto")):
        script = f"Hm.[/THINK]{written('mistral-named', *CALLS)}"
        outcome = answer("mistral-named", script, tools, thinking=True, tool_choice=choice)
        assert (outcome.reasoning, outcome.text, outcome.calls) == ("Hm.", "", CALLS)


def test_the_budget_ends_mistrals_reasoning_before_a_forced_call():
    outcome = answer("mistral-named", "111", TOOLS, thinking=True, thinking_budget=3, tool_name="ping")
    assert (outcome.reasoning[:3], outcome.calls) == ("111", [("ping", {})])


@each_family
def test_a_raw_text_starts_with_one_bos(family):
    frontend, bos = near_model(family).frontend, FAMILIES[family][1][0]
    [bos_id, a] = frontend.tokenizer.encode(bos + "a")
    prompts = [frontend.prepare_raw(parts, Settings()).prompt.token_ids for parts in (["a"], [bos + "a"], [a])]
    assert prompts == [[bos_id, a], [bos_id, a], [a]]
