"""The grammar of Qwen's calls. A string parameter stays bare text: made to quote it, models shorten files."""

import json
import re
from typing import Any

from ninfer_cli.text.grammar.rules import SPELLABLE, Rules, check_name, escaped, json_rule
from ninfer_cli.text.grammar.schemas import GUESSED, INEXACT, GrammarError, Schema, branches, properties
from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.tools.arguments import BRACKETS, quoted
from ninfer_cli.text.tools.calls import Tool

_ANY_ORDER = 64
"""llguidance can track this many parameters. More must come in the schema's order."""
_END = r'"\n</parameter>"'
_GOES_ON = r"~/\n(<parameter=|<\/function>)(?s:.*)/"
_TEXT_RULES = (
    # Free text is read from one closing tag to the next. A tag that starts a line ends it, and one in mid-line does if
    # the call goes on after it. `read_enforced_value` reads the same way.
    "text: only | first more",
    'more: "" | middle more | last',
    r"only[lazy]: /(\n(?s:.*))?\n<\/parameter>/",
    r"first[lazy]: /\n(?s:.*)[^\n]<\/parameter>/",
    rf"middle[lazy]: /((?s:.*)[^\n])?<\/parameter>/ & {_GOES_ON}",
    rf"last[lazy]: /(?s:.*)\n<\/parameter>/ & {_GOES_ON}",
    r"KEY: /[\w.-]{1,64}/",
)
_NO_END = r"~(/(?s:.*)(\n<\/parameter>|<\/parameter>\n(<parameter=|<\/function>))/ ~/[^\s\S]/)"
"""Text with no end of a value in it. Bytes follow that end, as characters exhaust llguidance beside a `maxLength`."""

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
_APPLICATORS = frozenset((INEXACT, "not", "if", "$dynamicRef"))
_OBJECT_RULES = _APPLICATORS | {"const", "patternProperties", "propertyNames", "minProperties", "maxProperties"}
_OBJECT_RULES |= {"dependentRequired", "dependentSchemas", "dependencies"}


class CallRules:
    """Adds the rules for what follows a call's opening marker, with the marker that closes it."""

    def __init__(self, rules: Rules, syntax: Syntax, *, xml: bool) -> None:
        if xml:
            rules.lines += [*_TEXT_RULES, f"unshaped[lazy]: /(?s:.*){escaped(syntax.call_close)}/"]
        self._rules = rules
        self._add = rules.add
        self._end = quoted(("\n</function>\n" if xml else "}\n") + syntax.call_close)
        self._xml = xml

    def body(self, name: str, tool: Tool, *, shaped: bool) -> str:
        """Add a call's rule and return its name. It takes any tags unless `shaped`."""
        if not self._xml:
            head = quoted(f'\n{{"name": {quoted(name)}, "arguments": ')
            return self._add(f"{head} {self._rules.arguments(name, tool)} {self._end}")
        check_name(name)
        head = quoted(f"\n<function={name}>")
        if not shaped:
            return self._add(f"{head} unshaped")
        try:
            members = self._members(tool.parameters) if name in self._rules.typed else None
        except GrammarError as error:
            raise GrammarError(f"the schema of the tool {name[:64]!r} cannot be enforced: {error}") from None
        members = r'("\n<parameter=" KEY ">" text)*' if members is None else members
        return self._add(f"{head} {members} {self._end}")

    def _members(self, parameters: Schema) -> str | None:
        """The rule for the declared parameters, each at most once. None if the schema lets any through."""
        choices = branches({"type": "object"} | parameters, parameters)
        if len(choices) != 1:
            raise GrammarError("it must describe one object, with no choice at its top")
        [schema] = choices
        _refuse(schema, _OBJECT_RULES)
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        if not (isinstance(required, list | tuple) and all(isinstance(key, str) for key in required)):
            raise GrammarError("required must be a list of names")
        declared = dict.fromkeys(required, others) | properties(schema)  # The required ones come first.
        if not declared:
            return None if schema.get("additionalProperties") is True else ""
        members = [self._member(key, member, parameters) for key, member in declared.items()]
        needed = len(set(required))
        if len(members) > _ANY_ORDER:
            return " ".join(member + "?" * (at >= needed) for at, member in enumerate(members))
        name = f"rule{len(self._rules.lines)}"
        steps = [f"{member} {name}::set_bit({at}) %if bit_clear({at})" for at, member in enumerate(members)]
        self._add("\n | ".join([f'"" %if is_ones([0:{needed}])' if needed else '""', *steps]), suffix="::_")
        return f"{name}::0x0"

    def _member(self, key: str, schema: object, root: Schema) -> str:
        """A parameter's rule. It allows only what parses back as valid: beside free text, a number is a string."""
        if not SPELLABLE.fullmatch(key):
            raise GrammarError(f"the parameter name {key[:64]!r} cannot be written in a call")
        choices = branches(schema, root) if schema is not False else []
        strings = [one for one in choices if one["type"] == "string"]
        others = sorted({one["type"] for one in choices} - {"string"})
        if free := [one for one in strings if "const" not in one]:
            others = [name for name in others if name in ("null", *BRACKETS)]
            if len(strings) > 1 and isinstance(schema, dict) and "oneOf" in schema:
                raise GrammarError("oneOf over strings that may overlap is not supported")
        values = []
        brackets = "".join(f"\\{BRACKETS[name]}" for name in others if name in BRACKETS)
        if not brackets and any(not _conditions(one) for one in free):
            values = ["text"]
        else:
            if strings:
                no_json = [f"~/[{brackets}](?s:.*)/", "/(?s:.*)/"] * bool(brackets and free)
                shapes = " | ".join(f"({' & '.join(_conditions(one) + no_json)})" for one in strings)
                values.append(self._add(f'(("\\n" ({shapes})) & {_NO_END}) {_END}', "VALUE"))
            if others or not strings:
                restricted = strings or any(GUESSED in one for one in choices)
                typed = {"allOf": [schema, {"type": others}]} if restricted else schema
                values.append(f'"\\n" {self._add(json_rule(_with_root(typed, root)))} {_END}')
        return self._add(quoted(f"\n<parameter={key}>") + f" ({' | '.join(values)})")


def _conditions(schema: Schema) -> list[str]:
    """Terminals that a string must all match."""
    from llguidance import regex_to_lark

    _refuse(schema, _APPLICATORS)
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


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    ends = re.search(r"(?<!\\)(\\\\)*\$\Z", pattern) is not None
    inner = pattern[pattern.startswith("^") : len(pattern) - ends]
    return f"{'' if pattern.startswith('^') else '(?s:.*)'}(?:{inner}){'' if ends else '(?s:.*)'}"


def _with_root(schema: Any, root: Schema) -> Any:
    """A parameter's schema as a document of its own, in which its references still lead where they did."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    inner = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    text = json.dumps({"allOf": [schema], "$defs": {"parameters": inner}})
    return json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/parameters'))


def _refuse(schema: Schema, keywords: frozenset[str]) -> None:
    if found := sorted(keywords & schema.keys()):
        raise GrammarError(f"this use of {found[0]} is not supported")
