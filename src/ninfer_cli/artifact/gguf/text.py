"""Turns a GGUF vocabulary into the Hugging Face tokenizer files of an artifact. They split text as llama.cpp does."""

import json
import math
from collections.abc import Mapping
from typing import Any

from ninfer_cli.artifact.hf.files import GENERATION_CONFIG, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, named_templates
from ninfer_cli.base.validate import MalformedError, UnsupportedError, as_list, quoted

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
MAX_PIECE_CHARACTERS = 128
"""Longer SentencePiece tokens get no merges, since finding them tries every split of a token."""

_PREFIX = "tokenizer.ggml."
_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_NAMED |= {f"fim_{role}_token": f"fim_{role}" for role in ("pre", "suf", "mid", "pad", "rep", "sep")}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
"""llama.cpp takes these for a file that states none."""
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "repeat_last_n",
}
"""The keys under `general.sampling`, with their names in `generation_config.json`."""
_ENDS = frozenset({"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"})
"""A GGUF file names one EOS token, where a checkpoint may have several. These control tokens end a reply too."""


def _words(letters: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased_words(ending: str, digits: str) -> str:
    """Mistral's and OpenAI's own pattern. llama.cpp approximates it: only ASCII letters have a case there."""
    return (
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{ending}|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{ending}"
        rf"|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3")
_TEKKEN_NAMES = ("tekken", "pixtral")
_FROM_TIKTOKEN = (*_LLAMA3_NAMES, *_TEKKEN_NAMES)
"""With these, a word that is a token is never merged from its parts, and a text starts with BOS by default."""
_WHOLE_WORDS = (*_FROM_TIKTOKEN, "gpt-4o", "glm4")
"""The same, but perhaps without BOS."""
PRE_TOKENIZERS = {
    "gpt-2": (_GPT2,),
    "smollm": (r"\p{N}", _GPT2),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_words(r"\p{L}", ""),)),
    "qwen35": (_words(r"\p{L}\p{M}", ""),),
    **dict.fromkeys((*_LLAMA3_NAMES, "glm4"), (_words(r"\p{L}", "{1,3}"),)),
    **dict.fromkeys(_TEKKEN_NAMES, (_cased_words("", ""),)),
    "deepseek-v3": (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    "gpt-4o": (_cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "{1,3}"),),
}
"""Each pre-tokenizer's patterns, which split a text into words in this order."""


