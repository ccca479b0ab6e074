from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.base.errors import NinferError
from ninfer_cli.text.prompt import sandbox
from ninfer_cli.text.prompt.sandbox import Program
from tests.text.samples import quick


def render(source, **variables):
    return Program(source, "t.jinja").render(variables)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'z': '<é>', 'a': 1} | tojson }}", '{"z": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        (
            "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}"
            "{{ i }}{% endfor %}",
            "02",
        ),
        ("{% for c in 'abc' %}{{ loop.previtem }}{{ loop.revindex }}{{ '.' if loop.last }}{% endfor %}", "3a2b1."),
        ("{% generation %}a{% endgeneration %}{%- generation -%} b {%- endgeneration -%}", "ab"),
        ("  {% if true %}\na\n  {% endif %}\n", "a\n"),
        ("{% set n = namespace(v=1) %}{% set n.v = n.v * 2 + 2 ** 3 % 5 %}{{ 'v' ~ n.v }}", "v5"),
        ("{{ [{'a': ' x '}, {}] | selectattr('a') | map(attribute='a') | map('trim') | join }}", "x"),
    ],
)
def test_offers_what_transformers_does(source, expected):
    assert render(source) == expected


def test_strftime_now():
    before = datetime.now().year
    assert before <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ raise_exception('No\\nway') }}", "No way"),
        ("\n{% if %}", "line 2"),
        ("{{ ''.__class__.__name__ }}", "unsafe"),
        ("{{ items.append(1) }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested too deeply"),
        pytest.param("{{" + "(" * 5000 + "}}", "nested too deeply", id="deep"),
        pytest.param("x" * (sandbox.MAX_SOURCE_BYTES + 1), "larger than", id="long"),
        ("{{ 9 ** 99999 }}", "past the limit"),
        ("{{ 'a' * 2000 }}", "past the limit"),
        ("{{ 'a'.ljust(2000) | length }}", "past the limit"),
        ("{{ 'a' | center(2000) | length }}", "past the limit"),
        ("{% for i in range(2000) %}a{% endfor %}", "past the limit"),
        (
            "{% set n = namespace(v='a') %}{% for i in range(12) %}{% set n.v = n.v ~ n.v %}{% endfor %}",
            "past the limit",
        ),
    ],
)
def test_a_bad_template_gets_one_line(source, complaint, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_LENGTH", 1000)
    with pytest.raises(NinferError, match=rf"^t\.jinja .*{complaint}[^\n]*$"):
        render(source, items=[])


def test_loops_watch_the_time(monkeypatch):
    program = Program("{% for i in items %}{% endfor %}", "t.jinja")
    monkeypatch.setattr(sandbox, "MAX_SECONDS", -1)
    with pytest.raises(NinferError, match="ran past the limit"):
        program.render({"items": [1]})


@quick
@given(
    st.lists(st.sampled_from(["{{", "}}", "{%", "%}", " for x in ", " endfor ", " break ", "x", "1", "|", "~", "'"]))
)
def test_any_source_renders_or_is_refused(parts):
    try:
        result = render("".join(parts), x=[1])
    except NinferError as error:
        result = str(error)
        assert result.startswith("t.jinja ")
    assert "\n" not in result
