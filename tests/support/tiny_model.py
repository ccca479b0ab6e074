"""A tiny random hybrid model with Qwen's control tokens, and a template that keeps the rules of Qwen's own."""

import json
from functools import cache

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.ninfer.directory import resource_id
from ninfer_cli.artifact.synthetic import config_27b, config_35b
from ninfer_cli.artifact.synthetic.text import SPARE_ROWS, text_resources
from ninfer_cli.text.tokens.tokenizer import Tokenizer
from tests.support.random_models import random_artifact

NAME = "tiny"
VOCABULARY = 1024
NATIVE_CONTEXT = 65_536
TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
CONFIG = config_27b() | {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": NATIVE_CONTEXT,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
MOE_CONFIG = {key: CONFIG.get(key, value) for key, value in config_35b().items()} | {
    **{key: config_35b()[key] for key in ("architectures", "model_type")},
    "num_experts": 24,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}

TEMPLATE = r"""
{%- macro shown(content) %}
    {%- for part in ([{'text': content}] if content is string else content) %}
        {{- part.text if 'text' in part else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}
    {%- endfor %}
{%- endmacro %}
{%- if reasoning_effort is defined and reasoning_effort not in ('low', 'medium', 'xhigh') %}
    {{- raise_exception('unknown reasoning effort') }}
{%- endif %}
{%- set opening = namespace(parts=[]) %}
{%- if reasoning_effort is defined %}
    {%- set opening.parts = ['Reasoning effort: ' + reasoning_effort] %}
{%- endif %}
{%- if tools %}
    {%- set opening.parts = opening.parts + ['<tools>\n' + tools | map('tojson') | join('\n') + '\n</tools>\n'
        + 'Call as <tool_call>\n<function=name>\n<parameter=key>\nvalue\n</parameter>\n</function>\n</tool_call>'] %}
{%- endif %}
{%- if messages[0].role == 'system' and messages[0].content | trim %}
    {%- set opening.parts = opening.parts + [messages[0].content | trim] %}
{%- endif %}
{%- if opening.parts %}
    {{- '<|im_start|>system\n' + opening.parts | join('\n\n') + '<|im_end|>\n' }}
{%- endif %}
{%- set question = namespace(at=-1) %}
{%- for message in messages %}
    {%- if message.role == 'user' and not (shown(message.content) | trim).startswith('<tool_response>') %}
        {%- set question.at = loop.index0 %}
    {%- endif %}
{%- endfor %}
{%- if question.at < 0 %}
    {{- raise_exception('no user query') }}
{%- endif %}
{%- for message in messages %}
    {%- set content = shown(message.content) | trim %}
    {%- if message.role == 'system' %}
        {{- raise_exception('the system message must be first') if not loop.first else '' }}
    {%- elif message.role == 'user' %}
        {{- '<|im_start|>user\n' + content + '<|im_end|>\n' }}
    {%- elif message.role == 'assistant' %}
        {%- set content = content if 'reasoning_content' in message else content.split('</think>')[-1] %}
        {{- '<|im_start|>assistant\n' }}
        {%- if loop.index0 > question.at or (preserve_thinking is defined and preserve_thinking) %}
            {{- '<think>\n' + message.get('reasoning_content', '') | trim + '\n</think>\n\n' }}
        {%- endif %}
        {{- content }}
        {%- for call in message.get('tool_calls', []) %}
            {{- ('\n\n' if content else '') if loop.first else '\n' }}
            {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
            {%- for key, value in call.function.arguments | items %}
                {%- set written = value | tojson if value is iterable and value is not string else value | string %}
                {{- '<parameter=' + key + '>\n' + written + '\n</parameter>\n' }}
            {%- endfor %}
            {{- '</function>\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- elif message.role == 'tool' %}
        {{- '<|im_start|>user' if loop.previtem.role != 'tool' else '' }}
        {{- '\n<tool_response>\n' + content + '\n</tool_response>' }}
        {{- '<|im_end|>\n' if loop.last or loop.nextitem.role != 'tool' else '' }}
    {%- else %}
        {{- raise_exception('unknown role') }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' }}
    {{- '\n</think>\n\n' if enable_thinking is defined and enable_thinking is false else '' }}
{%- endif %}
"""
"""It drops the reasoning before the last question, and looks for it in an answer that comes without any.

It refuses other roles, a late system and string arguments.
"""


@cache
def resources(vision=False):
    files = text_resources(VOCABULARY, vision=vision) | {"chat_template.jinja": TEMPLATE.encode()}
    config = json.loads(files["tokenizer_config.json"])
    for token_id, tag in enumerate(TOOL_TAGS, VOCABULARY - SPARE_ROWS):
        config["added_tokens_decoder"][str(token_id)] = {"content": tag, "special": False, "normalized": False}
    return files | {"tokenizer_config.json": json.dumps(config).encode()}


@cache
def tokenizer(vision=False):
    return Tokenizer(resources(vision).get)


def tiny_model(drafters=(), vision=False, config=CONFIG, files=None):
    model = random_artifact(config, "bf16", name=NAME, drafters=drafters, vision=vision)
    return Artifact(model.path, model.directory, _WithOurText(model.store, files or resources(vision)))


class _WithOurText:
    def __init__(self, store, files):
        self._store = store
        self._files = {resource_id(name): data for name, data in files.items()}

    def resource(self, id):
        return self._files.get(id) or self._store.resource(id)

    def __getattr__(self, name):
        return getattr(self._store, name)
