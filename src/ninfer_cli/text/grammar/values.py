"""What the grammars share that spell a call's arguments in another way than JSON."""

import json
import re
from typing import Any

from ninfer_cli.text.grammar.schemas import INEXACT, GrammarError, Schema, properties
from ninfer_cli.text.tools.arguments import quoted

ANY_ORDER = 64
"""llguidance can track this many members of an object. More must come in the schema's order."""

_DAY = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"([0-9]{2}(0[48]|[2468][048]|[13579][26])|2000)-02-29"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*(\.[A-Za-z0-9]+(-+[A-Za-z0-9]+)*)*"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_PERIOD = r"([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_CLOCK = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"


def _hex_groups(count: int) -> str:
    return f"([0-9a-fA-F]{{1,4}}(:[0-9a-fA-F]{{1,4}}){{0,{count - 1}}})?" if count else ""


_FORMATS = {
    "date": f"{_DAY}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DAY}|{_LEAP_DAY})T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "[0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4}){7}|"
    + "|".join(f"{_hex_groups(before)}::{_hex_groups(7 - before)}" for before in range(8)),
    "duration": rf"P([0-9]+W|{_PERIOD}({_CLOCK})?|{_CLOCK})",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+",
}
APPLICATORS = frozenset((INEXACT, "not", "if", "$dynamicRef"))
OBJECT_RULES = APPLICATORS | {"const", "patternProperties", "propertyNames", "minProperties", "maxProperties"}
OBJECT_RULES |= {"dependentRequired", "dependentSchemas", "dependencies"}


def declared_members(schema: Schema) -> tuple[dict[str, object], int]:
    """The schema of each member of an object, the required ones first, and how many those are."""
    refuse_keywords(schema, OBJECT_RULES)
    required, others = schema.get("required", []), schema.get("additionalProperties", True)
    if not (isinstance(required, list | tuple) and all(isinstance(key, str) for key in required)):
        raise GrammarError("required must be a list of names")
    return dict.fromkeys(required, others) | properties(schema), len(set(required))


def string_conditions(schema: Schema) -> list[str]:
    """Terminals that a string must all match."""
    from llguidance import regex_to_lark

    refuse_keywords(schema, APPLICATORS)
    patterns = []
    shortest, longest = schema.get("minLength", 0), schema.get("maxLength")
    if type(shortest) is not int or type(longest) not in (int, type(None)):
        raise GrammarError("minLength and maxLength must be whole numbers")
    if shortest or longest is not None:
        patterns.append(f"(?s:.{{{shortest},{'' if longest is None else longest}}})")
    if "format" in schema:
        if str(schema["format"]) not in _FORMATS:
            raise GrammarError(f"the format {str(schema['format'])[:40]!r} is not supported")
        patterns.append(_FORMATS[schema["format"]])
    if "pattern" in schema:
        patterns.append(_whole_match(str(schema["pattern"])))
    terminals = [f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns]
    return [quoted(schema["const"]), *terminals] if "const" in schema else terminals


def without(pattern: str) -> str:
    """Text with no match of `pattern`. Bytes follow it, as characters exhaust llguidance beside a `maxLength`."""
    return rf"~(/(?s:.*){pattern}/ ~/[^\s\S]/)"


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    ends = re.search(r"(?<!\\)(\\\\)*\$\Z", pattern) is not None
    inner = pattern[pattern.startswith("^") : len(pattern) - ends]
    return f"{'' if pattern.startswith('^') else '(?s:.*)'}(?:{inner}){'' if ends else '(?s:.*)'}"


def with_root(schema: Any, root: Schema) -> Any:
    """A parameter's schema as a document of its own, in which its references still lead where they did."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    inner = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    text = json.dumps({"allOf": [schema], "$defs": {"parameters": inner}})
    return json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/parameters'))


def refuse_keywords(schema: Schema, keywords: frozenset[str]) -> None:
    if found := sorted(keywords & schema.keys()):
        raise GrammarError(f"this use of {found[0]} is not supported")
