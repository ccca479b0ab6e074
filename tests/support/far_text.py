"""Tiny tokenizers with the far families' control tokens, and templates that keep the rules of theirs."""

import json
import re
from functools import cache, partial
from itertools import starmap
from typing import NamedTuple

import pytest

from ninfer_cli.artifact.synthetic.text import SPARE_ROWS, text_resources
from tests.support.real_text import real_template

GEMMA = r"""
{%- macro spell(value) %}
    {%- if value is string %}{{ '<|"|>' + value + '<|"|>' }}
    {%- elif value is mapping %}
        {{- '{' }}{% for key, one in value.items() %}{{ key }}:{{ spell(one) }}{{ ',' if not loop.last }}{% endfor %}}
    {%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}
{{- bos_token + '<|turn>system\n' + ('<|think|>\n' if enable_thinking else '') }}
{{- (tools | tojson if tools else '') + '<turn|>\n' }}
{%- set state = namespace(role='', calls=[], text='') %}
{%- for m in messages %}
    {%- if m.role == 'tool' %}
        {%- for call in state.calls if call.id == m.tool_call_id %}
            {{- '<|tool_response>response:' + call.function.name + spell(m.content) + '<tool_response|>' }}
        {%- endfor %}
        {%- if state.text and (loop.last or loop.nextitem.role != 'tool') %}{{ state.text + '<turn|>\n' }}{% endif %}
    {%- else %}
        {{- '<|turn>' + m.role.replace('assistant', 'model') + '\n' if m.role != 'assistant' or m.role != state.role }}
        {%- set state.role, state.calls = m.role, m.tool_calls or [] %}
        {%- set state.text = m.content if m.tool_calls else '' %}
        {%- set questions = messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
        {%- if m.tool_calls and m.reasoning_content and not questions %}
            {{- '<|channel>thought\n' + m.reasoning_content + '\n<channel|>' }}
        {%- endif %}
        {%- for call in state.calls %}
            {{- '<|tool_call>call:' + call.function.name + spell(call.function.arguments) + '<tool_call|>' }}
        {%- else %}
            {{- m.content + '<turn|>\n' }}
        {%- endfor %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and not state.calls %}
    {{- '<|turn>model\n' + ('' if enable_thinking else '<|channel>thought\n<channel|>') }}
{%- endif %}
"""
"""As Gemma 4's does, it keeps results in the model's turn, finds them by id, and puts a call's text after them."""

HARMONY = r"""
{%- macro say(header, text) %}{{ '<|start|>' + header + '<|message|>' + text + '<|end|>' }}{% endmacro %}
{{- say('system', 'Reasoning: ' + reasoning_effort | default('medium')) }}
{%- for tool in tools or [] %}{{ say('developer', tool.function.description + tool.function.name) }}{% endfor %}
{%- set state = namespace(called=none) %}
{%- for m in messages %}
    {%- if m.tool_calls %}
        {{- raise_exception('text or thinking, not both') if m.content and m.thinking }}
        {{- say('assistant<|channel|>analysis', m.content or m.thinking) if m.content or m.thinking }}
        {%- set state.called = m.tool_calls[0].function %}
        {{- '<|start|>assistant to=functions.' + state.called.name + '<|channel|>commentary json<|message|>' }}
        {{- state.called.arguments | tojson + '<|call|>' }}
    {%- elif m.role == 'tool' %}
        {{- say('functions.' + state.called.name + ' to=assistant<|channel|>commentary', m.content) }}
    {%- elif m.role != 'system' or loop.first %}
        {%- set state.called = none %}
        {{- say({'system': 'developer', 'assistant': 'assistant<|channel|>final'}.get(m.role, m.role), m.content) }}
    {%- endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}
"""
"""As gpt-oss's does, it needs descriptions, shows one call of a message, and cannot turn thinking off."""

