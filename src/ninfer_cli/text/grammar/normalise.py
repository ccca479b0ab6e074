"""Rewrites a client's JSON schema into the form that llguidance takes."""

import json
from typing import Any

from ninfer_cli.text.grammar.schemas import ANNOTATIONS, GrammarError, Schema, type_names

ENFORCED_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
"""Any other format is an annotation, as JSON Schema says of those that a validator does not know."""
MAX_BOUND = 9 * 10**18
"""llguidance handles numeric bounds as 64-bit integers, so larger ones, such as a C type's range, are clamped."""

_HOLD_SCHEMAS = frozenset(
    ("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "propertyNames")
) | {"additionalProperties", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_APPLIES_TO = {
    **dict.fromkeys(("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"), "array"),
    **dict.fromkeys(("propertyNames", "unevaluatedProperties", "dependencies"), "object"),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), "object"),
}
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


def without_inert_keywords(schema: Schema) -> Schema:
    """Drop the keywords that rule out no value, which llguidance would refuse by name.

    Bounds are clamped to `MAX_BOUND`, and OpenAPI's `nullable` becomes the type null.
    """
    cleaned: Schema = _clean(schema, renumber="/anyOf/" not in json.dumps(schema))
    return cleaned


def arguments_schema(parameters: Schema) -> Schema:
    """A tool's schema without inert keywords. A call's arguments are an object, whatever other types it lists."""
    schema = without_inert_keywords(parameters)
    return schema | {"type": "object"} if "object" in type_names(schema) else schema


def _clean(value: Any, renumber: bool) -> Any:
    """`renumber` says that no `$ref` names a member of an `anyOf` by its index."""
    if isinstance(value, list | tuple):
        return [_clean(member, renumber) for member in value]
    if not isinstance(value, dict):
        return value
    schema: Schema = {}
    for key, member in value.items():
        if key in _HOLD_NAMED_SCHEMAS and isinstance(member, dict):
            schema[key] = {name: _clean(one, renumber) for name, one in member.items()}
        elif key in ("minimum", "exclusiveMinimum") and type(member) in (int, float):
            schema[key] = max(member, -MAX_BOUND)
        elif key in ("maximum", "exclusiveMaximum") and type(member) in (int, float):
            schema[key] = min(member, MAX_BOUND)
        elif member is not None or key == "const":  # Serialisers write null for a keyword that is not set.
            schema[key] = _clean(member, renumber) if key in _HOLD_SCHEMAS else member
    if schema.pop("nullable", None) is True and (types := type_names(schema)):
        schema["type"] = list(dict.fromkeys([*types, "null"]))
    if renumber and isinstance(choices := schema.get("anyOf"), list):  # zod spells `undefined` as {"not": {}}.
        schema["anyOf"] = [one for one in choices if one != {"not": {}}] or choices
    return {key: member for key, member in schema.items() if not _is_inert(key, member, schema)}


def _is_inert(key: str, value: Any, schema: Schema) -> bool:
    types = schema.get("type")
    if key in _APPLIES_TO and types and _APPLIES_TO[key] not in (types if isinstance(types, list) else [types]):
        return True
    match key:
        case "format":
            return value not in ENFORCED_FORMATS
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "contains" | "minContains" | "maxContains":
            return "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" not in schema)
        case "propertyNames":
            return _allows_all(value) or (_allows_all(value, "type") and value["type"] == "string")
        case "unevaluatedProperties":
            return _allows_all(value) or "additionalProperties" in schema
        case "unevaluatedItems":
            return _allows_all(value)
        case "dependentRequired" | "dependentSchemas" | "dependencies":
            return isinstance(value, dict) and all(one == [] or _allows_all(one) for one in value.values())
        case "if" | "then" | "else":
            return "if" not in schema or all(_allows_all(schema.get(branch, True)) for branch in ("then", "else"))
        case "not":
            return value is False
        case "minProperties":
            return bool(value == 0)
        case "patternProperties" | "allOf":
            return value in ({}, [])
    return False


def _allows_all(schema: object, *besides: str) -> bool:
    """Whether a schema has only annotations, and the keywords `besides`."""
    return schema is True or (isinstance(schema, dict) and schema.keys() - ANNOTATIONS <= set(besides))
