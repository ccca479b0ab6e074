"""Grammars that clients write allow exactly their texts, and bad ones get a message."""

import itertools
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.text.grammar import matcher as matchers
from ninfer_cli.text.grammar import trial
from ninfer_cli.text.grammar.compiler import GrammarCompiler
from ninfer_cli.text.grammar.constraints import Constraints
from ninfer_cli.text.grammar.lark import write_grammar
from ninfer_cli.text.grammar.notations.gbnf import GbnfReader
from ninfer_cli.text.grammar.notations.grammar import Grammar
from ninfer_cli.text.grammar.notations.runs import exact_runs
from ninfer_cli.text.grammar.schemas import GrammarError
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX
from tests.support.real_text import llama_cpp_models
from tests.text.samples import tokenizer

LISTS = r"""
# Nested lists of strings.
root ::= "[" ws (
    item ("," ws item)*   # No comma at the end.
  )? "]"
item ::= root |
  "\"" char* "\""
char ::= [^"\\\x00-\x1F] | "\\" ["\\n]
ws ::= | " "
"""
SUMS = r"""
// Sums of numbers.
?start: sum
?sum.2: atom | sum "+" atom -> add
!atom: N
     | "(" sum ")" ["!"]
     | "pi"i | ("a".."c")~2..3 | /x\/y/i
%import common.SIGNED_NUMBER -> N
%import common (WS_INLINE, LF)
%ignore WS_INLINE
"""


