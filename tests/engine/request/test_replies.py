"""Replies with tools, grammars and log probabilities, on the real runtime."""

import json

import jsonschema
import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.reply import Reply
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.text.grammar import limits as schema_limits
from ninfer_cli.text.grammar.schemas import GrammarError
from ninfer_cli.text.prompt.messages import parse_conversation
from ninfer_cli.text.tokens.length_check import ContextOverflowError
from tests.engine.request.scripted import END, SCHEMA, TOOLS, WRITE, model, tool
from tests.text.samples import VOCABULARY, call

TAGS = ["plain text", "added", "special"]


@pytest.mark.parametrize("tags", TAGS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_arrive_however_their_tags_are_spelled_and_strings_are_never_quoted(tags, choice):
    written = {"text": '  say("🙂") </parameter> </tool_call>\n', "path": "123"}
    script = f"Hm\n</think>\n\n{call('write', **written)}\n{call('ping')}{END}"
    outcome = model(tags).answer(script, TOOLS, thinking=True, tool_choice=choice)
    assert (outcome.reasoning, outcome.text, outcome.calls) == ("Hm\n", "", [("write", written), ("ping", {})])
    assert outcome.reply.made_calls
    assert outcome.reply.reasoning_tokens == len(model(tags).tokenizer.encode("Hm\n</think>"))


@pytest.mark.parametrize("settings", [{}, {"json_schema": {"const": 4}}, {"tools": TOOLS}])
def test_the_model_may_open_the_reasoning_itself(settings):
    opener = model(opens=False)
    outcome = opener.answer(f"<think>\nHm\n</think>\n\n4{END}", thinking=True, top_logprobs=0, **settings)
    assert (outcome.reasoning, outcome.text) == ("Hm\n", "4")
    assert outcome.reply.reasoning_tokens == len(opener.tokenizer.encode("<think>\nHm\n</think>"))
    assert [one.token_id for piece in outcome.pieces for one in piece.logprobs] == opener.tokenizer.encode("4")
    assert [opener.prepare(thinking=thinking).sampling.temperature for thinking in (True, False)] == [1.0, 0.7]


def test_a_budget_closes_reasoning_that_the_model_opened():
    outcome = model(opens=False).answer("<think>\n" + "1" * 300, thinking=True, thinking_budget=5)
    assert outcome.reasoning.startswith("111\n\n Considering")


def test_a_grammar_lets_no_answer_start_where_it_does_not_see_it():
    outcome = model().answer("Hm</think>x", thinking=True, json_schema={"const": 1}, max_new=30)
    assert "x" not in outcome.reasoning + outcome.text
    assert outcome.text in ("", "1")


@pytest.mark.parametrize("opens", [True, False])
@pytest.mark.parametrize("begun", [{"reasoning_content": "Let me"}, {"content": "<think>\nLet me"}])
def test_a_message_with_only_reasoning_is_continued_inside_it(begun, opens):
    conversation = parse_conversation([{"role": "user", "content": "Hi"}, {"role": "assistant", **begun}])
    request = model(opens=opens).frontend.prepare(conversation, Settings(continue_final=True))
    assert request.prompt.text.endswith("Hi<|im_end|>\n<|im_start|>assistant\n<think>\nLet me")
    outcome = model(opens=opens).run(request, f" see.\n</think>\n\nFour.{END}")
    assert (outcome.reasoning, outcome.text) == (" see.\n", "Four.")


@pytest.mark.parametrize("strict", [{"write"}, {"ping"}, {"write", "ping"}])
@pytest.mark.parametrize("slipped", ["path", "text"])
def test_a_closing_tag_on_the_values_line_ends_it_beside_a_strict_tool(strict, slipped):
    tools = [tool("write", WRITE, strict="write" in strict), tool("ping", strict="ping" in strict)]
    written = {"path": "path", "text": "<parameter>a</parameter>\nb</parameter>\n</b> text"}
    first = call("write", **written).replace(f"{slipped}\n</parameter>", f"{slipped}</parameter>")
    outcome = model().answer(f"{first}\n{call('write', path='y')}{END}", tools)
    assert outcome.calls == [("write", written), ("write", {"path": "y"})]


def test_a_strict_tool_does_not_keep_calls_to_others_from_repair():
    script = call("write", path="x", text="y").replace("x\n</parameter>", "x") + END
    outcome = model().answer(script, [*TOOLS, tool("f", SCHEMA, strict=True)])
    assert outcome.calls == [("write", {"path": "x", "text": "y"})]


@pytest.mark.parametrize(("written", "value"), [('["u", "v"]', ["u", "v"]), ("u v", "u v")])
def test_a_strict_parameter_may_be_a_string_or_an_array(written, value):
    tools = [tool("f", {"properties": {"a": {"type": ["string", "array"], "items": {"type": "string"}}}}, strict=True)]
    assert model().answer(call("f", a=written) + END, tools).calls == [("f", {"a": value})]


def test_a_turn_that_ends_inside_a_streaming_call_counts_as_cut_off():
    script = call("write", path="a", text="1" * 300).partition("1\n</parameter>")[0] + END
    outcome = model().answer(script, TOOLS, max_new=900)
    assert (outcome.reason, outcome.reply.made_calls, outcome.calls) == ("output-limit", False, [])


def test_a_template_that_teaches_json_gets_json_forced():
    script = f'<tool_call>\n{{"name": "write", "arguments": {{"path": "a"}}}}\n</tool_call>{END}'
    assert model(xml=False).answer(script, TOOLS, tool_choice="required").calls == [("write", {"path": "a"})]


def test_a_call_before_the_reasoning_closes():
    outcome = model().answer(f"Hm\n{call('ping')}{END}", TOOLS, thinking=True)
    assert (outcome.reasoning, outcome.calls, outcome.reply.made_calls) == ("Hm", [("ping", {})], True)


def test_the_limit_inside_a_call_is_a_limit():
    script = f"{call('ping')}\n{call('write', path='1' * 100)}"
    outcome = model().answer(script, TOOLS, max_new=100)
    assert (outcome.reason, outcome.reply.made_calls, outcome.calls) == ("output-limit", False, [("ping", {})])


def test_one_call_ends_the_reply_if_more_are_not_wanted():
    outcome = model().answer(call("ping") * 2, TOOLS, parallel_tool_calls=False)
    assert (outcome.reason, outcome.reply.made_calls, outcome.calls) == ("stop-token", True, [("ping", {})])
    assert sum(len(piece.token_ids) for piece in outcome.pieces) < len(model().tokenizer.encode(call("ping")))


@pytest.mark.parametrize("settings", [{"parse_tools": False}, {"tool_choice": "none"}])
def test_calls_that_are_not_wanted_stay_text(settings):
    outcome = model("special").answer(call("ping") + END, TOOLS, **settings)
    assert (outcome.text, outcome.calls) == (call("ping"), [])


def test_tools_change_the_sampling():
    [opening] = model().tokenizer.encode("<tool_call>")
    assert model().prepare(TOOLS, thinking=False).sampling.presence_penalty == 0
    assert model().prepare(TOOLS, thinking=False, presence_penalty=1).sampling.presence_penalty == 1
    assert dict(model().prepare(TOOLS, tool_choice="none").sampling.biases)[opening] < -100
    assert model().prepare(TOOLS, tool_choice="none").prompt == model().prepare(TOOLS).prompt


def test_unlisted_tools_can_be_called():
    request = model().frontend.prepare(
        parse_conversation([{"role": "user", "content": "Hi"}], None, (), TOOLS), Settings(parse_tools=True)
    )
    assert "ping" not in request.prompt.text
    assert model().run(request, f"</think>\n{call('ping')}{END}").calls == [("ping", {})]


def validate(value):
    jsonschema.validate(value, SCHEMA, format_checker=jsonschema.FormatChecker(["date"]))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("settings", [{}, {"thinking": True, "thinking_budget": 7}], ids=["at once", "after a budget"])
def test_any_allowed_tokens_make_a_valid_answer(seed, settings):
    outcome = model().answer("", wanders=True, json_schema=SCHEMA, seed=seed, max_new=900, **settings)
    assert outcome.reason == "stop-token"
    validate(json.loads(outcome.text))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("xml", [True, False])
@pytest.mark.parametrize("tags", TAGS)
def test_any_allowed_tokens_make_a_valid_call(seed, xml, tags):
    tools = [tool("f", SCHEMA, strict=True), *TOOLS]
    outcome = model(tags, xml).answer("", tools, wanders=True, tool_name="f", seed=seed, max_new=900)
    [(name, arguments)] = outcome.calls
    assert (name, outcome.text, outcome.reply.made_calls) == ("f", "", True)
    validate(arguments)


def test_a_strict_tool_is_enforced_once_the_model_chooses_to_call():
    tools = [tool("f", SCHEMA, strict=True)]
    assert model().answer(f"No need.{END}", tools).text == "No need."
    outcome = model().answer("Here: <tool_call>", tools, wanders=True, seed=1, parallel_tool_calls=False)
    assert outcome.text == "Here:"
    validate(outcome.calls[0][1])


def test_with_tools_and_a_schema_the_model_calls_or_answers():
    settings = {"tools": TOOLS, "json_schema": {"type": "string"}}
    assert model().answer(call("ping") + END, **settings).calls == [("ping", {})]
    document = json.dumps("<tool_call><function=ping></function></tool_call>")
    assert model().answer(document + END, **settings).text == document


@pytest.mark.parametrize("stop", [END, "<|endoftext|>", "7"])
def test_a_stop_token_cannot_end_the_reasoning_before_a_constrained_answer(stop):
    settings = {"json_schema": {"const": 1}, "stop_token_ids": model().tokenizer.encode("7"), "ignore_eos": True}
    outcome = model().answer(f"Hm{stop} `</think>` {{</think>\n\n1", thinking=True, **settings)
    assert (outcome.text, outcome.reason) == ("1", "stop-token")


def test_the_budget_may_end_in_the_middle_of_a_character():
    outcome = model().answer("🙂", thinking=True, thinking_budget=2, json_schema={"const": 1})
    assert (outcome.reasoning[0], outcome.text) == ("\ufffd", "1")


def test_whitespace_cannot_go_on_for_ever():
    outcome = model().answer("{" + " " * 300, json_schema={"type": "object", "additionalProperties": False})
    assert outcome.text == "{  }"


def test_a_grammar_ends_a_model_that_has_no_stop_token():
    outcome = model(stop_tokens=False).answer("", json_schema={"const": [1]})
    assert (json.loads(outcome.text), outcome.reason) == ([1], "stop-token")


def chain(length, link):
    links = {str(at): link({"$ref": f"#/$defs/{at + 1}"}) for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"type": "wrong"}, "wrong"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"$ref": "other.json"}, "cannot be enforced"),
        ({"title": "a" * schema_limits.MAX_CHARACTERS}, "characters"),
        ({"properties": {str(at): {} for at in range(5000)}}, "4,096 properties"),
        ({"patternProperties": {f"^{at}x": {} for at in range(40)}}, "32 patternProperties"),
        ({"anyOf": [{"pattern": "a"}] * 300}, "256 patterns"),
        (chain(2000, lambda link: {"properties": {"a": link}}), r"levels of \$ref"),
        (chain(40, lambda link: {"anyOf": [link, link], "minimum": 1}), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_any_work(schema, complaint):
    with pytest.raises(GrammarError, match=complaint) as error:
        model().prepare(json_schema=schema)
    assert "\n" not in str(error.value)


def test_the_deepest_references_within_the_limit_compile():
    def nest(link, depth=56):
        return {"additionalProperties": nest(link, depth - 1)} if depth else link

    assert model().prepare(json_schema=chain(16, nest)).matcher is not None


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": {"type": "string", "not": {"const": "x"}}}},
        {"properties": {"a": {"type": "array", "uniqueItems": True}}},
        {"properties": {"a>": {}}},
        {"properties": {"a": {}}, "minProperties": 1},
        {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    ],
)
def test_only_a_strict_tool_is_refused_for_its_schema(parameters):
    with pytest.raises(GrammarError):
        model().prepare([tool("f", parameters, strict=True)])
    assert model().answer(call("f", a="x") + END, [tool("f", parameters)], tool_name="f").calls == [("f", {"a": "x"})]