class Vocabulary:
    """A validated GGUF vocabulary. Each tokenizer file is generated only when it is asked for."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._own = own = {key.removeprefix(_PREFIX): metadata[key] for key in metadata if key.startswith(_PREFIX)}
        if own.get("model") not in ("gpt2", "llama", "gemma4"):
            raise UnsupportedError(f"the tokenizer {quoted(own.get('model', 'none'))}")
        self._byte_level = own["model"] == "gpt2"
        self._has_merges = own["model"] != "llama"
        if self._byte_level and str(own.get("pre")) not in PRE_TOKENIZERS:
            raise UnsupportedError(f"the pre-tokenizer {quoted(own.get('pre', 'default'))}")
        tokens = self._list("tokens", str)
        self.size = used = len(tokens)
        """The vocabulary size, including the unused tokens that pad the model's matrices."""
        self._types = self._list("token_type", int, self.size)
        while used and self._types[used - 1] == UNUSED:
            used -= 1
        self._tokens = [token or f"[EMPTY_{id}]" for id, token in enumerate(tokens[:used])]
        self._ids = dict(zip(self._tokens, range(used), strict=True))
        if len(self._ids) < used:
            twice = next(token for id, token in enumerate(self._tokens) if self._ids[token] != id)
            raise MalformedError(f"the token {quoted(twice)} appears twice")
        self._added = [id for id in range(used) if self._types[id] in (UNKNOWN, CONTROL, USER_DEFINED)]
        usual = {} if self._has_merges else _SENTENCEPIECE_IDS
        stated = {role: own.get(f"{role}_token_id", usual.get(role)) for role in (*_NAMED.values(), "eot", "eom")}
        # Some files give an id that is no token, most often for padding. llama.cpp ignores it too.
        self._special = {role: id for role, id in stated.items() if type(id) is int and 0 <= id < used}
        self._joins = self._list("merges", str) if self._has_merges else self._list("scores", float, self.size)
        self._sampling = {  # Rounding undoes fp32, in which 0.95 is 0.949999988.
            name: round(value, 6)
            for key, name in _SAMPLING.items()
            if isinstance(value := metadata.get(f"general.sampling.{key}"), int | float) and math.isfinite(value)
        }
        self._template = metadata.get("tokenizer.chat_template", "")
        if not isinstance(self._template, str):
            raise MalformedError("tokenizer.chat_template must be a string")
        self._tool_template = metadata.get("tokenizer.chat_template.tool_use")

    @property
    def roles(self) -> list[str]:
        return [TOKENIZER, TOKENIZER_CONFIG, *([TEMPLATE] if self._template else []), GENERATION_CONFIG]

    def added_ids(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Give the ids that llama.cpp puts before an input, and those after it."""
        wanted = {"bos": self._adds_bos, "eos": bool(self._own.get("add_eos_token"))}
        if absent := next((role for role in wanted if wanted[role] and role not in self._special), None):
            raise MalformedError(f"{_PREFIX}{absent}_token_id names no token")
        before, after = ((self._special[role],) if adds else () for role, adds in wanted.items())
        return before, after

    @property
    def _adds_bos(self) -> bool:
        if self._own["model"] == "gemma4":  # Its first files wrongly say that it needs none.
            return True
        return bool(self._own.get("add_bos_token", not self._byte_level or self._own["pre"] in _FROM_TIKTOKEN))

    def resource(self, role: str) -> bytes:
        if role == TEMPLATE:
            return str(self._template).encode()
        make = {TOKENIZER: self._tokenizer, TOKENIZER_CONFIG: self._config, GENERATION_CONFIG: self._generation}[role]
        return json.dumps(make(), ensure_ascii=False, separators=(",", ":")).encode()

    def _list(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        items = as_list(self._own.get(key), _PREFIX + key)
        if type(items[0]) is not kind or length not in (None, len(items)):
            raise MalformedError(f"{_PREFIX}{key} has items of the wrong type, or not one for each token")
        return items

    def _config(self) -> dict[str, Any]:
        named = {name: self._tokens[self._special[role]] for name, role in _NAMED.items() if role in self._special}
        if self._template and isinstance(self._tool_template, str):
            named |= named_templates(self._template, self._tool_template)
        return {**named, "add_bos_token": self._adds_bos}

    def _generation(self) -> dict[str, Any]:
        stated = [self._special[role] for role in ("eos", "eot", "eom") if role in self._special]
        ends = sorted({*stated, *(id for id in self._added if self._tokens[id] in _ENDS)})
        listed = self._own.get("suppress_tokens")
        suppressed = [id for id in listed if type(id) is int] if isinstance(listed, list) else []
        return {"eos_token_id": ends, **self._sampling} | ({"suppress_tokens": suppressed} if suppressed else {})

    def _tokenizer(self) -> dict[str, Any]:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": id, "content": self._tokens[id], **flags, "special": self._types[id] != USER_DEFINED}
            for id in self._added
        ]
        return {"version": "1.0", "added_tokens": added, **(self._bpe() if self._byte_level else self._pieces())}

    def _bpe(self) -> dict[str, Any]:
        pre = self._own["pre"]
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in PRE_TOKENIZERS[pre]
        ]
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
            "decoder": as_bytes,
            "model": {"type": "BPE", "ignore_merges": pre in _WHOLE_WORDS, "vocab": self._ids, "merges": self._joins},
        }

    def _pieces(self) -> dict[str, Any]:
        merges = self._joins if self._has_merges else self._merges_by_score()
        padded = self._own.get("add_space_prefix", not self._has_merges)
        prefix = [{"type": "Prepend", "prepend": _WORD_START}] if padded else []
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": _WORD_START}
        back = {"type": "Replace", "pattern": {"String": _WORD_START}, "content": " "}
        return {
            "normalizer": {"type": "Sequence", "normalizers": [*prefix, spaces]},
            "decoder": {"type": "Sequence", "decoders": [back, {"type": "ByteFallback"}, {"type": "Fuse"}]},
            "model": {"type": "BPE", "byte_fallback": True, "vocab": self._ids, "merges": merges},
        }

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the token of the best score, which is BPE in that order."""
        pieces = [
            (id, token)
            for id, token in enumerate(self._tokens)
            if self._types[id] == NORMAL and len(token) <= MAX_PIECE_CHARACTERS
        ]
        return [
            (token[:cut], token[cut:])
            for _, token in sorted(pieces, key=lambda piece: -self._joins[piece[0]])
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in self._ids and token[cut:] in self._ids
        ]
