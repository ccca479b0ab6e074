"""Turns of the far families, through the template, the tokenizer, the grammar, the parser and the prefix cache."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings

from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.text.grammar.notations.grammar import Grammar
from ninfer_cli.text.prompt.messages import parse_conversation
from ninfer_cli.text.tokens.plain_mark import PLAIN_MARK
from tests.engine.request.scripted import SCHEMA, TOOLS, WRITE, far_model, tool
from tests.support.far_text import FAMILIES, MODELS, written
from tests.support.real_text import real_template
from tests.text.prompt import histories
from tests.text.prompt.histories import calling, result, said, shown_words

CALLS = [("write", {"path": "a", "text": ' "é" \\n {a:1}, <b>\n'})]
STRICT = [tool("write", WRITE, strict=True), tool("ping")]
PERSON = {"type": "object", "properties": {"n": {"type": "string"}}, "required": ["n"]}
NESTED = {
    "type": "object",
    "properties": {
        "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}, "minItems": 1, "maxItems": 2},
        "one": {"oneOf": [{"const": "all"}, {"type": "boolean"}]},
        "pair": {"type": "array", "prefixItems": [{"const": "a"}, {"type": "null"}], "items": False},
        "empty": {"type": "object", "additionalProperties": False},
    },
    "required": ["rows", "one", "pair", "empty"],
    "$defs": {
        "row": {
            "type": "object",
            "properties": {"id": {"type": "string", "pattern": "^[a-c]{2}$"}, "n": {"enum": [1, 2]}},
            "required": ["id"],
            "additionalProperties": False,
        }
    },
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return far_model(*request.param)


def prepare(model, history, tools=histories.TOOLS, **options):
    return model.frontend.prepare(parse_conversation(history, tools), Settings(parse_tools=True, **options))


@pytest.mark.parametrize("thought", [None, "Hm."])
@pytest.mark.parametrize(
    ("tools", "options"),
    [(TOOLS, {}), (TOOLS, {"tool_choice": "required"}), (STRICT, {}), (TOOLS, {"json_schema": PERSON})],
)
def test_calls_are_read_and_allowed(model, thought, tools, options):
    outcome = model.turn(model.prepare(tools, thinking=bool(thought), **options), thought, calls=CALLS)
    assert (outcome.reasoning, outcome.text, outcome.calls) == (thought or "", "", CALLS)
    assert outcome.reply.made_calls


def test_the_choice_none_bans_the_marker_or_else_hides_the_tools(model):
    request = model.prepare(TOOLS, tool_choice="none")
    opening = model.tokenizer.encode(model.tokenizer.syntax.call_open)
    banned = [token_id for token_id, _ in request.sampling.biases]
    assert banned == (opening if len(opening) == 1 else [])
    assert request.prompt.text == model.prepare(TOOLS if banned else None).prompt.text


@pytest.mark.parametrize("tools", [TOOLS, STRICT])
def test_text_before_a_call(model, tools):
    outcome = model.turn(model.prepare(tools), "Hm.", "I will.", [("ping", {})])
    assert (outcome.reasoning, outcome.text, outcome.calls) == ("Hm.", "I will.", [("ping", {})])


@pytest.mark.parametrize("thought", [None, "Hm."])
@pytest.mark.parametrize(
    ("tools", "options"),
    [(None, {}), (STRICT, {}), (None, {"json_schema": PERSON}), (TOOLS, {"json_schema": PERSON})],
)
def test_an_answer(model, thought, tools, options):
    text = json.dumps({"n": "".join(model.tokenizer.syntax.parsed_markers) if options else "a"}, ensure_ascii=False)
    outcome = model.turn(model.prepare(tools, thinking=bool(thought), **options), thought, text)
    assert (outcome.reasoning, outcome.text, outcome.calls, outcome.reason) == (thought or "", text, [], "stop-token")


@pytest.mark.parametrize("thought", [None, "Hm."])
def test_a_given_grammar_keeps_its_whitespace(model, thought):
    request = model.prepare(thinking=bool(thought), grammar=Grammar("regex", "\n\n a+ "))
    assert model.turn(request, thought, "\n\n aa ").text == "\n\n aa "


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("schema", [SCHEMA, NESTED])
def test_whatever_is_sampled_a_forced_call_fits(model, schema, seed):
    tools = [tool("fill", schema, strict=True), tool("fill_in")]
    outcome = model.answer([], tools, wanders=True, seed=seed, tool_name="fill")
    [(name, arguments)] = outcome.calls
    assert (name, outcome.text) == ("fill", "")
    jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("spelling", ["nullable", "type list"])
@pytest.mark.parametrize("nulls", [False, True])
def test_a_strict_tool_takes_null_where_its_schema_does(model, spelling, nulls):
    def or_null(kind, **more):
        return more | ({"type": kind, "nullable": True} if spelling == "nullable" else {"type": [kind, "null"]})

    members = {"s": or_null("string"), "n": or_null("integer"), "e": or_null("string", enum=["a", None])}
    members |= {"o": or_null("object", properties={"k": or_null("boolean")}), "l": or_null("array", items={})}
    members |= {"never": or_null("string", enum=["a"]), "nullable": {"type": "integer", "nullable": False}}
    values = {"s": "b", "n": 1, "e": "a", "o": {"k": None}, "l": [1]}
    calls = [("f", (dict.fromkeys(values) if nulls else values) | {"never": "a", "nullable": 2})]
    tools = [tool("f", or_null("object", properties=members, required=list(members)), strict=True)]
    assert model.turn(model.prepare(tools, thinking=False, max_new=400), calls=calls).calls == calls


def test_whatever_is_sampled_a_strict_call_fits(model):
    request = model.prepare([tool("fill", SCHEMA, strict=True)], thinking=False, max_new=300)
    start = written(model.form, request.prompt.text, calls=[("fill", {"size": 1})]).partition("size")[0]
    jsonschema.validate(model.run(request, start, wanders=True).calls[0][1], SCHEMA)


def test_the_budget_ends_the_reasoning_before_a_forced_call(model):
    outcome = model.answer("111", TOOLS, thinking=True, thinking_budget=3, tool_name="ping")
    assert (outcome.reasoning[:3], outcome.text, outcome.calls) == ("111", "", [("ping", {})])


def test_only_the_answers_tokens_have_logprobs(model):
    outcome = model.turn(model.prepare(top_logprobs=0), "Hm.", "So 1")
    assert model.tokenizer.decode(one.token_id for piece in outcome.pieces for one in piece.logprobs) == "So 1"


def test_an_answer_is_continued(model):
    request = prepare(model, [said("user", "Hi"), said("assistant", "One,")], None, continue_final=True)
    assert (request.prompt.text[-4:], model.run(request, " two<|im_end|>").text) == ("One,", " two")


def test_each_request_of_an_agent_resumes_from_the_one_before(model):
    """The model's turns come back changed: the template trims its reasoning, or drops it."""
    history, tokenizer = [said("system", "Be brief."), said("user", "Count.")], model.tokenizer

    def step(text="", calls=()):
        outcome = model.turn(request := prepare(model, history), " Hm. ", text, calls)
        reply = calling(f"call_{len(history)}") if calls else said("assistant", "")
        history.append(reply | {"content": outcome.text, "reasoning_content": "Hm."})
        history.extend([result(f"call_{len(history) - 1}", "Result")] if calls else [said("user", "Go on.")])
        return tokenizer.decode(request.prompt.token_ids[outcome.reply.sequence.reused :])

    step(calls=[("f", {"n": 0})])
    second, third, fourth = step("First.", [("f", {"n": 0})]), step("Done."), step("More.")
    assert ("Count." in second, second.count("Result"), third.count("Result"), "Count." in fourth) == (
        False,
        1,
        1,
        False,
    )
    whole = prepare(model, history[:6]).prompt.text
    assert re.findall("Hm|First|Result", whole)[-3:] == [
        "Hm" if FAMILIES[model.form].thinks_in_loops else "Result",
        "First",
        "Result",
    ]
    history[1:] = [said("user", "Another question.")]
    if model.form in ("gemma", "harmony"):  # The others have no state, so they need no breakpoint.
        assert "Be brief." not in step("Yes.")


