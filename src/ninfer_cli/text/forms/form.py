"""The interface of a call form: one way in which models write tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Any, ClassVar

from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.rules import Rules, escaped
from ninfer_cli.text.grammar.schemas import Schema
from ninfer_cli.text.output.syntax import Syntax
from ninfer_cli.text.tools.arguments import quoted
from ninfer_cli.text.tools.parser import CallParser


class CallForm(ABC):
    """`parser` must read whatever `grammar` allows, and whatever `write` gives, as the calls that they spell."""

    name: ClassVar[str]
    parser: ClassVar[type[CallParser]]

    @abstractmethod
    def recognise(self, template: str, tokens: Container[str], default: Syntax) -> Syntax | None:
        """The syntax of a model with this template and these added tokens, if they show that it writes this form."""

    @abstractmethod
    def write(self, function: dict[str, Any], syntax: Syntax) -> str:
        """A call as text, given its `name` and `arguments`, for a template that does not show calls."""

    def write_message(self, text: str, functions: Sequence[dict[str, Any]], syntax: Syntax) -> str:
        """A message's text and its calls, for a template that does not show calls."""
        return "\n".join(filter(None, [text, *(self.write(function, syntax) for function in functions)]))

    @abstractmethod
    def grammar(self, rules: Rules, constraints: Constraints, syntax: Syntax) -> str:
        """Add rules, and give the expression for an answer of calls, or of calls and text if that is allowed."""

    def needs_marker(self, schema: Schema) -> bool:
        """Whether an answer that fits `schema` could be taken for a call that has no opening marker."""
        return False


def marked_calls(rules: Rules, marker: str, call: str, constraints: Constraints, aliases: Sequence[str] = ()) -> str:
    """The grammar of an answer in which each call is `marker` and then the rule `call`. `aliases` count in text."""
    if constraints.allows_text:
        opening = "|".join(map(escaped, (marker, *aliases)))
        return f"({rules.text_through(f'({opening})')} {call})* {rules.text()}"
    return f"({quoted(marker)} {call})" + "+" * (not constraints.one_call)