@pytest.mark.parametrize("settings", [{"tool_choice": "required"}, {"tool_name": "absent", "tools": TOOLS}])
def test_a_choice_needs_its_tool(settings):
    with pytest.raises(GrammarError, match="declare"):
        model().prepare(**settings)


def test_a_grammar_that_fails_midway_fails_that_reply_alone():
    request = model().prepare(json_schema={"const": 1}, thinking=False)
    reply = Reply(model().runtime, request)
    with pytest.raises(GrammarError):
        reply.take(model().tokenizer.encode("2")[0])
    assert not model().runtime.occupancy().waiting
    assert model().run(request.with_seed(-1), "").text == "1"


def test_log_probabilities_cover_the_answers_tokens():
    script = f"Hm</think>\n\n🙂 so{call('ping')}{END}"
    outcome = model().answer(script, TOOLS, thinking=True, top_logprobs=2)
    logprobs = [logprob for piece in outcome.pieces for logprob in piece.logprobs]
    assert [logprob.token_id for logprob in logprobs] == model().tokenizer.encode("🙂 so")
    assert all(len(logprob.best) == 2 and logprob.best[0][0] == logprob.token_id for logprob in logprobs)


def test_a_stray_byte_is_replaced_and_the_end_can_be_ignored():
    tokenizer = model().tokenizer
    stray = next(token_id for token_id in range(256) if tokenizer.token_bytes(token_id) == b"\x80")
    outcome = model().answer([stray, *tokenizer.encode(f"1{END}2")], ignore_eos=True, max_new=4)
    assert (outcome.text, outcome.reason) == ("\ufffd12", "output-limit")


