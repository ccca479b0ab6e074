"""The grammar of Qwen's calls. A string parameter stays bare text: made to quote it, models shorten files."""

from ninfer_cli.text.grammar.rules import SPELLABLE, Rules, check_name, escaped, json_rule
from ninfer_cli.text.grammar.schemas import GUESSED, GrammarError, Schema, branches
from ninfer_cli.text.grammar.values import ANY_ORDER, declared_members, string_conditions, with_root
from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.tools.arguments import BRACKETS, quoted
from ninfer_cli.text.tools.calls import Tool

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
        declared, needed = declared_members(schema)
        if not declared:
            return None if schema.get("additionalProperties") is True else ""
        members = [self._member(key, member, parameters) for key, member in declared.items()]
        if len(members) > ANY_ORDER:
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
        if not brackets and any(not string_conditions(one) for one in free):
            values = ["text"]
        else:
            if strings:
                no_json = [f"~/[{brackets}](?s:.*)/", "/(?s:.*)/"] * bool(brackets and free)
                shapes = " | ".join(f"({' & '.join(string_conditions(one) + no_json)})" for one in strings)
                values.append(self._add(f'(("\\n" ({shapes})) & {_NO_END}) {_END}', "VALUE"))
            if others or not strings:
                restricted = strings or any(GUESSED in one for one in choices)
                typed = {"allOf": [schema, {"type": others}]} if restricted else schema
                values.append(f'"\\n" {self._add(json_rule(with_root(typed, root)))} {_END}')
        return self._add(quoted(f"\n<parameter={key}>") + f" ({' | '.join(values)})")
