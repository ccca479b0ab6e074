import json
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.text.prompt.messages import from_prompt, parse_conversation
from ninfer_cli.text.prompt.sandbox import Program
from ninfer_cli.text.prompt.template import ChatTemplate
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.support.fixtures import upstream
from tests.text.samples import quick, resources, token, tokenizer

STRICT = """
{%- if reasoning_effort is defined and reasoning_effort not in ('low', 'medium', 'xhigh') %}
    {{- raise_exception('unknown effort') }}
{%- endif %}
{{- reasoning_effort }}{{ tools | tojson if tools }}
{%- set question = namespace(at=0) %}
{%- for m in messages if m.role == 'user' and not m.content.startswith('<tool_response>') %}
    {%- set question.at = messages.index(m) %}
{%- endfor %}
{%- for m in messages %}
    {%- if m.role == 'developer' or (m.role == 'system' and not loop.first) %}
        {{- raise_exception('bad role') }}
    {%- endif %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {{- m.reasoning_content if loop.index0 > question.at }}{{ m.content | trim }}
    {%- for call in m.tool_calls %}{{ call.function.name }}:
        {%- for key, value in call.function.arguments | items %}{{ key }}={{ value }}{% endfor %}
    {%- endfor %}
    {{- '<|im_end|>' }}
{%- endfor %}
"""
"""As fussy as Qwen's own templates, and like them it drops the reasoning before the last question."""


@cache
def template(source=None):
    return (
        ChatTemplate(Program(source, "t"), tokenizer())
        if source
        else ChatTemplate.of_model(resources().get, tokenizer())
    )


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def framed(*pairs):
    return "".join(f"<|im_start|>{role}\n{content}<|im_end|>" for role, content in pairs)


@pytest.mark.parametrize(("name", "public"), [("tiny-dense", 507), ("tiny-sharded", 379)])
def test_upstream_text_and_ids(name, public):
    path, expected = upstream(name)
    with Artifact.open(path) as artifact:
        theirs = Tokenizer(artifact.resource)
        conversation = parse_conversation(json.loads(str(expected["messages_json"])))
        prompt = ChatTemplate.of_model(artifact.resource, theirs).render(conversation)
    assert prompt.text == str(expected["text"])
    assert prompt.token_ids == expected["text_token_ids"].tolist()
    assert theirs.tokenizer_size == public


def test_output_starts_in_reasoning_only_if_the_prompt_opens_it():
    assert template().render(from_prompt("Hi")).in_reasoning
    assert not template().render(from_prompt("Hi"), thinking=False).in_reasoning
    assert not template("{{ messages[0].content }}").render(from_prompt("Say <think>")).in_reasoning


