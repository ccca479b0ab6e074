"""Text to token ids and back."""

import codecs
import re
from collections.abc import Callable, Iterable
from typing import Any

import tokenizers
from tokenizers import normalizers

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import decode_text
from ninfer_cli.base.json import parse_json
from ninfer_cli.text.forms import choose_syntax
from ninfer_cli.text.output.syntax import DEFAULT_SYNTAX, Syntax
from ninfer_cli.text.tokens.plain_mark import PLAIN_MARK, Marker

Resources = Callable[[str], bytes | None]
"""A model's Hugging Face files by name."""

NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
MAX_TEXT_CHARACTERS = 1 << 24
"""The longest text, some four million tokens. Encoding takes many times a text's size in memory."""
MAX_CONTROL_CHARACTERS = 256
DOWNLOAD_AGAIN = "download or convert the model again"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TAG = re.compile("\N{LOWER ONE EIGHTH BLOCK}?<.+>")
_CALL_TAG = re.compile(r"</?(?:function|invoke|param|parameter)\b")
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE spells visible Latin-1 bytes as themselves, and the others in order from U+0100."""
    hidden = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    return {chr(0x100 + hidden.index(byte) if byte in hidden else byte): bytes([byte]) for byte in range(256)}


_BYTE_OF = _byte_alphabet()


class Tokenizer:
    """A model's tokenizer. `tokenizer.json` is parsed once, by the library alone."""

    def __init__(self, resources: Resources, syntax: Syntax = DEFAULT_SYNTAX, template: str = "") -> None:
        """`syntax` holds unless the source of the chat `template` and the vocabulary show another."""
        self.config = json_resource(resources, "tokenizer_config.json")
        self._inner = _load(resources("tokenizer.json"))
        _add_configured_tokens(self._inner, self.config.get("added_tokens_decoder") or {})

        added = self._inner.get_added_tokens_decoder()
        self.added_tokens: dict[int, Any] = added
        """The library's `AddedToken` records, by id."""
        self.syntax = syntax = choose_syntax(template, {token.content for token in added.values()}, syntax)
        self._added: dict[int, bytes] = {token_id: token.content.encode() for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        markers = syntax.parsed_markers
        parsed = {one for one, token in added.items() if token.content in markers or _CALL_TAG.match(token.content)}
        self.hidden_ids = self.special_ids - parsed
        """Special tokens that add nothing to the output. Some tokenizers flag tags that the parsers need to see."""
        controls = [
            one for one in added.values() if one.special or one.content in markers or _TAG.fullmatch(one.content)
        ]
        if any(len(token.content) > MAX_CONTROL_CHARACTERS for token in controls):
            raise unusable("tokenizer.json", f"a control token has more than {MAX_CONTROL_CHARACTERS} characters")
        self._specials = Marker(token.content for token in controls if token.special)
        self._controls = Marker(token.content for token in controls)
        _honour_plain_mark(self._inner, controls)

        self.byte_level = "ByteLevel" in repr(self._inner.decoder)
        self.padded = not self.byte_level and _pads(self._inner)
        """Whether a text gets a space of the tokenizer's own in front, as in most SentencePiece models."""
        self.tokenizer_size: int = self._inner.get_vocab_size(with_added_tokens=True)
        """Ids below this have a spelling. The model's matrices may have more rows."""
        self.named_tokens = _named_tokens(self.config)
        """Spellings by the names that templates use, such as `bos_token`."""
        self.generation_config = json_resource(resources, "generation_config.json")
        self.stop_ids = self._stop_ids()
        self.suppressed_ids = self._suppressed_ids()
        self.start_id = self._start_id()
        """The BOS token, if the model expects it before a text. A chat template writes its own."""

    def _start_id(self) -> int | None:
        """Llama 3's files do not state `add_bos_token`: their post-processor adds it."""
        bos: int | None = self._inner.token_to_id(self.named_tokens.get("bos_token", ""))
        wanted = self.config.get("add_bos_token")
        if bos is not None and wanted is None:
            wanted = self._inner.encode("").ids[:1] == [bos]
        return bos if wanted else None

    def _stop_ids(self) -> frozenset[int]:
        """The end tokens of `generation_config.json`, the tokenizer's EOS, and the added tokens that end a turn."""
        stated = self.generation_config.get("eos_token_id")
        ids = [] if stated is None else stated if isinstance(stated, list) else [stated]
        if not all(type(token_id) is int and 0 <= token_id < self.tokenizer_size for token_id in ids):
            raise unusable("generation_config.json", "eos_token_id is not a token id or a list of them")
        eos = self._inner.token_to_id(self.named_tokens.get("eos_token", ""))
        turn_ends = (one for one, token in self.added_tokens.items() if token.content in self.syntax.turn_ends)
        # Harmony ends its reasoning with the token that ends other models' turns.
        return frozenset({*ids, eos, *turn_ends} - {None, self.token_id(self.syntax.think_close)})

    def _suppressed_ids(self) -> tuple[int, ...]:
        """The `suppress_tokens` of `generation_config.json`. What is no token's id is ignored, as in llama.cpp."""
        stated = self.generation_config.get("suppress_tokens")
        ids = stated if isinstance(stated, list) else []
        return tuple(dict.fromkeys(one for one in ids if type(one) is int and 0 <= one < self.tokenizer_size))

    def encode(self, text: str) -> list[int]:
        """Ids for `text` and nothing around it. Spellings of control tokens become those tokens, unless `as_plain`."""
        check_size(text)
        return self.encode_many([text])[0]

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        try:
            # The batch form skips offsets and releases the GIL.
            return [encoding.ids for encoding in self._inner.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # The library raises no narrower type.
            raise NinferError(f"the model's tokenizer cannot encode this text: {error}") from None

    def as_plain(self, text: str, *, keep_tags: bool = False) -> str:
        """Mark `text` so that `encode` finds no control token in it, wherever a template puts it.

        Control tokens are the special ones and added tags such as `</think>`. `keep_tags` leaves the latter alone.
        """
        return (self._specials if keep_tags else self._controls).mark(text)

    def token_id(self, spelling: str) -> int | None:
        """The id of the token that the vocabulary spells so."""
        found: int | None = self._inner.token_to_id(spelling)
        return found

    def token_bytes(self, token_id: int) -> bytes:
        """The UTF-8 that a token stands for, which may be part of a character."""
        if token_id in self._added:
            return self._added[token_id]
        piece: str = self._inner.id_to_token(token_id) or ""
        if self.byte_level:
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in piece)
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace(_WORD_START, " ").encode()

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text of whole tokens, special ones included."""
        detokenizer = Detokenizer(self, keep_special=True)
        return "".join(map(detokenizer.feed, token_ids)) + detokenizer.finish()


class Detokenizer:
    """Turns ids into whole characters as they arrive. Bytes that form no character become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, *, keep_special: bool, continues: bool = False) -> None:
        """SentencePiece starts a text with a space of its own, which is dropped unless the output `continues` one."""
        self._tokenizer = tokenizer
        self._hidden = frozenset() if keep_special else tokenizer.hidden_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._padding = b" " if tokenizer.padded and not continues else b""

    def feed(self, token_id: int) -> str:
        if token_id in self._hidden:
            return ""
        data = self._tokenizer.token_bytes(token_id).removeprefix(self._padding)
        self._padding = b""
        return self._utf8.decode(data)

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)


