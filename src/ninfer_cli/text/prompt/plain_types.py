"""Respells tools' schemas for templates that write out only a parameter's own `type`, as Gemma 4's and gpt-oss's do.

Without this, what pydantic and zod write for a nested or an optional parameter would reach the model with no type.
"""

import json
from typing import Any

from ninfer_cli.text.grammar.schemas import Schema, follow, properties, type_names

MAX_DEPTH = 16
MAX_INLINED_CHARACTERS = 1 << 17
"""For all tools together. References can multiply a schema's size at each level."""


class PlainTypes:
    """Inlines references, and turns a choice between one schema and null into that schema with `nullable`."""

    def __init__(self) -> None:
        self._room = MAX_INLINED_CHARACTERS
        self._root: Schema = {}

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool["function"]
        if not (isinstance(parameters := function.get("parameters"), dict) and parameters):
            return tool
        self._root = parameters
        return tool | {"function": function | {"parameters": {"type": "object"} | self._plain(parameters, ("#",), 0)}}

    def _plain(self, schema: Any, inside: tuple[object, ...], depth: int) -> Any:
        """`inside` holds the references that lead here. One that recurs stays a reference."""
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return schema
        if "$ref" in schema and schema["$ref"] not in inside and self._room > 0:
            target = follow(schema["$ref"], self._root)
            if isinstance(target, dict):
                self._room -= len(json.dumps(target))
                return self._plain(target | _without(schema, "$ref"), (*inside, schema["$ref"]), depth + 1)
        for key in ("anyOf", "oneOf", "allOf"):
            choices = schema[key] if isinstance(schema.get(key), list) else []
            others = [one for one in choices if one != {"type": "null"}]
            if len(others) == 1 and isinstance(others[0], dict):
                nullable = {"nullable": True} if len(choices) > 1 else {}
                return self._plain(others[0] | _without(schema, key) | nullable, inside, depth + 1)
        plain = schema | _one_type(schema)
        is_object = plain.get("type") == "object"
        if (members := properties(schema)) or is_object:  # Without any, Gemma's would list the keywords as members.
            plain["properties"] = {key: self._plain(one, inside, depth + 1) for key, one in members.items()}
        shows_null = plain.get("type") in ("string", "array") and "enum" not in plain  # gpt-oss's does only for these.
        if plain.get("nullable") is True and not shows_null:
            plain["description"] = f"{plain.get('description') or ''} May be null.".lstrip()
        if "items" in schema:
            plain["items"] = self._plain(schema["items"], inside, depth + 1)
        return plain


def _without(schema: Schema, key: str) -> Schema:
    return {name: value for name, value in schema.items() if name != key}


def _one_type(schema: Schema) -> Schema:
    """The keywords that replace a list of null and one type, if templates have more to show of that than its name."""
    others = set(names := type_names(schema)) - {"null"}
    if not isinstance(schema.get("type"), list) or others not in ({"string"}, {"array"}, {"object"}):
        return {}
    keywords: Schema = {"type": others.pop()} | ({"nullable": True} if "null" in names else {})
    if isinstance(schema.get("enum"), list):
        keywords["enum"] = [member for member in schema["enum"] if member is not None]
    return keywords
