"""Which schemas a grammar matcher takes, and that it then follows them to the end."""

import json
from copy import deepcopy
from datetime import date
from functools import cache
from pathlib import Path
from typing import Annotated

import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib._parsing import type_to_response_format_param

from ninfer_cli.text.grammar.compiler import GrammarCompiler
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.limits import MAX_ALTERNATIVES, MAX_PROPERTIES
from ninfer_cli.text.grammar.normalise import without_inert_keywords
from ninfer_cli.text.grammar.schemas import GrammarError
from ninfer_cli.text.tools.calls import Tool
from tests.text.samples import call, quick, tokenizer

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
ARRAY, OBJECT = {"type": "array", "items": INTEGER}, {"type": "object", "additionalProperties": INTEGER}
FORMS = ["answer", "tags", "json call"]


@cache
def maker():
    return GrammarCompiler(tokenizer())


def accepts(constraints, text):
    matcher = maker().compile(constraints).fresh()
    for token_id in tokenizer().encode(text):
        if not int(matcher.masks([])[0][token_id // 32]) >> token_id % 32 & 1:
            return False
        matcher.take(token_id)
    return matcher.satisfied


def fits(form, schema, value):
    """Whether an object may be written, as an answer or as a strict tool's arguments."""
    if form == "answer":
        return accepts(Constraints(schema), json.dumps(value))
    if form == "tags":
        text = call("f", **{key: one if isinstance(one, str) else json.dumps(one) for key, one in value.items()})
    else:
        text = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': value})}\n</tool_call>"
    return accepts(Constraints(tools={"f": Tool(schema, True)}, must_call=True, xml=form == "tags"), text)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (ARRAY | {"uniqueItems": False}, [1, 1], ["x"]),
        (ARRAY | {"uniqueItems": True, "maxItems": 1}, [1], [1, 1]),
        (ARRAY | {"contains": {"const": 1}, "minContains": 0, "unevaluatedItems": True}, [2], ["x"]),
        (STRING | {"format": "path", "maxLength": 3}, "a/b", "a/bc"),
        (STRING | {"format": "date", "pattern": None, "uniqueItems": True}, "2024-02-29", "2024-13-01"),
        (OBJECT | {"propertyNames": STRING}, {"k": 1}, {"k": "x"}),
        (OBJECT | {"dependentRequired": {"k": []}, "unevaluatedProperties": False}, {"k": 1}, {"k": "x"}),
        (INTEGER | {"if": {"minimum": 1}, "not": False}, 0, 0.5),
        (INTEGER | {"format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**60), 2**63),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, -1.5, 10**39),
        ({"anyOf": [{"not": {}}, INTEGER]}, 1, "x"),
        ({"const": {"format": "path", "uniqueItems": False}}, {"format": "path", "uniqueItems": False}, {}),
    ],
)
def test_keywords_that_rule_out_nothing_are_taken_and_the_rest_still_holds(form, schema, good, bad):
    whole = {"type": "object", "properties": {"format": schema}, "required": ["format"], "minProperties": 0}
    assert fits(form, whole, {"format": good})
    assert not fits(form, whole, {"format": bad})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        ({"maxLength": 200}, "a\n<b>\n</p>", "a" * 201),
        ({"maxLength": 100_000, "pattern": "b"}, "a\n<b>", "a"),
        ({"format": "duration"}, "P1DT2H", "P1H"),
        ({"format": "ipv6"}, "fe80::1", "1::2::3"),
    ],
    ids=["short", "long", "duration", "ipv6"],
)
def test_a_constrained_string_runs_to_the_end(form, rule, good, bad):
    schema = {"type": "object", "properties": {"a": STRING | rule}}
    assert fits(form, schema, {"a": good})
    assert not fits(form, schema, {"a": bad})


class Inner(pydantic.BaseModel):
    secret: pydantic.SecretStr


class Generated(pydantic.BaseModel):
    file: Path
    data: bytes
    day: date
    inner: Inner | None
    count: Annotated[int, pydantic.Field(ge=-(2**63), lt=2**63)]


@pytest.mark.parametrize("form", FORMS)
def test_a_schema_from_pydantic(form):
    value = {"file": "a/b", "data": "x", "day": "2024-01-31", "inner": {"secret": "s"}, "count": 3}
    assert fits(form, Generated.model_json_schema(), value)
    assert not fits(form, Generated.model_json_schema(), value | {"day": "soon"})


