"""Writes a turn's constraints as a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from ninfer_cli.text.grammar.calls import CallRules, escaped, json_rule
from ninfer_cli.text.grammar.limits import check_schemas
from ninfer_cli.text.grammar.schemas import GrammarError, Schema
from ninfer_cli.text.output.syntax import ANSWER_STARTS, MENTION_MARKS, Syntax
from ninfer_cli.text.tools.arguments import quoted
from ninfer_cli.text.tools.calls import Tool

MAX_TOOLS = 1024

_SPACE = r"\s\x1c-\x1f"
"""Python counts four more characters as whitespace than Rust does."""


@dataclass(frozen=True)
class Constraints:
    schema: Schema | None = None
    """The schema of an answer that is not a tool call."""
    tools: Mapping[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    one_call: bool = False
    xml: bool = True
    in_reasoning: bool = False

    @property
    def active(self) -> bool:
        return self.schema is not None or self.must_call or any(tool.strict for tool in self.tools.values())

    @property
    def enforced(self) -> frozenset[str]:
        """The tools whose calls the grammar constrains. One strict tool does not constrain the others."""
        every = self.must_call or self.schema is not None
        return frozenset(name for name, tool in self.tools.items() if every or tool.strict)


def write_grammar(constraints: Constraints, syntax: Syntax, *, all_arguments: bool, padded: bool) -> str:
    """Arguments follow their schemas for strict tools, or with `all_arguments`. `padded` allows a space first."""
    if len(constraints.tools) > MAX_TOOLS:
        raise GrammarError(f"a forced or strict call may choose among at most {MAX_TOOLS:,} tools; offer fewer")
    typed = {name: tool.parameters for name, tool in constraints.tools.items() if tool.strict or all_arguments}
    check_schemas([constraints.schema or {}, *typed.values()])
    rules = [_reasoning_rule(syntax)] if constraints.in_reasoning else []
    gap = r"thought /[ \n]{1,3}/?" if constraints.in_reasoning else '" "?' if padded else ""
    answers = []
    if constraints.tools:
        calls = CallRules(syntax, xml=constraints.xml)
        shaped = constraints.enforced
        bodies = [
            calls.body(name, tool, typed=name in typed, shaped=name in shaped)
            for name, tool in constraints.tools.items()
        ]
        rules += [*calls.rules, f"call: {' | '.join(bodies)}"]
        if constraints.must_call or constraints.schema is not None:
            first, later = quoted(syntax.call_open), quoted("\n" + syntax.call_open)
            answers.append(f"{first} call" + ("" if constraints.one_call else f" ({later} call)*"))
        else:
            rules += [f"lead[lazy]: /(?s:.*){escaped(syntax.call_open)}/", "TEXT: /(?s:.*)/"]
            answers.append("(lead call)* TEXT")
            gap = "thought" if constraints.in_reasoning else ""
    if constraints.schema is not None and not constraints.must_call:
        rules.append(f"document: {json_rule(constraints.schema)}")
        answers.append("document")
    # Forcing keeps fixed text in the tokens that the model knows it by. A padded tokenizer would spell it wrongly.
    options = f"%llguidance {json.dumps({'no_forcing': padded})}"
    return "\n".join([options, f"start: {gap} ({' | '.join(answers)})", *rules])


def _reasoning_rule(syntax: Syntax) -> str:
    """Whitespace must follow the closing marker. The output parser would close at others too, so none may occur."""
    close = escaped(syntax.think_close)
    other = rf"(.*\n)?{close}[^{_SPACE}]|.*{close}([^{_SPACE}{MENTION_MARKS}]|[{MENTION_MARKS}][{ANSWER_STARTS}])"
    return f"thought[lazy]: /(?s:.*){close}[{_SPACE}]/ & ~/(?s:({other}).*)/"
