"""What a JSON schema says of a value's type. Schemas come from clients, so no shape of one is an error here."""

from itertools import islice
from typing import Any
from urllib.parse import unquote

from ninfer_cli.base.errors import NinferError

Schema = dict[str, Any]

MAX_STEPS = 4096
"""The most subschemas and `enum` members that are examined for one value."""
MAX_KEYWORDS = 128
INEXACT = "allOf"
"""The key that marks a branch which allows more than its schema did."""
GUESSED = "x-guessed"
"""The key that marks a branch whose schema named no type."""
ANNOTATIONS = frozenset(
    ("title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id", "$defs", "definitions")
)
_TYPE_OF = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class GrammarError(NinferError):
    """A JSON schema, a grammar or a tool choice cannot be enforced."""


def branches(schema: object, root: Schema) -> list[Schema]:
    """The alternatives that `schema` allows, each with one `type` and with no `$ref`, `anyOf`, `oneOf` or `enum`.

    A member of an `enum` becomes a `const`. Where nothing hints at a type, it is "string".
    """
    found: list[Schema] = []
    work: list[tuple[Schema, list[Any]]] = [({}, [schema])]  # What is known of a branch, and what else applies to it.
    steps = 0
    while work and (steps := steps + 1) < MAX_STEPS:
        known, pending = work.pop()
        if not pending:
            found += _typed(known)
            steps += len(known["enum"]) if isinstance(known.get("enum"), list) else 0
            continue
        own = dict(islice(pending[0].items(), MAX_KEYWORDS)) if isinstance(pending[0], dict) else {}
        if len(own) == MAX_KEYWORDS or len(known) >= MAX_KEYWORDS:
            known, own = known | {INEXACT: []}, {}
        pending = [*_list(own.pop("allOf", None)), *pending[1:MAX_STEPS]]
        if "$ref" in own:
            pending.append(follow(own.pop("$ref"), root))
        if "anyOf" in own and "oneOf" in own:
            pending.append({"oneOf": own.pop("oneOf")})
        options = _list(own.pop("anyOf", None) or own.pop("oneOf", None)) or [{}]
        known = _merged(known, own)
        steps += len(options) + (len(pending) + len(properties(known))) // 16
        work += [(known, [option, *pending] if option else pending) for option in reversed(options)]
    return [*found, {"type": "string", INEXACT: []}] if work else found


def property_branches(parameters: Schema, key: str) -> list[Schema]:
    """The alternatives for one member of the object that `parameters` describes."""
    objects = branches(parameters, parameters)
    declared = [members[key] for one in objects if key in (members := properties(one))]
    others = [one.get("additionalProperties") for one in objects]
    return branches({"anyOf": declared or others}, parameters)


def is_any_string(branch: Schema) -> bool:
    """Whether every string fits one of the alternatives that `branches` gives."""
    return branch["type"] == "string" and not branch.keys() & {"const", "minLength", "maxLength", "pattern", "format"}


def declared_names(parameters: Schema) -> set[str]:
    """The names of the members that the schema of an object declares."""
    return {key for one in branches(parameters, parameters) for key in properties(one)}


def properties(schema: Schema) -> Schema:
    members = schema.get("properties")
    return members if isinstance(members, dict) else {}


def _list(value: object) -> list[Any]:
    return list(value[:MAX_STEPS]) if isinstance(value, list | tuple) else []


def follow(reference: object, root: Schema) -> object:
    """What a reference within the document points at. One that leads nowhere allows anything, and says so."""
    start, *steps = unquote(str(reference)).split("/")
    target: Any = root
    try:
        for step in steps:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return {"$dynamicRef": reference}
    return target if start == "#" else {"$dynamicRef": reference}


def _merged(known: Schema, more: Schema) -> Schema:
    merged = known | more
    for key in known.keys() & more.keys() - ANNOTATIONS:
        if key == "type":
            merged[key] = [name for name in type_names(more) if name in type_names(known)] or more[key]
        elif known[key] != more[key]:
            merged[INEXACT] = []
    if properties(known) and "properties" in more:
        merged["properties"] = properties(known) | properties(more)
    return merged


def type_names(schema: Schema) -> list[str]:
    given = schema.get("type")
    names = [given] if isinstance(given, str) else [name for name in _list(given) if isinstance(name, str)]
    return [*names, "null"] if names and schema.get("nullable") is True else names


def _typed(schema: Schema) -> list[Schema]:
    types = type_names(schema)
    rest = {key: value for key, value in schema.items() if key not in ("enum", "nullable")}
    if "const" in schema or _list(schema.get("enum")):
        members = [schema["const"]] if "const" in schema else _list(schema["enum"])
        constants = [rest | {"const": member, "type": _TYPE_OF.get(type(member), "null")} for member in members]
        return [one for one in constants if one["type"] != "string" or "string" in (types or ["string"])]
    hinted = "object" if "properties" in schema else "array" if "items" in schema else "string"
    return [rest | {"type": name} for name in types[:8]] or [rest | {"type": hinted, GUESSED: True}]