SCALARS = st.sampled_from([None, True, 0, 1, "a", "b"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("ab"), inner), max_leaves=4
)


def keywords(inner):
    choices = dict.fromkeys(("not", "if", "then", "else", "contains", "items", "propertyNames"), inner)
    choices |= dict.fromkeys(("additionalProperties", "unevaluatedProperties", "unevaluatedItems"), inner)
    choices |= dict.fromkeys(("minContains", "maxContains", "maxItems", "minProperties"), st.integers(0, 2))
    choices |= dict.fromkeys(("anyOf", "oneOf"), st.lists(inner, min_size=1, max_size=2))
    choices |= dict.fromkeys(("properties", "dependentSchemas"), st.dictionaries(st.sampled_from("ab"), inner))
    choices |= {"type": st.sampled_from(["string", "array", "object", ["array", "null"]]), "const": SCALARS}
    choices |= {"uniqueItems": st.booleans(), "dependentRequired": st.sampled_from([{"a": []}, {"a": ["b"]}])}
    return st.lists(st.one_of(st.tuples(st.just(key), one) for key, one in choices.items()), max_size=4).map(dict)


@quick
@given(keywords(st.recursive(st.booleans(), keywords, max_leaves=3)), st.lists(VALUES, min_size=4, max_size=4))
def test_dropping_keywords_changes_no_verdict(schema, values):
    before = deepcopy(schema)
    validators = [jsonschema.Draft202012Validator(one) for one in (schema, without_inert_keywords(schema))]
    assert schema == before
    for value in [*values, [], [0, 0], {"a": 0}, "a"]:
        assert validators[0].is_valid(value) == validators[1].is_valid(value)


@pytest.mark.parametrize(("form", "count"), [*((form, 510) for form in FORMS), ("tags", MAX_PROPERTIES)])
def test_many_optional_properties_run_to_the_end(form, count):
    schema = {"type": "object", "properties": {f"p{at}": STRING for at in range(count)}}
    assert fits(form, schema, {"p0": "a", f"p{count - 1}": "b"})


@pytest.mark.slow
def test_the_most_optional_properties_run_to_the_end_in_an_answer():
    test_many_optional_properties_run_to_the_end("answer", MAX_PROPERTIES)


def test_a_pattern_with_many_states_runs_to_the_end():
    assert accepts(Constraints(STRING | {"pattern": "[a-m].{24}$"}), json.dumps("the quick brown fox " + "a" * 30))


def test_alternatives_run_to_the_end_or_are_refused_at_once():
    choices = [{"type": "object", "properties": {f"k{at}": STRING}} for at in range(MAX_ALTERNATIVES + 1)]
    assert accepts(Constraints({"anyOf": choices[1:]}), '{"k7": "a"}')
    with pytest.raises(GrammarError, match="1,024 alternatives"):
        maker().compile(Constraints({"anyOf": choices}))


FORMAT = type_to_response_format_param(Inner)
WRAPPER = FORMAT["json_schema"]
FUNCTION = {"name": "f", "parameters": WRAPPER["schema"]}


@pytest.mark.parametrize(
    "wrapped",
    [
        WRAPPER,
        FORMAT,
        {"response_format": FORMAT},
        WRAPPER | {"type": "json_schema", "description": "As in Responses"},
        {"format": {"type": "json_schema", "schema": WRAPPER["schema"]}},
        {"type": "json_object", "schema": WRAPPER["schema"]},
        {"type": "function", "function": FUNCTION},
        {"name": "f", "input_schema": WRAPPER["schema"]},
    ],
)
def test_a_schema_is_enforced_inside_an_api_s_wrapper(wrapped):
    assert fits("answer", wrapped, {"secret": "s"})
    assert not fits("answer", wrapped, {"other": 1})


def test_json_mode_and_schemas_that_only_resemble_wrappers():
    assert accepts(Constraints({"type": "json_object"}), '{"a": 1}')
    assert not accepts(Constraints({"type": "json_object"}), "1")
    assert not accepts(Constraints(INTEGER | {"name": "n", "schema": STRING}), '"a"')
    assert accepts(Constraints({"title": "Anything", "x-note": 1}), "1")


@pytest.mark.parametrize("document", [{"name": "Ann", "age": 3}, {"title": "Dune", "year": 1965}, {"age": INTEGER}])
def test_an_example_in_place_of_a_schema_is_refused(document):
    with pytest.raises(GrammarError, match="would enforce nothing"):
        maker().compile(Constraints(document))