@pytest.fixture(autouse=True)
def _no_trials(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(trial, "HARMLESS_CHARACTERS", 1 << 30)


@cache
def compiler():
    return GrammarCompiler(tokenizer())


def compiled(grammar):
    return compiler().compile(Constraints(grammar=Grammar.of_rules(grammar) if isinstance(grammar, str) else grammar))


def accepts(start, text):
    matcher = start.fresh()
    for token_id in tokenizer().encode(text):
        if not int(matcher.masks([])[0][token_id // 32]) >> token_id % 32 & 1:
            return False
        matcher.take(token_id)
    return matcher.satisfied


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (Grammar("regex", r"^\d{2}/[a-c]+$"), ["12/ab"], ["12/", "1\u0662/a", "12/ab\n"]),
        (Grammar("regex", "a|b\nc"), ["a", "b\nc"], ["a\nc", ""]),
        (Grammar("choice", ("a", "ab", "", ".*", "é/\n")), ["a", "ab", "", ".*", "é/\n"], ["b", "..", "aa"]),
        (LISTS, ["[]", '[ "a\\n", [["é"]],""]'], ["[", '["\n"]', '["a",]', '["\\x"]']),
        ("\ufeff" + LISTS.replace("\n", "\r\n"), ['["a"]'], ["a"]),
        ('root ::= word "a" root?\nword ::= [a-z]+', ["ba", "aa", "abca"], ["a", "ab"]),
        ("root ::= [ぁ-ん]+ [ァ-ン] root?", ["あいア"], ["あ", "ア"]),
        (
            r'root ::= . [-+\]^-] "\x41\u00e9\U0001F642" [^a-c]{2,}',
            ["\n]Aé🙂d\n", "a-Aé🙂zzz"],
            ["a,Aé🙂zz", "a-Aé🙂z"],
        ),
        ('root ::= Root start\nRoot ::= "a"\nstart ::= "b" root{0}', ["ab"], ["abab"]),
        (SUMS, ["1", " -1.5e3 + (PI+ab)! ", "X/Y"], ["1 1", "1+", "a", "abca", "p i"]),
        ('%llguidance {}\nstart: WORD "s" _END\nWORD: /[a-z]+/\n_END: "\\n" | "\\."', ["cats\n", "ss\\."], ["cat\n"]),
        ('start: "a" "b"+\n%ignore " "', ["ab", " a b  b "], ["a", "b a"]),
    ],
)
def test_a_grammar_allows_its_texts_and_no_others(grammar, good, bad):
    start = compiled(grammar)
    assert [text for text in good + bad if accepts(start, text)] == good


ALPHABET, LONGEST = "abéè", 3
TEXTS = ["".join(one) for length in range(LONGEST + 1) for one in itertools.product(ALPHABET, repeat=length)]
LEAVES = {'"a"': {"a"}, '"ab"': {"ab"}, '""': {""}, '"è"': {"è"}, "[ab]": set("ab"), "[^a]": set("béè"), "[é]": {"é"}}
COUNTS = {"*": (0, LONGEST), "+": (1, LONGEST), "?": (0, 1), "{2}": (2, 2), "{1,9}": (1, LONGEST)}
EXPRESSIONS = st.recursive(
    st.sampled_from([*LEAVES, "root", "other"]),
    lambda inner: st.tuples(st.sampled_from(" |"), inner, inner) | st.tuples(st.sampled_from(list(COUNTS)), inner),
    max_leaves=5,
)


def spelled(expression):
    if isinstance(expression, str):
        return expression
    operator, *members = expression
    return f"({operator.join(map(spelled, members))})" + operator * (len(members) == 1)


def texts_of(expression, known):
    """The short texts of an expression, given those known for each rule."""

    def joined(lefts, rights):
        return {left + right for left in lefts for right in rights if len(left + right) <= LONGEST}

    if isinstance(expression, str):
        return (LEAVES | known)[expression]
    operator, *members = expression
    first, *others = (texts_of(member, known) for member in members)
    if others:
        return first | others[0] if operator == "|" else joined(first, others[0])
    least, most = COUNTS[operator]
    return set().union(*list(itertools.accumulate([first] * most, joined, initial={""}))[least:])


@settings(max_examples=15)
@given(EXPRESSIONS, EXPRESSIONS)
def test_gbnf_allows_what_its_rules_derive(root, other):
    rules = {"root": ("|", root, '"ab"'), "other": ("|", other, '"a"')}
    known, before = dict.fromkeys(rules, frozenset()), None
    while known != before:
        known, before = {name: texts_of(rule, known) for name, rule in rules.items()}, known
    start = compiled("\n".join(f"{name} ::= {spelled(rule)}" for name, rule in rules.items()))
    assert {text for text in TEXTS if accepts(start, text)} == known["root"]


def test_the_inside_of_a_string_is_read_as_a_run():
    [run] = exact_runs(GbnfReader(LISTS).read())
    assert run.ranges[:2] == ((0x20, 0x21), (0x23, 0x5B))
    assert not exact_runs(GbnfReader(LISTS + 'ws ::= "\\"x\\"" | ""').read())


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('rot ::= "a"', "the GBNF grammar has no rule named root"),
        ('root ::= "a"\n\nb ::= c', "line 3 of the GBNF grammar: c is not defined"),
        ('root ::= ("a"', "expected ')', but found its end"),
        ('root ::= "a', "expected a name, a closed string or a class of characters, but found '\"a'"),
        (r"root ::= [\d]", r"there is no escape \d"),
        (r'root ::= "\UFFFFFFFF"', "is not a character"),
        ("root ::= [z-a]", "runs backwards"),
        ('root ::= "a"{3,2}', "the smaller count must come first"),
        ('root ::= "a"{100001}', "at most 100,000"),
        ("root ::= <think>", "tokens such as <think>"),
        ("root ::= " + "(" * 40, "at most 32 deep"),
        ("root ::= " + "." * 20_001, "at most 20,000 items"),
        ("".join(f"r{at} ::=\n" for at in range(5000)), "at most 4,096 rules"),
        ('root ::= "' + "a" * 31_000 + '" root?', "more than 30,000 items"),
        ("root ::= root", "no text fits"),
        ("yes or no", "line 1 of the Lark grammar: expected a name and a colon"),
        ('start: A\nA: "a" A?', "terminal A refers to itself"),
        ('start: "a"\nstart: "b"', "start is defined twice"),
        ("start: X\n%import python.X", "a terminal of common"),
        ("start: X\n%import common.X", "common has no terminal X"),
        ('start: "a"\n%declare X', "%declare is not supported"),
        (Grammar("regex", "x" * 200 + "a?" * 3000), "at most 2,048 groups and repeats"),
        ("start: /a[/", "(unclosed character class)"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_grammar_gets_a_message_that_names_the_cause(grammar, message):
    with pytest.raises(GrammarError, match=re.escape(message)):
        compiled(grammar)


@settings(max_examples=60)
@given(st.sampled_from([LISTS, SUMS]), st.data())
def test_a_damaged_grammar_compiles_or_is_refused(source, data):
    start = data.draw(st.integers(0, len(source)))
    inserted = data.draw(st.text('"\\[]()|*?{}~,.:=%/-9a\n', max_size=3))
    try:
        matcher = compiled(source[:start] + inserted + source[start + data.draw(st.integers(0, 3)) :])
    except GrammarError as error:
        assert "grammar" in str(error)  # noqa: PT017
    else:
        assert matcher.masks([])[0].any()


def test_a_rejected_draft_leaves_no_mask_behind():
    """Both tokens end in the same terminal, after which the two paths go on differently."""
    matcher = compiled('start: "a" C "a" | "b" C "b" | "(" start ")"\nC: /c+/').fresh()
    [draft], [taken] = map(tokenizer().encode, ("ac", "bc"))
    assert len(matcher.masks([draft])) == 2
    matcher.take(taken)
    assert [matchers.allows(matcher.mask(), tokenizer().encode(letter)[0]) for letter in "ab"] == [False, True]


def test_a_mask_that_takes_too_long_fails_its_reply(monkeypatch):
    matcher = compiled(LISTS).fresh()
    monkeypatch.setattr(matchers, "MAX_MASK_SECONDS", -1)
    matcher.take(tokenizer().encode("[")[0])
    assert matcher.masks([]) == []
    monkeypatch.setattr(matchers, "MAX_MASK_SECONDS", 100)
    with pytest.raises(GrammarError, match="so ambiguous"):
        matcher.take(tokenizer().encode("]")[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "grammar",
    [
        Grammar("gbnf", "".join(f'r{at} ::= r{at + 1} "a" | "b"\n' for at in range(2000)) + "r2000 ::=\nroot ::= r0"),
        Grammar("regex", "(?i)" + "[ -\U0010ffff]" * 20_000),
    ],
    ids=["stack", "time"],
)
def test_a_grammar_that_would_crash_or_stall_llguidance_is_refused(grammar):
    with pytest.raises(GrammarError, match="nests too deeply, or takes more than 1 s"):
        compiled(grammar)


@pytest.mark.slow
def test_a_schema_s_pattern_cannot_stall_llguidance_either():
    with pytest.raises(GrammarError, match="patterns to enforce take more than 1 s"):
        compiler().compile(Constraints({"type": "string", "pattern": "(?i)" + "[ -\U0010ffff]" * 20_000}))


@pytest.mark.parametrize(
    ("pattern", "forced"),
    [
        ("^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", True),
        (r"^\x{100000}\d{4}$", True),
        ("^a{1000000000}$", False),
        ("^((a{999}){999}){999}$", False),
        (r"^\\x{9999999}$", False),
        ("(?x)a{#\n9999999}", False),
    ],
)
def test_a_pattern_s_fixed_text_is_forced_only_if_it_is_short(pattern, forced):
    grammar = write_grammar(Constraints({"pattern": pattern}), DEFAULT_SYNTAX, all_arguments=False, padded=False)
    assert ('"no_forcing": false' in grammar) == forced


@pytest.mark.slow
def test_a_long_grammar_passes_its_trial():
    assert len(Grammar.of_rules(LISTS).rules()) > trial.HARMLESS_CHARACTERS
    assert accepts(compiled(LISTS), "[[]]")


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("arithmetic", "(a1 +2) = b\n\nx=1\n", "a=b+c\n"),
        ("c", "int f(int a){// hi\nreturn a;integer = 1;/* x */}", "int f(){return;}"),
        ("chess", "1. e4 e5\n2. Nf3 O-O-O+\n", "1. e4 e9\n"),
        ("english", "Hi, [you].", "Hi  you"),
        ("japanese", "あア 日", "あa"),
        ("json", '{"a": [1.5e3, "é\\u00e9", {"b": null} ]}\n', '{"a": 01}'),
        ("json_arr", '[\n"a",\n1]', '["a"]'),
        ("list", "- a b\n- c\n", "- a\u2028\n"),
    ],
)
def test_llama_cpp_s_grammars(name, good, bad):
    start = compiled((llama_cpp_models().parent / "grammars" / f"{name}.gbnf").read_text("utf-8"))
    assert (accepts(start, good), accepts(start, bad)) == (True, False)
