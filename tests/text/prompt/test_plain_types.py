"""Templates that write out only a parameter's own type still show nested and optional parameters."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.text.prompt.messages import from_prompt
from ninfer_cli.text.prompt.plain_types import MAX_INLINED_CHARACTERS, PlainTypes
from tests.support import far_text
from tests.text.samples import resources

SHALLOW = """
{%- macro show(one) %}{{ one.type }}{{ one.description }}{{ '?' if one.nullable }}{{ one.enum }}
{%- for key, member in (one.properties or {}).items() %} {{ key }}({{ show(member) }}){% endfor %}
{{- show(one['items']) if 'items' in one }}{% endmacro %}
{%- for tool in tools or [] %}{{ tool.function.name }}{{ show(tool.function.parameters) }}{% endfor %}."""


class Edit(BaseModel):
    mode: Literal["add", "cut"] | None


class Change(BaseModel):
    edits: list[Edit] | None


MODE = {"type": "string", "enum": ["add", "cut"], "nullable": True}
EDIT = {"type": "object", "title": "Edit", "properties": {"mode": MODE | {"title": "Mode"}}, "required": ["mode"]}
PLAIN = {"type": "object", "properties": {"edits": {"type": "array", "items": EDIT, "nullable": True}}}
LISTED = EDIT | {"properties": {"mode": {"type": ["string", "null"], "enum": ["add", "cut", None]}}}
TYPE_LISTS = {"properties": {"edits": {"type": ["array", "null"], "items": {"allOf": [LISTED]}}}}


@pytest.mark.parametrize("parameters", [Change.model_json_schema(), TYPE_LISTS], ids=["pydantic", "type lists"])
@pytest.mark.parametrize(
    "form", [None, *(pytest.param(one, marks=pytest.mark.llama_cpp) for one in ("gemma", "harmony"))]
)
def test_the_prompt_is_that_of_the_plain_spelling(parameters, form):
    files = far_text.resources(form, True) if form else resources() | {"chat_template.jinja": SHALLOW.encode()}
    template = Frontend(files.get).template
    given, plain = (
        template.render(from_prompt("Hi", [{"name": "f", "parameters": one | {"required": ["edits"]}}])).text
        for one in (parameters, PLAIN)
    )
    assert (given, "cut" in given) == (plain, True)


def prompt_with(form, parameter):
    tool = {"name": "f", "parameters": {"type": "object", "properties": {"x": parameter}, "required": ["x"]}}
    return Frontend(far_text.resources(form, True).get).template.render(from_prompt("Hi", [tool])).text


@pytest.mark.llama_cpp
@pytest.mark.parametrize("form", ["gemma", "harmony"])
def test_a_parameter_that_may_be_null_says_so(form):
    for kind in ("string", "integer", "number", "boolean", "array", "object"):
        assert "null" in prompt_with(form, {"anyOf": [{"type": kind}, {"type": "null"}]})
        assert "null" not in prompt_with(form, {"type": kind})
    assert "null" in prompt_with(form, {"type": ["string", "null"], "enum": ["c", "f", None]})
    assert "null" in prompt_with(form, {"type": ["object", "null"], "properties": {"a": {"type": "string"}}})


@pytest.mark.llama_cpp
def test_gemma_is_not_shown_the_keywords_of_a_free_object_as_its_members():
    free = {"type": "object", "additionalProperties": True}
    for parameter in (free, {"anyOf": [free, {"type": "null"}], "default": None}):
        assert "additionalProperties" not in prompt_with("gemma", parameter)


@pytest.mark.parametrize("reference", ["#", "#/$defs/0", "#/$defs/absent", "#/type", 7, ["#"]])
def test_references_that_recur_multiply_or_lead_nowhere_stay_small(reference):
    levels = {
        str(level): {"properties": {key: {"$ref": f"#/$defs/{(level + 1) % 12}"} for key in "abcdefgh"}}
        for level in range(12)
    }
    parameters = {"type": "object", "properties": {"p": {"$ref": reference}}, "$defs": levels}
    tools = list(map(PlainTypes().tool, [{"function": {"name": "f", "parameters": parameters}}] * 4))
    assert len(json.dumps(tools)) < 2 * MAX_INLINED_CHARACTERS