@settings(max_examples=30, derandomize=True, deadline=None)
@given(history=histories.HISTORIES)
def test_any_history_renders_with_all_that_was_said(model, history):
    text = prepare(model, history).prompt.text
    assert [word for word in shown_words(history) if word not in text] == []
    assert PLAIN_MARK not in text


def test_a_user_cannot_write_control_tokens(model):
    text = "".join(FAMILIES[model.form].special + FAMILIES[model.form].added)
    prompts = (prepare(model, [said("user", one), calling("a"), result("a", one)]).prompt for one in (text, "Hi"))
    spelled, plain = ([id for id in one.token_ids if id in model.tokenizer.added_tokens] for one in prompts)
    assert spelled == plain


def test_a_marker_that_the_model_quotes_in_other_tokens_stays_text(model):
    tokenizer = model.tokenizer
    text = "Use " + " a > b ".join(one for one in tokenizer.syntax.quotable if tokenizer.token_id(one)) + "."
    spelled = tokenizer.as_plain(text)
    outcome = model.turn(model.prepare(TOOLS), spelled, spelled, [("write", {"path": spelled})])
    assert (outcome.reasoning, outcome.text, outcome.calls) == (text, text, [("write", {"path": text})])
    assert len(text) > len("Use .")


def test_a_stop_string_may_be_a_quoted_marker():
    model = far_model("harmony")
    outcome = model.turn(model.prepare(stop=["<|start|>"]), "Hm.", model.tokenizer.as_plain("a<|start|>b"))
    assert (outcome.text, outcome.reason) == ("a", "stop-string")


