"""A made-up tokenizer, chat template, stop tokens and preprocessor files, in the manner and at the size of Qwen's."""

import json
from collections.abc import Mapping
from itertools import count, islice, product
from string import ascii_lowercase
from typing import Any

from ninfer_cli.artifact.families.vision import IMAGE_PREPROCESSOR, VIDEO_PREPROCESSOR

ROLES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")

QWEN_ROWS, QWEN_IDS = 248_320, 248_077
QWEN_ADDED = 33
"""Qwen's last ids are added tokens. The first three are `CONTROL`."""
QWEN_MEDIA, QWEN_THINKING = 9, 24
"""`MEDIA` and `THINKING` start at these indices among the added tokens."""
SPARE_ROWS = 5
"""Other vocabularies leave this many rows without a token, as real ones leave some."""

CONTROL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
THINKING = ("<think>", "</think>")
MEDIA = ("<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>")
SPACE = "\u0120"
"""Byte-level BPE spells a space like this."""

TEMPLATE = r"""{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- for part in ([{'text': message.content}] if message.content is string else message.content) %}
        {%- set video = 'video' in part or part.type == 'video' %}
        {%- if video or 'image' in part or 'image_url' in part or part.type == 'image' %}
            {%- if message.role == 'system' %}
                {{- raise_exception('A system message holds only text.') }}
            {%- endif %}
            {{- '<|vision_start|>' + ('<|video_pad|>' if video else '<|image_pad|>') + '<|vision_end|>' }}
        {%- else %}
            {{- part.text }}
        {%- endif %}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' }}
    {%- if enable_thinking is defined and enable_thinking is false %}
        {{- '\n</think>\n\n' }}
    {%- endif %}
{%- endif %}
"""


def text_resources(vocab_size: int, *, vision: bool = False) -> dict[str, bytes]:
    """Make the four text resources, by role, for a model with this many embedding rows.

    Qwen's vocabulary always has the `MEDIA` tokens. In another, `vision` puts them in place of the last words.
    """
    added = [*(MEDIA if vision else ()), *CONTROL, *THINKING]
    ids = vocab_size - SPARE_ROWS
    if vocab_size == QWEN_ROWS:
        ids = QWEN_IDS
        added = [*CONTROL, *(f"<|reserved_{index}|>" for index in range(len(CONTROL), QWEN_ADDED))]
        added[QWEN_MEDIA : QWEN_MEDIA + len(MEDIA)] = MEDIA
        added[QWEN_THINKING : QWEN_THINKING + len(THINKING)] = THINKING
    first_added = ids - len(added)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokens = {
        id: {"content": text, **flags, "special": text not in THINKING} for id, text in enumerate(added, first_added)
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id, **token} for id, token in tokens.items()],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": _bpe(first_added),
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "added_tokens_decoder": tokens,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
    }
    generation = {"eos_token_id": [first_added + added.index(text) for text in ("<|im_end|>", "<|endoftext|>")]}
    texts = json.dumps(tokenizer, ensure_ascii=False), json.dumps(settings), TEMPLATE, json.dumps(generation)
    return {role: text.encode() for role, text in zip(ROLES, texts, strict=True)}


def _bpe(size: int) -> dict[str, object]:
    """List the 256 bytes, then lower-case words with and without a leading space, the shortest first."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    alphabet = [chr(code) for code in (*printable, *range(0x100, 0x200 - len(printable)))]
    spellings = (word for length in count(1) for word in product(SPACE + ascii_lowercase, *[ascii_lowercase] * length))
    words = list(map("".join, islice(spellings, size - len(alphabet))))
    vocabulary = {token: id for id, token in enumerate(alphabet + words)}
    return {"type": "BPE", "vocab": vocabulary, "merges": [f"{word[:-1]} {word[-1]}" for word in words]}


def vision_resources(config: Mapping[str, Any]) -> dict[str, bytes]:
    """Make Qwen3.5's two preprocessor files, by role, with the patches of this tower."""
    shared = {
        "patch_size": config["patch_size"],
        "temporal_patch_size": config["temporal_patch_size"],
        "merge_size": config["spatial_merge_size"],
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "processor_class": "Qwen3VLProcessor",
    }
    image = {
        "size": {"longest_edge": 16_777_216, "shortest_edge": 65_536},
        "image_processor_type": "Qwen2VLImageProcessorFast",
    }
    video = {
        "size": {"longest_edge": 25_165_824, "shortest_edge": 4096},
        "video_processor_type": "Qwen3VLVideoProcessor",
    }
    return {
        IMAGE_PREPROCESSOR: json.dumps(shared | image).encode(),
        VIDEO_PREPROCESSOR: json.dumps(shared | video).encode(),
    }
