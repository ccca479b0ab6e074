"""Finds the schema for an answer in what a user gives as one, which is often a piece of an API request."""

from ninfer_cli.text.errors import GrammarError
from ninfer_cli.text.grammar.schemas import ANNOTATIONS, Schema

_WRAPPER_KEYS = ("response_format", "format", "json_schema", "schema", "function", "parameters", "input_schema")
_WRAPPER_TYPES = ("json_schema", "json_object", "function")
_CONSTRAINTS = frozenset(
    ("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if", "format", "pattern", "multipleOf")
).union(
    ("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
    ("items", "prefixItems", "minItems", "maxItems", "minLength", "maxLength"),
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)


def answer_schema(document: Schema) -> Schema:
    """Unwrap a `response_format`, its `json_schema` or a tool's definition, and refuse what is no schema at all."""
    wrapper_type = document.get("type") in _WRAPPER_TYPES
    inner = [key for key in _WRAPPER_KEYS if isinstance(document.get(key), dict)]
    if not wrapper_type and _CONSTRAINTS.intersection(document).difference(inner):
        return document
    if inner:
        return answer_schema(document[inner[0]])
    if document.get("type") == "json_object":
        return {"type": "object"}
    if unknown := [key for key in map(str, document) if key not in ANNOTATIONS and not key.startswith("x-")]:
        raise GrammarError(
            f"the JSON schema would enforce nothing: it has {unknown[0][:40]!r}, but no type or properties; "
            'write it as {"type": "object", "properties": {...}}'
        )
    return document
