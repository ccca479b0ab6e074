"""The grammar of parameters in tags. A string stays bare text: made to quote it, models shorten files."""

from typing import NamedTuple

from ninfer_cli.text.grammar.rules import SPELLABLE, Rules, json_rule
from ninfer_cli.text.grammar.schemas import GUESSED, GrammarError, Schema, branches
from ninfer_cli.text.grammar.values import ANY_ORDER, declared_members, string_conditions, with_root, without
from ninfer_cli.text.tools.arguments import BRACKETS, quoted
from ninfer_cli.text.tools.calls import Tool


class Tags(NamedTuple):
    """A parameter is `before_key` KEY `after_key` `lead` VALUE `end`."""

    before_key: str
    after_key: str
    lead: str
    end: str
    any_end: str
    """A pattern for whatever the parser takes for the end of a value."""
    text_rules: tuple[str, ...]
    """These define `text`, which is any string with its `lead` and its `end`."""


class ParameterRules:
    def __init__(self, rules: Rules, tags: Tags) -> None:
        rules.lines += [*tags.text_rules, r"KEY: /[\w.-]{1,64}/"]
        self._rules, self._add, self._tags = rules, rules.add, tags

    def members(self, name: str, tool: Tool) -> str:
        """The expression for all of a call's parameters."""
        try:
            members = self._declared(tool.parameters) if name in self._rules.typed else None
        except GrammarError as error:
            raise GrammarError(f"the schema of the tool {name[:64]!r} cannot be enforced: {error}") from None
        undeclared = f"({quoted(self._tags.before_key)} KEY {quoted(self._tags.after_key)} text)*"
        return undeclared if members is None else members

    def _declared(self, parameters: Schema) -> str | None:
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
        tags, values = self._tags, []
        lead, end = f"{quoted(tags.lead)} " * bool(tags.lead), quoted(tags.end)
        brackets = "".join(f"\\{BRACKETS[name]}" for name in others if name in BRACKETS)
        if not brackets and any(not string_conditions(one) for one in free):
            values = ["text"]
        else:
            if strings:
                no_json = [f"~/[{brackets}](?s:.*)/", "/(?s:.*)/"] * bool(brackets and free)
                shapes = " | ".join(f"({' & '.join(string_conditions(one) + no_json)})" for one in strings)
                values.append(self._add(f"(({lead}({shapes})) & {without(tags.any_end)}) {end}", "VALUE"))
            if others or not strings:
                restricted = strings or any(GUESSED in one for one in choices)
                typed = {"allOf": [schema, {"type": others}]} if restricted else schema
                values.append(f"{lead}{self._add(json_rule(with_root(typed, root)))} {end}")
        return self._add(quoted(tags.before_key + key + tags.after_key) + f" ({' | '.join(values)})")
