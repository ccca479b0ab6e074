"""Prefix affinity: digests that identify a request as the next turn of an earlier one, in any protocol."""

import hashlib
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ninfer_cli.server.api.anthropic.history import BILLING_HEADER
from ninfer_cli.server.api.responses.store import referred_response
from ninfer_cli.server.http.bodies import MAX_ITEMS, parse_document
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.proxy.relay import RESPONSES

CHATS = ("/v1/chat/completions", "/chat/completions", "/v1/messages", "/api/chat")
COMPLETIONS = ("/v1/completions", "/completion", "/completions", "/api/generate", "/infill")
GENERATING = (RESPONSES, *CHATS, *COMPLETIONS)
MIN_PROMPT_BYTES = 64
"""A shorter raw prompt is the prefix of too many others to be worth tracking."""

_KEY = secrets.token_bytes(16)
"""The digests are keyed, so that none can be matched with a guess at its prompt."""
_UNSTABLE = frozenset(
    {"role", "type", "id", "status", "annotations", "logprobs", "cache_control", "prompt_cache_breakpoint"}
    | {"reasoning", "reasoning_content", "thinking", "signature"}
)
"""Members that clients add, move or drop when they send a turn again."""
_SYSTEM, _ASKING, _ANSWERING = b"s", b"q", b"a"


@dataclass(frozen=True)
class PrefixAffinity:
    answered: tuple[bytes, ...] = ()
    """Digests of the request's prefixes that an answer follows, shortest first."""
    unanswered: tuple[bytes, ...] = ()
    """Digests of the longer prefixes, up to the whole request."""
    marks: tuple[bytes, ...] = ()
    """Digests of the prefixes that its next turn may begin with."""
    length: int = 0
    """The length of a raw prompt, in bytes."""
    stored: bytes | None = None
    """The digest of the id of a stored response that the request needs."""


def digest_of(response_id: str) -> bytes:
    return _hasher(b"r" + response_id.encode(errors="replace")).digest()


def affinity_of(path: str, body: bytes, lengths: Iterable[int]) -> PrefixAffinity:
    """`lengths` are those of earlier raw prompts. A bad request has no affinity, and its replica refuses it."""
    if path.startswith(f"{RESPONSES}/resp_"):
        return PrefixAffinity(stored=digest_of(path.split("/")[3]))
    if path not in (*GENERATING, f"{RESPONSES}/input_tokens"):
        return PrefixAffinity()
    try:
        document = parse_document(body)
    except ApiError:
        return PrefixAffinity()
    # Where a request is sent must not show that a caller with another salt has sent the same text.
    salt = _hasher(str(document.get("cache_salt") or "").encode()).digest()
    if path in COMPLETIONS:
        return _of_prompt(salt, document.get("input_extra" if path == "/infill" else "prompt"), lengths)
    if path in CHATS:
        return _of_turns(salt, document.get("system"), _objects(document.get("messages")))
    sent = document.get("input")
    items = [{"role": "user", "content": sent}] if isinstance(sent, str) else _objects(sent)
    if needed := document.get("previous_response_id") or next(filter(None, map(referred_response, items)), None):
        return PrefixAffinity(stored=digest_of(str(needed)))
    return _of_turns(salt, document.get("instructions"), items) if path == RESPONSES else PrefixAffinity()


def _of_turns(salt: bytes, system: Any, turns: list[dict[str, Any]]) -> PrefixAffinity:
    """Instructions alone make no digest: many conversations share them."""
    hasher, kinds = _hasher(b"t" + salt), []
    digests: list[bytes] = []
    for turn in [{"role": "system", "content": system}, *turns]:
        kind, texts = _kind(turn), list(_texts(turn))
        if texts and turn.get("type") != "reasoning":
            hasher.update(b"\xff" + kind + b"\xfe".join(texts))
            if digests or kind != _SYSTEM:
                digests.append(hasher.digest())
                kinds.append(kind)
    # An assistant's turn at the very end is the start of an answer, and not one that was given.
    last_answer = b"".join(kinds).rstrip(_ANSWERING).rfind(_ANSWERING)
    split = max(last_answer, 0)
    # Some clients rewrite their last question once it is history, so the answer before it is marked too.
    marks = digests[-1:] if last_answer < 0 else [digests[last_answer], digests[-1]]
    return PrefixAffinity(tuple(digests[:split]), tuple(digests[split:]), tuple(marks))


def _of_prompt(salt: bytes, prompt: Any, lengths: Iterable[int]) -> PrefixAffinity:
    """A raw prompt has no turns, so it is cut wherever an earlier one ended."""
    text = memoryview(b"\xfe".join(_texts(prompt)))
    if len(text) < MIN_PROMPT_BYTES:
        return PrefixAffinity()
    hasher, digests, start = _hasher(b"p" + salt), [], 0
    for end in [*sorted(length for length in lengths if length < len(text)), len(text)]:
        hasher.update(text[start:end])
        digests.append(hasher.digest())
        start = end
    return PrefixAffinity(tuple(digests[:-1]), (digests[-1],), (digests[-1],), len(text))


def _kind(turn: dict[str, Any]) -> bytes:
    if turn.get("role") in ("system", "developer"):
        return _SYSTEM
    return _ANSWERING if turn.get("role") == "assistant" or str(turn.get("type")).endswith("_call") else _ASKING


def _texts(value: Any) -> Iterator[bytes]:
    """The texts in a value without their wrapping, so that a string equals a list of one text block."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value.keys() - _UNSTABLE)]
    if isinstance(value, list):
        for member in value:
            yield from _texts(member)
    elif value is not None:
        text = str(value)
        if text := text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text:
            yield text.encode()


def _objects(value: Any) -> list[dict[str, Any]]:
    return [member for member in value[:MAX_ITEMS] if isinstance(member, dict)] if isinstance(value, list) else []


def _hasher(start: bytes) -> hashlib.blake2b:
    return hashlib.blake2b(start, digest_size=16, key=_KEY)