def test_a_prompt_alone_is_read_and_cached():
    prompt = ["1" * 599, *model().tokenizer.encode("2")]
    request = model().frontend.prepare_raw(prompt, Settings(max_new=0))
    assert (request.prompt.text, request.prompt.breakpoints) == ("1" * 599 + "2", (599,))
    outcome = model().run(request, "3")
    assert (outcome.reason, [piece.token_ids for piece in outcome.pieces]) == ("output-limit", [()])
    for cache_prompt, reused in ((False, 0), (True, 599)):
        longer = model().frontend.prepare_raw(["1" * 599 + "45"], Settings(max_new=1, cache_prompt=cache_prompt))
        assert model().run(longer, "3").reply.sequence.reused == reused


def test_overflow_has_its_figures():
    with pytest.raises(ContextOverflowError) as error:
        model().frontend.prepare_raw([1] * 50, Settings()).check_fits(40)
    assert (error.value.tokens, error.value.context) == (50, 40)


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        ([VOCABULARY], {}),
        ([-1], {}),
        (["\ud83d"], {}),
        ([1], {"logit_bias": {VOCABULARY: 1}}),
        ([1], {"logit_bias": {1: float("nan")}}),
        ([1], {"logit_bias": dict.fromkeys(range(2000), 1)}),
        ([1], {"top_logprobs": 21}),
        ([1], {"json_schema": "object"}),
    ],
)
def test_bad_ids_and_values_are_refused(prompt, settings):
    with pytest.raises(NinferError):
        model().frontend.prepare_raw(prompt, Settings(**settings))
