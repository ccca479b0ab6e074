"""A reply as a response object, and the events that build it."""

import json
import re
import secrets
import time
from collections.abc import Iterator

from ninfer_cli.engine.request.reply import TokenLogprob
from ninfer_cli.server.api.common.choices import token_logprobs
from ninfer_cli.server.api.common.fields import Json
from ninfer_cli.server.api.common.transcript import seal
from ninfer_cli.server.api.responses.store import item_id, new_response_id
from ninfer_cli.server.api.responses.tools import CallTarget
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.response_stream import Outcome, ReplyDelta
from ninfer_cli.text.tokens.tokenizer import Tokenizer

_KINDS = {
    # An item's type: the prefix of its id, the stem of its events, and the member that its text ends up in.
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "message": ("msg", "response.output_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", None, "arguments"),
}
_STRING_BODY = r'(?:[^"\\]|\\[^u]|\\u[0-9a-fA-F]{4})*+'
_FIRST_VALUE = re.compile(rf'\{{\s*"{_STRING_BODY}"\s*:\s*"')
_WHOLE_ESCAPES = re.compile(_STRING_BODY)


class ResponseWriter:
    """One output item is open at a time. Events share members, so encode each before taking the next."""

    def __init__(self, echo: Json, targets: dict[str, CallTarget], tokenizer: Tokenizer, *, sealed: bool) -> None:
        self.response: Json = {
            "id": new_response_id(),
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **echo,
        }
        self._targets = targets
        self._tokenizer = tokenizer
        self._sealed = sealed
        self._sequence = -1
        self._kind: str | None = None
        self._item: Json = {}
        self._item_keys: Json = {}
        """The members by which an event names the open item."""
        self._texts: list[str] = []
        self._freeform = FreeformInput()
        self._logprobs: list[Json] = []
        self._unsent_logprobs: list[TokenLogprob] = []
        """The logprobs of tokens whose text is still held back."""

    def start(self) -> Iterator[Json]:
        yield self._event("response.created", response=self.response)
        yield self._event("response.in_progress", response=self.response)

    def write(self, piece: ReplyDelta) -> Iterator[Json]:
        self._unsent_logprobs += piece.logprobs
        if piece.reasoning:
            if self._kind != "reasoning":
                yield from self._begin("reasoning", summary=[], content=[])
            yield from self._add(piece.reasoning)
        if piece.text:
            if self._kind != "message":
                yield from self._begin("message", role="assistant", content=[])
            yield from self._add(piece.text, logprobs=self._take_logprobs())
        for call in piece.calls:
            if call.name is not None:
                yield from self._begin_call(self._targets.get(call.name) or CallTarget("function_call", call.name))
            freeform = self._kind == "custom_tool_call"
            yield from self._add(self._freeform.feed(call.arguments) if freeform else call.arguments)
            if call.done:
                yield from self._close("completed")

    def finish(self, outcome: Outcome) -> Iterator[Json]:
        """Completes `response`. `last_event` follows."""
        cut = outcome.finish_reason in ("output-limit", "context-capacity")
        yield from self._close("incomplete" if cut or self._kind not in ("reasoning", "message") else "completed")
        self.response["usage"] = {
            "input_tokens": outcome.prompt_tokens,
            "input_tokens_details": {"cached_tokens": outcome.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": outcome.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
            "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
        }
        if cut:
            self.response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        else:
            self.response.update(status="completed", completed_at=int(time.time()))

    def last_event(self) -> Json:
        return self._event(f"response.{self.response['status']}", response=self.response)

    def fail(self, error: ApiError) -> Iterator[Json]:
        return failure_events(error, self.response, self._sequence + 1)

    def _event(self, kind: str, **members: object) -> Json:
        self._sequence += 1
        return {"type": kind, "sequence_number": self._sequence, **members}

    def _begin_call(self, target: CallTarget) -> Iterator[Json]:
        self._freeform = FreeformInput()
        members: Json = {"call_id": f"call_{secrets.token_hex(12)}"}
        if target.item_type == "tool_search_call":
            members |= {"execution": "client", "arguments": {}}
        else:
            members |= {"name": target.name, _KINDS[target.item_type][2]: ""}
            members |= {"namespace": target.namespace} if target.namespace else {}
        return self._begin(target.item_type, **members)

    def _begin(self, kind: str, **members: object) -> Iterator[Json]:
        yield from self._close("completed")
        index = len(self.response["output"])
        identity = item_id(_KINDS[kind][0], self.response["id"], index)
        self._kind, self._texts, self._logprobs = kind, [], []
        self._item = {"id": identity, "type": kind, "status": "in_progress", **members}
        self._item_keys = {"item_id": identity, "output_index": index}
        yield self._event("response.output_item.added", output_index=index, item=self._item)
        if "content" in members:
            self._item_keys["content_index"] = 0
            yield self._event("response.content_part.added", **self._item_keys, part=self._part(""))

    def _add(self, text: str, **members: object) -> Iterator[Json]:
        self._texts.append(text)
        if text and (stem := _KINDS[self._item["type"]][1]):
            yield self._event(f"{stem}.delta", **self._item_keys, delta=text, **members)

    def _close(self, status: str) -> Iterator[Json]:
        if self._kind is None:
            return
        item, text = self._item, "".join(self._texts)
        _, stem, key = _KINDS[self._kind]
        members: Json = {key: text}
        if self._kind == "message":
            self._take_logprobs()
            members["logprobs"] = self._logprobs
        elif self._kind == "function_call":
            members["name"] = item["name"]
        if stem:
            yield self._event(f"{stem}.done", **self._item_keys, **members)
        if "content" in item:
            item["content"] = [self._part(text)]
            yield self._event("response.content_part.done", **self._item_keys, part=item["content"][0])
        elif stem:
            item[key] = text
        elif status == "completed":
            item[key] = json.loads(text)
        if self._kind == "reasoning" and self._sealed:
            item["encrypted_content"] = seal(text)
        item["status"], self._kind = status, None
        self.response["output"].append(item)
        yield self._event("response.output_item.done", output_index=self._item_keys["output_index"], item=item)

    def _part(self, text: str) -> Json:
        if self._kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _take_logprobs(self) -> list[Json]:
        taken = token_logprobs(self._unsent_logprobs, self._tokenizer)
        self._unsent_logprobs.clear()
        self._logprobs += taken
        return taken


def failure_events(error: ApiError, response: Json | None, number: int) -> Iterator[Json]:
    """The events, numbered from `number`, that end a stream. The official client reads the first, Codex the second."""
    members = {"code": error.code, "message": error.message, "param": error.param, **error.openai_body()}
    yield {"type": "error", "sequence_number": number, **members}
    if response is not None:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response.update(status="failed", error={"code": code, "message": error.message})
        yield {"type": "response.failed", "sequence_number": number + 1, "response": response}


class FreeformInput:
    """Reads a freeform tool's text out of its call's JSON as that arrives, whatever the parameter was called."""

    def __init__(self) -> None:
        self._unread = ""
        self._inside = self._ended = False

    def feed(self, fragment: str) -> str:
        if self._ended:
            return ""
        self._unread += fragment
        if not self._inside:
            if not (opening := _FIRST_VALUE.match(self._unread)):
                return ""
            self._unread, self._inside = self._unread[opening.end() :], True
        end = whole.end() if (whole := _WHOLE_ESCAPES.match(self._unread)) else 0
        text, self._unread = self._unread[:end], self._unread[end:]
        self._ended = self._unread.startswith('"')
        return str(json.loads(f'"{text}"'))
