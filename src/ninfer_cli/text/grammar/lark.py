"""Writes a turn's constraints as a grammar, in llguidance's dialect of Lark."""

import json

from ninfer_cli.text.forms import form_of
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.limits import check_schemas
from ninfer_cli.text.grammar.patterns import most_fixed_text
from ninfer_cli.text.grammar.rules import SPACES, Rules, escaped, json_rule
from ninfer_cli.text.grammar.schemas import GrammarError
from ninfer_cli.text.grammar.trial import MAX_SECONDS, compiles_safely
from ninfer_cli.text.output.syntax import ANSWER_STARTS, MENTION_MARKS, Syntax
from ninfer_cli.text.tools.arguments import quoted

MAX_TOOLS = 1024
MAX_FORCED_CHARACTERS = 1 << 16
"""llguidance spells out all forced text before it gives a mask."""


def write_grammar(constraints: Constraints, syntax: Syntax, *, all_arguments: bool, padded: bool) -> str:
    """Arguments follow their schemas for strict tools, or with `all_arguments`. `padded` allows a space first."""
    from llguidance import regex_to_lark

    if len(constraints.tools) > MAX_TOOLS:
        raise GrammarError(f"a forced or strict call may choose among at most {MAX_TOOLS:,} tools; offer fewer")
    typed = {name: tool.parameters for name, tool in constraints.tools.items() if tool.strict or all_arguments}
    regexes = check_schemas([constraints.schema or {}, *typed.values()])
    if not compiles_safely(*(f"start: /{regex_to_lark(regex, 'dw')}/" for regex in dict.fromkeys(regexes))):
        raise GrammarError(f"the patterns to enforce take more than {MAX_SECONDS} s to compile; simplify them")
    rules, start, answers = Rules(typed), [], []
    if constraints.in_reasoning:
        start.append(rules.add(_reasoning(syntax), suffix="[lazy]"))
    if not constraints.allows_text and constraints.in_reasoning:
        start.append(rf"/[ \n]{{1,{3 if syntax.think_on_lines else 4}}}/?")  # Four with any that ended the reasoning.
    elif not constraints.allows_text and padded:
        start.append('" "?')
    if constraints.tools:
        answers.append(form_of(syntax).grammar(rules, constraints, syntax))
    if constraints.schema is not None and not constraints.must_call:
        has_header = syntax.answer_open and (constraints.in_reasoning or constraints.tools)  # Else the prompt has it.
        header = f"{quoted(syntax.answer_open)} " if has_header else ""
        answers.append(header + rules.add(json_rule(constraints.schema), "document"))
    # Forcing keeps fixed text in the tokens that the model knows it by. A padded tokenizer would spell it wrongly.
    no_forcing = padded or sum(map(most_fixed_text, regexes)) > MAX_FORCED_CHARACTERS
    options = f"%llguidance {json.dumps({'no_forcing': no_forcing})}"
    return "\n".join([options, f"start: {' '.join(start)} ({' | '.join(answers)})", *rules.lines])


def write_given_grammar(answer: str, before: str = '""') -> str:
    """`answer` is from `Grammar.rules`. Nothing is forced, as `a{99999}` would be spelled out at once."""
    return f'%llguidance {{"no_forcing": true}}\nstart: {before} answer\n{answer}'


def write_given_after_reasoning(answer: str, syntax: Syntax) -> str:
    """The answer may start with whitespace of its own, so the reasoning ends with exactly its `answer_gap`."""
    close = escaped(syntax.think_close)
    if not syntax.answer_gap:
        before = f"reasoning {quoted(syntax.answer_open)}" if syntax.answer_open else "reasoning"
        return write_given_grammar(f"{answer}\nreasoning[lazy]: {_reasoning(syntax)}", before)
    other = rf".*{close}\n?[^\n]"
    if syntax.think_on_lines:
        other = rf"{_closes_without_space(close)}|.*{close}([{SPACES}--\n]|\n[^\n])"
    reasoning = rf"reasoning[lazy]: /(?s:.*){close}\n\n/ & ~/(?s:({other}).*)/"
    return write_given_grammar(f"{answer}\n{reasoning}", "reasoning")


def _reasoning(syntax: Syntax) -> str:
    """Where the closing marker may be a mention, whitespace must follow it, and the parser may close at no other."""
    close = escaped(syntax.think_close)
    if not syntax.think_on_lines:
        return f"/(?s:.*){close}/"
    return f"/(?s:.*){close}[{SPACES}]/ & ~/(?s:({_closes_without_space(close)}).*)/"


def _closes_without_space(close: str) -> str:
    return rf"(.*\n)?{close}[^{SPACES}]|.*{close}([^{SPACES}{MENTION_MARKS}]|[{MENTION_MARKS}][{ANSWER_STARTS}])"