GLM = r"""
{{- '[gMASK]' + ('<|system|>' + tools | tojson if tools else '') }}
{%- for m in messages %}
    {{- '<|observation|>' if m.role == 'tool' else '<|' + m.role + '|>' }}
    {%- if m.role == 'assistant' %}
        {{- ('<think>' + m.reasoning_content if m.reasoning_content else '') + '</think>' }}
    {%- endif %}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}
        {{- '<tool_call>' + call.function.name }}
        {%- for key, one in call.function.arguments.items() %}
            {{- '<arg_key>' + key + '</arg_key><arg_value>' + (one if one is string else one | tojson) }}</arg_value>
        {%- endfor %}
        {{- '</tool_call>' }}
    {%- endfor %}
{%- endfor %}
{{- '<|assistant|>' + ('<think>' if enable_thinking else '</think>') if add_generation_prompt }}
"""


def deepseeks(text):
    """Spell `<|a_b|>` with DeepSeek's own bars and blocks."""
    wide = {"|": "\N{FULLWIDTH VERTICAL LINE}", "_": "\N{LOWER ONE EIGHTH BLOCK}"}
    return re.sub(r"<\|\w+\|>", lambda marker: marker[0].translate(str.maketrans(wide)), text)


DEEPSEEK = deepseeks(r"""
{%- for m in messages %}
    {{- {'user': '<|User|>', 'tool': '<|tool_output_begin|>'}.get(m.role, '') }}
    {{- '<|Assistant|></think>' if m.role == 'assistant' and not loop.first and loop.previtem.role == 'user' }}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}
        {{- '<|tool_calls_begin|>' * loop.first + '<|tool_call_begin|>' + call.function.name + '<|tool_sep|>' }}
        {{- call.function.arguments | tojson + '<|tool_call_end|>' + '<|tool_calls_end|>' * loop.last }}
    {%- endfor %}
    {{- '<|end_of_sentence|>' if m.role == 'assistant' }}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role == 'user' %}
    {{- '<|Assistant|>' + ('<think>' if enable_thinking else '</think>') }}
{%- endif %}
""")
"""As DeepSeek-V3.1's does, it shows neither tools nor earlier reasoning, and opens none after a result."""

R1 = deepseeks(r"""
{{- (messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list)[-1:] | join }}
{%- for m in messages %}
    {%- if m.role == 'user' %}{{ '<|User|>' + m.content }}
    {%- elif m.role == 'tool' %}{{ '<|tool_output_begin|>' + m.content + '<|tool_output_end|>' }}
    {%- elif m.content is none %}
        {%- for call in m.tool_calls %}{{ '<|tool_sep|>\n```json\n' + call.function.arguments }}{% endfor %}
    {%- elif m.role == 'assistant' %}{{ '<|Assistant|>' + m.content.split('</think>')[-1] + '<|end_of_sentence|>' }}
    {%- endif %}
{%- endfor %}
{{- '<|Assistant|><think>\n' if add_generation_prompt and messages[-1].role != 'tool' }}
""")
"""As that of R1's distills does, it shows only the last system message, no call beside a text, and always thinks."""
DEEPSEEK_TURNS = tuple(deepseeks("<|begin_of_sentence|> <|end_of_sentence|> <|User|> <|Assistant|>").split())
DEEPSEEK_TOOL_TOKENS = tuple(
    deepseeks(f"<|tool_{name}|>") for name in ("calls_begin", "call_begin", "sep", "call_end", "output_end")
)


class Family(NamedTuple):
    template: str
    real: str
    """The name of the real template in llama.cpp's source."""
    special: tuple
    """The first two are BOS and EOS."""
    added: tuple = ()
    thinks_in_loops: bool = True