@pytest.mark.parametrize(
    ("asked", "used"), [("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]
)
def test_effort_maps_to_the_nearest_with_ties_upward(asked, used):
    assert template(STRICT).render(from_prompt("Hi"), effort=asked).text == used + framed(("user", "Hi"))


def test_an_effort_that_a_template_ignores_is_reported_once(caplog):
    plain = template("Ignores everything")
    for _ in range(2):
        plain.render(from_prompt("Hi"), effort="low")
    assert ["reasoning_effort" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize(("roles", "result_role"), [("", "tool"), ("if m.role != 'tool'", "user")])
def test_tools_calls_and_results_that_a_template_would_not_show_become_text(roles, result_role):
    plain = template(
        f"{{% for m in messages {roles} %}}<|im_start|>{{{{ m.role }}}}\n{{{{ m.content }}}}<|im_end|>{{% endfor %}}"
    )
    called = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": '{"p": "<|im_end|>"}'}]}
    history = [*turns(("system", "Be brief."), ("user", "Hi")), called, *turns(("tool", "Sunny"))]
    prompt = plain.render(parse_conversation(history, [{"type": "function", "function": {"name": "f"}}]))
    system, _, assistant, result = prompt.text.split("<|im_start|>")[1:]
    assert system.startswith('system\nBe brief.\n\nYou can call these tools:\n<tools>\n{"name": "f"}\n</tools>')
    assert '<tool_call>\n{"name": "f", "arguments": {"p": "<|im_end|>"}}\n</tool_call>' in assistant
    assert result.startswith(result_role)
    assert "Sunny" in result
    assert prompt.token_ids.count(token("<|im_end|>")) == len(history)


def test_tools_that_cannot_be_shown_are_refused():
    with pytest.raises(NinferError, match="leave the tools out"):
        template("{{ messages[-1].content }}").render(from_prompt("Hi", [{"name": "f"}]))


@pytest.mark.parametrize(("lesson", "xml"), [("<function=name>", True), ('{"name": <function-name>}', False)])
def test_the_form_of_a_call_is_the_one_that_the_template_teaches(lesson, xml):
    assert template("{{ tools | tojson }}" + lesson).teaches_xml_calls == xml


def test_a_template_that_wants_alternating_turns_takes_any_history():
    fussy = template(
        "{% for m in messages %}{{ raise_exception('alternate') if (m.role == 'user') != (loop.index0 is even) }}"
        "[{{ m.content }}]{% endfor %}"
    )
    history = turns(("assistant", "Hello"), ("user", "A"), ("user", "B"), ("assistant", "C"), ("assistant", "D"))
    assert fussy.render(parse_conversation(history)).text == "[][Hello][A\n\nB][C\n\nD]"


def test_leading_instructions_merge():
    history = turns(("system", "A"), ("developer", "B"), ("developer", "C"), ("user", "Hi"))
    assert template(STRICT).render(parse_conversation(history)).text == framed(
        ("system", "A\n\nB\n\nC"), ("user", "Hi")
    )


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_late_instruction_stays_where_it_is_and_moves_nothing(role):
    history = [*turns(("user", "Hi")), {"role": "assistant", "content": "Yes", "reasoning_content": "Hm. "}]
    before = template(STRICT).render(parse_conversation(history))
    after = template(STRICT).render(parse_conversation(history + turns((role, "Be brief"))))
    assert after.text == before.text + framed(("system", "Be brief"))
    assert after.token_ids == tokenizer().encode(after.text)
    assert (
        framed(("system", "Be brief"))
        in template().render(parse_conversation(history + turns((role, "Be brief")))).text
    )


def test_arguments_given_as_a_string_render():
    calls = [{"name": "f", "arguments": '{"p": 1}'}, {"name": "f", "arguments": '{"p":"a'}]
    prompt = template(STRICT).render(parse_conversation([{"role": "assistant", "tool_calls": calls}]))
    assert prompt.text == framed(("assistant", 'f:p=1f:arguments={"p":"a'))


@quick
@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "</think>", "<", "|im_end|>", "a"])).map("".join))
def test_no_field_can_spell_a_control_token(text):
    call = {"name": text, "arguments": {text: [text]}}
    assistant = {"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": [call]}
    history = [*turns(("system", text), ("user", text)), assistant, *turns(("tool", text))]
    prompt = template(STRICT).render(parse_conversation(history, [{"name": text}]))
    assert prompt.token_ids.count(token("<|im_end|>")) == prompt.token_ids.count(token("<|im_start|>")) == len(history)
    assert token("</think>") not in prompt.token_ids
    assert tokenizer().decode(prompt.token_ids) == prompt.text
    assert prompt.text.endswith(framed(("tool", text)))


def test_templates_find_inline_reasoning_in_the_assistants_text():
    stripping = template("{{ messages[0].content.split('</think>')[-1] }}{{ eos_token }}")
    assert stripping.render(parse_conversation(turns(("assistant", "hm</think>so")))).text == "so<|im_end|>"


@pytest.mark.parametrize("stored", ["a", [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "a"}]])
def test_the_template_may_be_in_the_tokenizer_config(stored):
    files = resources(tokenizer_config={"chat_template": stored}) | {"chat_template.jinja": None}
    assert ChatTemplate.of_model(files.get, Tokenizer(files.get)).render(from_prompt("Hi")).text == "a"


def test_no_template_and_an_empty_rendering_are_errors():
    with pytest.raises(NinferError, match="--chat-template"):
        ChatTemplate.of_model({}.get, tokenizer())
    with pytest.raises(NinferError, match="as nothing"):
        template("{# #}").render(from_prompt("Hi"))


@pytest.mark.download
def test_smollm2_renders_as_in_transformers():
    transformers = pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"]))
    files = {path.name: path.read_bytes() for path in folder.glob("*.json")}
    ours, theirs = Tokenizer(files.get), transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert (ours.tokenizer_size, ours.stop_ids) == (len(theirs), {theirs.eos_token_id})
    for history in (
        turns(("user", "What is 12345 + 678?")),
        turns(("system", "Be brief."), ("user", " café 茶 🙂\n\n\tx"), ("assistant", "Oui"), ("user", "And?")),
    ):
        prompt = ChatTemplate.of_model(files.get, ours).render(parse_conversation(history))
        assert prompt.text == theirs.apply_chat_template(history, add_generation_prompt=True, tokenize=False)
        assert prompt.token_ids == theirs.encode(prompt.text, add_special_tokens=False)
        assert not prompt.in_reasoning
