"""The grammar of Qwen's calls."""

from ninfer_cli.text.grammar.parameters import ParameterRules, Tags
from ninfer_cli.text.grammar.rules import Rules, check_name, escaped
from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.tools.arguments import quoted
from ninfer_cli.text.tools.calls import Tool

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
)
_ANY_END = r"(\n<\/parameter>|<\/parameter>\n(<parameter=|<\/function>))"
_TAGS = Tags("\n<parameter=", ">", "\n", "\n</parameter>", _ANY_END, _TEXT_RULES)


class CallRules:
    """Adds the rules for what follows a call's opening marker, with the marker that closes it."""

    def __init__(self, rules: Rules, syntax: Syntax, *, xml: bool) -> None:
        self._parameters = ParameterRules(rules, _TAGS) if xml else None
        if xml:
            rules.lines.append(f"unshaped[lazy]: /(?s:.*){escaped(syntax.call_close)}/")
        self._rules = rules
        self._add = rules.add
        self._end = quoted(("\n</function>\n" if xml else "}\n") + syntax.call_close)

    def body(self, name: str, tool: Tool, *, shaped: bool) -> str:
        """Add a call's rule and return its name. It takes any tags unless `shaped`."""
        if self._parameters is None:
            head = quoted(f'\n{{"name": {quoted(name)}, "arguments": ')
            return self._add(f"{head} {self._rules.arguments(name, tool)} {self._end}")
        check_name(name)
        head = quoted(f"\n<function={name}>")
        if not shaped:
            return self._add(f"{head} unshaped")
        return self._add(f"{head} {self._parameters.members(name, tool)} {self._end}")