FAMILIES = {
    "gemma": Family(
        GEMMA,
        "google-gemma-4-31B-it",
        ("<bos>", "<eos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>'),
        ("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    ),
    "harmony": Family(
        HARMONY,
        "openai-gpt-oss-120b",
        ("<|startoftext|>", "<|return|>", "<|call|>", "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"),
        ("<|end|>",),
    ),
    "glm": Family(
        GLM,
        "GLM-4.7-Flash",
        ("[gMASK]", "<|user|>", "<|system|>", "<|assistant|>", "<|observation|>"),
        ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    "deepseek": Family(DEEPSEEK, "deepseek-ai-DeepSeek-V3.1", DEEPSEEK_TURNS, DEEPSEEK_TOOL_TOKENS, False),
    "deepseek-fenced": Family(R1, "deepseek-ai-DeepSeek-R1-Distill-Llama-8B", DEEPSEEK_TURNS, thinks_in_loops=False),
}
"""By call form."""
MODELS = [
    *(pytest.param((form, False), id=form, marks=[pytest.mark.slow] * ("deepseek" in form)) for form in FAMILIES),
    *(pytest.param((form, True), id=f"real-{form}", marks=pytest.mark.llama_cpp) for form in FAMILIES),
]
"""The arguments of `resources`."""
_ROWS = 480


@cache
def resources(form, real=False):
    family, files = FAMILIES[form], text_resources(_ROWS)
    config = json.loads(files["tokenizer_config.json"])
    for token_id, token in enumerate(family.special + family.added, _ROWS - SPARE_ROWS):
        record = {"content": token, "special": token in family.special, "normalized": False}
        config["added_tokens_decoder"][str(token_id)] = record
    config |= {"bos_token": family.special[0], "eos_token": family.special[1]}
    template = real_template(family.real) if real else family.template
    return files | {"tokenizer_config.json": json.dumps(config).encode(), "chat_template.jinja": template.encode()}


def written(form, prompt, thought=None, text="", calls=()):
    """A whole turn as a model of the family writes it after `prompt`. Each call is a name and its arguments."""
    return _WRITERS[form](prompt, thought, text, calls)


def _gemma(prompt, thought, text, calls):
    def spell(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{spell(one)}" for key, one in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(spell, value)) + "]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)

    opening = "<|channel>thought\n"
    reasoning = "" if thought is None else f"{opening * (not prompt.endswith(opening))}{thought}<channel|>"
    called = "".join(f"<|tool_call>call:{name}{spell(given)}<tool_call|>" for name, given in calls)
    return reasoning + text + called + ("<|tool_response>" if calls else "<turn|>")


def _harmony(prompt, thought, text, calls):
    messages = [] if thought is None else [("analysis", thought)]
    messages += [("commentary" if calls else "final", text)] * bool(text)
    for name, given in calls:
        messages.append((f"commentary to=functions.{name} <|constrain|>json", json.dumps(given, ensure_ascii=False)))
    turn = "<|end|>".join(f"<|start|>assistant<|channel|>{header}<|message|>{body}" for header, body in messages)
    begun = "" if prompt.endswith("<|end|>") else prompt[prompt.rindex("<|start|>") :]
    return turn.removeprefix(begun) + ("<|call|>" if calls else "<|return|>")


def _glm(prompt, thought, text, calls):
    def member(key, one):
        return f"<arg_key>{key}</arg_key><arg_value>{one if isinstance(one, str) else json.dumps(one)}</arg_value>"

    called = "".join(f"<tool_call>{name}{''.join(starmap(member, given.items()))}</tool_call>" for name, given in calls)
    return f"{thought}</think>" * (thought is not None) + text + called + ("<|observation|>" if calls else "<|user|>")


def _deepseek(prompt, thought, text, calls, body="{}<|tool_sep|>{}", gap=""):
    call = deepseeks(f"<|tool_call_begin|>{body}<|tool_call_end|>")
    called = gap.join(call.format(name, json.dumps(given, ensure_ascii=False)) for name, given in calls)
    called = called and deepseeks("<|tool_calls_begin|>") + called + deepseeks("<|tool_calls_end|>")
    reasoning = f"{thought}</think>{gap * 2}" * prompt.endswith("<think>" + gap)
    return reasoning + text + called + deepseeks("<|end_of_sentence|>")


_WRITERS = {"gemma": _gemma, "harmony": _harmony, "glm": _glm, "deepseek": _deepseek}
_WRITERS["deepseek-fenced"] = partial(_deepseek, body="function<|tool_sep|>{}\n```json\n{}\n```", gap="\n")
