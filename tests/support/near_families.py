"""Tiny tokenizers with the control tokens of Llama 3 and Mistral, and templates that keep the rules of theirs."""

import json
from functools import cache

from ninfer_cli.artifact.synthetic.text import SPARE_ROWS, text_resources

LLAMA = r"""
{%- macro turn(role, text) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' + text + '<|eot_id|>' }}
{%- endmacro %}
{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{{- turn('system', messages[0].content if has_system else '') }}
{%- for m in messages[has_system | int:] or raise_exception('no question') %}
    {%- if tools and loop.first %}
        {{- turn('user', 'Call as {"name": N, "parameters": P} one of ' + tools | tojson + '\n' + m.content) }}
    {%- elif m.tool_calls %}
        {{- raise_exception('one call at a time') if m.tool_calls[1:] }}
        {%- set f = m.tool_calls[0].function %}
        {{- turn('assistant', {'name': f.name, 'parameters': f.arguments} | tojson) }}
    {%- else %}
        {{- turn('ipython' if m.role == 'tool' else m.role, m.content) }}
    {%- endif %}
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt }}
"""
"""It takes one call in a message, and puts the tools in the first message, whatever its role."""

_MISTRAL = r"""
{%- macro checked(id) %}{{ id if id | length == 9 and id.isalnum() else raise_exception('bad id') }}{% endmacro %}
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
    {{- raise_exception('roles must alternate') if m.role != loop.cycle('user', 'assistant') }}
{%- endfor %}
{{- bos_token }}
{%- for tool in tools or [] %}{{ '[AVAILABLE_TOOLS]' + tool.function.name + '[/AVAILABLE_TOOLS]' }}{% endfor %}
"""
ARRAY = (
    _MISTRAL
    + r"""
{%- for m in turns %}
    {%- if m.role == 'user' %}
        {{- '[INST]' + (system + '\n\n' if system and loop.last else '') + m.content + '[/INST]' }}
    {%- elif m.role == 'tool' %}
        {{- '[TOOL_RESULTS]' + checked(m.tool_call_id) + ':' + m.content + '[/TOOL_RESULTS]' }}
    {%- elif m.tool_calls %}
        {%- for call in m.tool_calls %}
            {{- ('[TOOL_CALLS][' if loop.first else ', ') + dict(call.function, id=checked(call.id)) | tojson }}
        {%- endfor %}
        {{- ']' + eos_token }}
    {%- else %}
        {{- m.content + eos_token }}
    {%- endif %}
{%- endfor %}
"""
)
"""As Nemo's does, it shows the system message only in a question that is last."""

NAMED = (
    _MISTRAL
    + r"""
{{- '[SYSTEM_PROMPT]' + (system or 'Draft between [THINK] and [/THINK].') + '[/SYSTEM_PROMPT]' }}
{%- for m in turns %}
    {%- if m.role == 'user' %}
        {{- '[INST]' + m.content + '[/INST]' }}
    {%- elif m.role == 'tool' %}
        {{- '[TOOL_RESULTS]' + checked(m.tool_call_id) + ':' + m.content + '[/TOOL_RESULTS]' }}
    {%- else %}
        {{- raise_exception('empty answer') if not m.content and not m.tool_calls }}
        {%- for part in ([{'text': m.content}] if m.content is string else m.content) %}
            {{- '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}
        {%- endfor %}
        {%- for call in m.tool_calls or [] %}
            {{- '[TOOL_CALLS]' + call.function.name + '[CALL_ID]' + checked(call.id) }}
            {{- '[ARGS]' + call.function.arguments | tojson }}
        {%- endfor %}
        {{- eos_token }}
    {%- endif %}
{%- endfor %}
"""
)
"""It has the ids of Small 3.2, and as Ministral's does, it takes reasoning as a part and refuses an empty answer."""

LLAMA_TOKENS = ("<|begin_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>")
LLAMA_TOKENS += ("<|start_header_id|>", "<|end_header_id|>")
ARRAY_TOKENS = ("<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]")
NAMED_TOKENS = (*ARRAY_TOKENS, "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]")
FAMILIES = {
    "llama3": (LLAMA, LLAMA_TOKENS),
    "mistral-array": (ARRAY, ARRAY_TOKENS),
    "mistral-named": (NAMED, NAMED_TOKENS),
}
"""By call form: the template, and the special tokens, of which the first two are BOS and EOS."""
_ROWS = 480


@cache
def resources(family):
    template, tokens = FAMILIES[family]
    files = text_resources(_ROWS)
    config = json.loads(files["tokenizer_config.json"])
    for token_id, token in enumerate(tokens, _ROWS - SPARE_ROWS):
        config["added_tokens_decoder"][str(token_id)] = {"content": token, "special": True, "normalized": False}
    config |= {"bos_token": tokens[0], "eos_token": tokens[1], "add_bos_token": True}
    return files | {"tokenizer_config.json": json.dumps(config).encode(), "chat_template.jinja": template.encode()}


def written(family, *calls):
    """Calls, each a name and its arguments, as a model of the family writes them."""
    if family == "llama3":
        return "; ".join(json.dumps({"name": name, "parameters": given}, ensure_ascii=False) for name, given in calls)
    if family == "mistral-array":
        objects = [{"name": name, "arguments": given, "id": "a1B2c3D4e"} for name, given in calls]
        return "[TOOL_CALLS]" + json.dumps(objects, ensure_ascii=False)
    return "".join(
        f"[TOOL_CALLS]{name}[CALL_ID]a1B2c3D4e[ARGS]{json.dumps(given, ensure_ascii=False)}" for name, given in calls
    )
