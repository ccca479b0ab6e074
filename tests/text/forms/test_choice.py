"""Which syntax a template and a vocabulary show."""

import json

import pytest

from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.text.forms import FORMS, choose_syntax
from ninfer_cli.text.forms.llama3 import LLAMA3_SYNTAX
from ninfer_cli.text.forms.mistral import MISTRAL_SYNTAX
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX, Syntax
from ninfer_cli.text.prompt.messages import from_prompt
from tests.support import far_text, near_families
from tests.support.near_families import ARRAY_TOKENS, FAMILIES, LLAMA_TOKENS, NAMED_TOKENS
from tests.support.tiny_model import TEMPLATE
from tests.text.tools.turns import read

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
INST = "{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"


@pytest.mark.parametrize(
    ("template", "tokens", "form", "think_open"),
    [
        (near_families.LLAMA, LLAMA_TOKENS, "llama3", "<think>"),
        (near_families.ARRAY, ARRAY_TOKENS, "mistral-array", "<think>"),
        (near_families.ARRAY, NAMED_TOKENS, "mistral-array", "[THINK]"),
        (near_families.NAMED, (), "mistral-named", "[THINK]"),
        (INST, ARRAY_TOKENS, "mistral-array", "<think>"),
        (INST, NAMED_TOKENS, "mistral-named", "[THINK]"),
        (INST + "<tool_call>", ARRAY_TOKENS, "qwen", "<think>"),
        (near_families.LLAMA + "<tool_call>", LLAMA_TOKENS, "qwen", "<think>"),
        (CHATML, NAMED_TOKENS, "qwen", "<think>"),
        (CHATML, LLAMA_TOKENS, "qwen", "<think>"),
        (TEMPLATE, (), "qwen", "<think>"),
    ],
)
@pytest.mark.parametrize("default", [DEFAULT_SYNTAX, LLAMA3_SYNTAX, MISTRAL_SYNTAX])
def test_the_template_and_the_vocabulary_overrule_the_family(template, tokens, form, think_open, default):
    syntax = choose_syntax(template, tokens, default)
    assert (syntax.call_form, syntax.think_open) == (form, think_open)


@pytest.mark.parametrize("template", ["", INST, "<|start_header_id|>"])
@pytest.mark.parametrize("default", [Syntax(think_open="(think)"), LLAMA3_SYNTAX])
def test_otherwise_the_familys_syntax_holds(template, default):
    assert choose_syntax(template, LLAMA_TOKENS, default) is default


@pytest.mark.parametrize("family", FAMILIES)
def test_the_template_in_use_decides(family, tmp_path):
    files = near_families.resources(family)
    config = json.loads(files["tokenizer_config.json"]) | {"chat_template": FAMILIES[family][0]}
    in_config = files | {"chat_template.jinja": None, "tokenizer_config.json": json.dumps(config).encode()}
    (tmp_path / "chatml.jinja").write_text(CHATML)
    frontends = Frontend(files.get), Frontend(in_config.get), Frontend(files.get, tmp_path / "chatml.jinja")
    assert [one.tokenizer.syntax.call_form for one in frontends] == [family, family, "qwen"]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_each_form_reads_what_it_writes(form):
    syntax = choose_syntax((FAMILIES | far_text.FAMILIES).get(form.name, [CHATML])[0], (), DEFAULT_SYNTAX)
    text = form.write({"name": "f", "arguments": {"s": 'a "é"\n'}}, syntax)
    assert read(text, syntax=syntax) == ("", "", [("f", {"s": 'a "é"\n'})])


def test_a_template_without_tools_teaches_the_form_of_the_vocabulary():
    frontend = Frontend((near_families.resources("mistral-named") | {"chat_template.jinja": INST.encode()}).get)
    prompt = frontend.template.render(from_prompt("Hi", [{"name": "f"}]))
    assert '[TOOL_CALLS]tool_name[ARGS]{"parameter": "value"}' in prompt.text