@pytest.mark.llama_cpp
def test_gemma_is_shown_parameters_that_are_named_like_keywords():
    def prompt(suffix):
        names = {name + suffix: {"type": "string"} for name in ("description", "type", "required", "nullable")}
        inner = {"type": "object", "properties": names}
        outer = names | {"properties" + suffix: inner, "list": {"type": "array", "items": inner}}
        return far_model("gemma", True).prepare([tool("f", {"type": "object", "properties": outer})]).prompt

    assert prompt("").text == prompt("_x").text.replace("_x", "")
    assert prompt("").token_ids == far_model("gemma", True).tokenizer.encode(prompt("").text)


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.llama_cpp)])
def test_gpt_oss_gets_an_effort_that_it_knows_and_any_tool(real):
    tools = [tool("f", {"properties": {"n": {"enum": [1, 2], "default": 1}}})]
    prompts = [far_model("harmony", real).prepare(tools, reasoning_effort=one).prompt for one in ("minimal", "max")]
    assert ("Reasoning: low" in prompts[0].text, "Reasoning: high" in prompts[1].text) == (True, True)


def test_harmonys_headers_stay_after_a_raw_prompt_and_stop_strings_pass_over_them():
    model, text = far_model("harmony"), "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
    assert model.run(model.frontend.prepare_raw(["Hi"], Settings()), text + "<|return|>").text == text
    outcome = model.turn(model.prepare(stop=["final"]), "Hm.", "The final word")
    assert (outcome.text, outcome.reason) == ("The ", "stop-string")


@pytest.mark.llama_cpp
@pytest.mark.parametrize("form", [form for form in FAMILIES if form != "deepseek-fenced"])
@pytest.mark.parametrize("length", [2, 4, 6])
def test_a_tool_loop_renders_as_in_transformers(form, length):
    render = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    model, call = far_model(form, True), calling("a") | {"reasoning_content": "Hm."}
    history = [said("system", "Be brief."), said("user", "«Two»"), call, result("a", '{"n": 1}')]
    history = [*history, said("assistant", "One."), said("user", "Go on.")][:length]
    tools = None if form == "deepseek" else histories.TOOLS  # Its template shows none, so they would become text.
    variables = {"add_generation_prompt": True, "enable_thinking": True, **model.tokenizer.named_tokens}
    given = [one | {"thinking": "Hm."} if one is call else one for one in history]
    [[expected], _] = render([given], tools, chat_template=real_template(FAMILIES[form].real), **variables)
    assert prepare(model, history, tools).prompt.text == expected
