"""Finished responses, kept in memory for `previous_response_id` and for reading back."""

import json
import secrets
import threading
from collections import Counter, OrderedDict
from contextlib import suppress
from dataclasses import dataclass

from ninfer_cli.server.api.common.fields import Json, invalid
from ninfer_cli.server.http.errors import ApiError

MAX_ENTRIES = 1024
MAX_BYTES = 256 << 20
MAX_SHARE = 4
"""One entry, or all that one request refers to, may take 1/MAX_SHARE of the bytes."""
MIN_SHARED_BYTES = 4096
_LOST = {"role": "system", "content": "[Left out: a part of your earlier reply that is no longer stored.]"}

MediaPath = tuple[int, str, int, str]
"""Where a data URI stands: an item, its member that holds parts, a part, and the part's member."""


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(16)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An item's id holds its response's id, so that a reference can be resolved without an index."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def referred_response(item: Json) -> str | None:
    """The id of the response whose output `item` refers to, or None if it is no reference."""
    if item.get("type") == "item_reference" or (not item.get("type") and "id" in item and "role" not in item):
        return "resp_" + str(item.get("id")).partition("_")[2].partition("_")[0]
    return None


@dataclass(frozen=True)
class _Entry:
    """A response with its whole history, so that it outlives earlier ones. It is encoded, so its size is known."""

    response: bytes
    inputs: bytes
    media: dict[MediaPath, str]
    """Data URIs taken out of the inputs, so that the entries of one conversation can share them."""

    @property
    def size(self) -> int:
        """The size in bytes, without the media."""
        return len(self.response) + len(self.inputs)

    def whole_inputs(self) -> list[Json]:
        inputs: list[Json] = json.loads(self.inputs)
        for (item, parts, part, key), uri in self.media.items():
            inputs[item][parts][part][key] = uri
        return inputs


class ResponseStore:
    """An LRU store that any thread may call."""

    def __init__(self) -> None:
        self.size = 0
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._media: dict[str, str] = {}
        """The one copy of each data URI."""
        self._uses: Counter[str] = Counter()
        self._lock = threading.Lock()

    def put(self, response: Json, inputs: list[Json]) -> bool:
        """Store a response, and return whether it was small enough to keep."""
        listed = _listed(inputs, response["id"])
        media = _take_media(listed)
        entry = _Entry(_encode(response), _encode(listed), media)
        if entry.size + sum(map(len, media.values())) > MAX_BYTES // MAX_SHARE:
            return False
        with self._lock:
            self._entries[response["id"]] = entry
            self.size += entry.size
            for spot, uri in media.items():
                self.size += 0 if uri in self._media else len(uri)
                media[spot] = shared = self._media.setdefault(uri, uri)
                self._uses[shared] += 1
            while len(self._entries) > MAX_ENTRIES or self.size > MAX_BYTES:
                self._drop(next(iter(self._entries)))
        return True

    def response(self, response_id: str) -> bytes:
        return self._find(response_id).response

    def inputs(self, response_id: str) -> list[Json]:
        return self._find(response_id).whole_inputs()

    def history(self, response_id: str) -> list[Json]:
        entry = self._find(response_id, "previous_response_id")
        return [*entry.whole_inputs(), *_output_of(entry.response)]

    def delete(self, response_id: str) -> None:
        with self._lock:
            if response_id not in self._entries:
                raise _missing("response", response_id, None)
            self._drop(response_id)

    def resolve(self, inputs: list[Json]) -> list[Json]:
        """Replace each reference by the output item that it names.

        If that is gone, a note takes its place, since the client will resend the reference. Only the last is refused.
        """
        outputs: dict[str, Json] = {}
        read = 0
        resolved = []
        for index, item in enumerate(inputs):
            if response_id := referred_response(item):
                wanted, where = str(item.get("id")), f"input[{index}].id"
                if wanted not in outputs:
                    with suppress(ApiError):
                        response = self._find(response_id).response
                        outputs |= {output["id"]: output for output in _output_of(response)}
                        read += len(response)
                if wanted not in outputs and index == len(inputs) - 1:
                    raise _missing("item", wanted, where)
                if read > MAX_BYTES // MAX_SHARE:
                    raise invalid("input", "refers to too much; send the items themselves")
                item = outputs.pop(wanted, _LOST)  # A second reference to it reads, and counts, its response again.
            resolved.append(item)
        return resolved

    def _drop(self, response_id: str) -> None:
        entry = self._entries.pop(response_id)
        self.size -= entry.size
        for uri in entry.media.values():
            self._uses[uri] -= 1
            if not self._uses[uri]:
                del self._uses[uri], self._media[uri]
                self.size -= len(uri)

    def _find(self, response_id: str, param: str | None = None) -> _Entry:
        with self._lock:
            if response_id not in self._entries:
                raise _missing("response", response_id, param)
            self._entries.move_to_end(response_id)
            return self._entries[response_id]


def _output_of(response: bytes) -> list[Json]:
    """Give the output items without their log probabilities, which could take a history past the limits of a body."""
    output: list[Json] = json.loads(response)["output"]
    for item in output:
        for part in item.get("content", ()):
            part.get("logprobs", []).clear()
    return output


def _listed(inputs: list[Json], response_id: str) -> list[Json]:
    """Input items in the full form in which OpenAI lists them. Pages follow ids, so those must be distinct."""
    listed: dict[str, Json] = {}
    for index, sent in enumerate(inputs):
        item: Json = {"type": "message", "status": "completed"}
        item |= {key: value for key, value in sent.items() if value is not None}
        if not isinstance(item.get("id"), str) or item["id"] in listed:
            item["id"] = item_id("in", response_id, index)
        if item["type"] == "message" and isinstance(item.get("content"), str):
            kind = {"type": "output_text", "annotations": []} if item["role"] == "assistant" else {"type": "input_text"}
            item["content"] = [{**kind, "text": item["content"]}]
        listed[item["id"]] = item
    return list(listed.values())


def _take_media(listed: list[Json]) -> dict[MediaPath, str]:
    """Return the long data URIs, and blank them in copies of the items' lists of parts."""
    media = {}
    for index, item in enumerate(listed):
        for member in ("content", "output"):
            if isinstance(item.get(member), list):
                item[member] = parts = list(item[member])
                for at, part in enumerate(parts):
                    for key in ("image_url", "video_url") if isinstance(part, dict) else ():
                        if isinstance(uri := part.get(key), str) and len(uri) > MIN_SHARED_BYTES and uri.isascii():
                            media[index, member, at, key] = uri
                            parts[at] = parts[at] | {key: ""}
    return media


def _encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _missing(what: str, wanted: str, param: str | None) -> ApiError:
    message = f"the {what} {wanted[:64]!r} is not stored; only recent ones are, and none after a restart"
    return ApiError(404, "response_not_found", message, param)