def check_size(text: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise NinferError(f"the prompt is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters; shorten it")


def unusable(name: str, reason: object, advice: str = DOWNLOAD_AGAIN) -> NinferError:
    return NinferError(f"the model's {name} is unusable ({reason}); {advice}")


def json_resource(resources: Resources, name: str, advice: str = DOWNLOAD_AGAIN) -> dict[str, Any]:
    data = resources(name)
    what = f"the model's {name}"
    # Read as transformers reads it: a file that was edited by hand may repeat a key, and now cannot be mended.
    document = {} if data is None else parse_json(decode_text(data, what), what, last_key_wins=True)
    if not isinstance(document, dict):
        raise unusable(name, "it is not an object", advice)
    return document


def _load(data: bytes | None) -> Any:
    if data is None:
        raise unusable("tokenizer.json", "it is missing")
    try:
        inner = tokenizers.Tokenizer.from_buffer(data.removeprefix(codecs.BOM_UTF8))
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # A panic in the library is no Exception.
        raise unusable("tokenizer.json", error) from None
    inner.no_truncation()
    inner.no_padding()
    return inner


def _pads(inner: Any) -> bool:
    text = inner.normalizer.normalize_str("a")
    words = inner.pre_tokenizer.pre_tokenize_str(text) if inner.pre_tokenizer else []
    return bool((words[0][0] if words else text).startswith(_WORD_START))


def _add_configured_tokens(inner: Any, records: Any) -> None:
    """Add the tokens that only `tokenizer_config.json` has. The library numbers them in the order they come."""
    try:
        for token_id, record in sorted((int(key), record) for key, record in records.items()):
            if inner.id_to_token(token_id) is None:
                flags = {flag: record[flag] for flag in _TOKEN_FLAGS if flag in record}
                inner.add_tokens([tokenizers.AddedToken(record["content"], **flags)])
                if inner.token_to_id(record["content"]) != token_id:
                    raise unusable("tokenizer_config.json", f"token {token_id} does not follow the ids before it")
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise unusable("tokenizer_config.json", "added_tokens_decoder is malformed") from None


def _honour_plain_mark(inner: Any, controls: list[Any]) -> None:
    late = [token for token in controls if token.normalized]  # These would be found after the mark has gone.
    for token in late:
        flags = {flag: getattr(token, flag) for flag in _TOKEN_FLAGS} | {"normalized": False}
        inner.add_tokens([tokenizers.AddedToken(token.content, **flags)])
    unmark = normalizers.Replace(PLAIN_MARK, "")
    inner.normalizer = unmark if inner.normalizer is None else normalizers.Sequence([unmark, inner.normalizer])


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    values = {name: config.get(name) for name in NAMED_TOKENS}
    spellings = {name: value.get("content") if isinstance(value, dict) else value for name, value in values.items()}
    return {name: spelling for name, spelling in spellings.items() if isinstance(spelling, str)}
