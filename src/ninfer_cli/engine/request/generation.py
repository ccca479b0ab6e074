"""`Generation`, the Python API's iterator over a reply, and the reading of many at once."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.request.batcher import Batcher, Stream
from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.request.reply import FinishReason, ReplyDelta, TokenLogprob
from ninfer_cli.engine.spec.config import Acceptance
from ninfer_cli.text.tools.calls import CallDelta

OPEN_PER_SLOT = 2
"""A batch keeps this many prompts open for each slot, so another thread's prompt never waits behind all of it."""


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A complete call that the model made."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """New tokens, and what they made certain. Within a chunk the reasoning came first, then the answer, then calls."""

    text: str
    reasoning: str
    token_ids: tuple[int, ...]
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls that these tokens completed."""
    logprobs: tuple[TokenLogprob, ...] = ()
    """Those of the tokens that spell `text`, if they were asked for."""


class Generation:
    """Iterate for the answer in pieces, or over `chunks()` for the reasoning and token ids too.

    Work starts at the first read, and ends with the output, on `close`, or when the last reference goes.
    """

    def __init__(self, batcher: Batcher, request: Request) -> None:
        # Nothing here may refer back to self: a cycle would keep an abandoned generation's slot until a collection.
        self._batcher = batcher
        self._request = request
        self._stream = Stream(request)
        self._closed = False
        self._read: list[Chunk] = []
        self._call: list[CallDelta] = []
        """The parts of a call that is not complete yet."""
        request.check_fits(batcher.runtime.max_context)

    @property
    def text(self) -> str:
        """The answer read so far."""
        return "".join(chunk.text for chunk in self._read)

    @property
    def reasoning(self) -> str:
        """The reasoning read so far."""
        return "".join(chunk.reasoning for chunk in self._read)

    @property
    def token_ids(self) -> list[int]:
        """The tokens read so far: reasoning, answer and the stop token."""
        return [token_id for chunk in self._read for token_id in chunk.token_ids]

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The complete calls read so far, if calls are parsed."""
        return [call for chunk in self._read for call in chunk.tool_calls]

    @property
    def logprobs(self) -> list[TokenLogprob]:
        """The log probabilities of the answer's tokens read so far, if they were asked for."""
        return [logprob for chunk in self._read for logprob in chunk.logprobs]

    @property
    def prompt_logprobs(self) -> list[TokenLogprob]:
        """Those of the prompt's tokens after its first, if they were asked for. They come with the first chunk."""
        if self._stream.reply is None or not self._read:
            return []
        pairs = zip(
            self._request.prompt.token_ids[1:], self._stream.reply.sequence.readout_result.logprobs, strict=False
        )
        return [TokenLogprob(token_id, scored.log_probability, scored.best) for token_id, scored in pairs]

    @property
    def message(self) -> dict[str, Any]:
        """What has been read so far, as an assistant's message for the next prompt."""
        calls = [{"type": "function", "function": vars(call).copy()} for call in self.tool_calls]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in optional.items() if value}

    @property
    def prompt_token_ids(self) -> list[int]:
        """The prompt, as the chat template rendered it."""
        return list(self._request.prompt.token_ids)

    @property
    def seed(self) -> int:
        """The seed in use, which repeats this generation."""
        return self._request.sampling.seed

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the output ended, or None while there is more to read."""
        reason = self._stream.finish_reason
        if reason is None or self._stream.unread:
            return "cancelled" if self._closed else None
        return reason

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the output, if one did."""
        reply = self._stream.reply
        return reply.stop_string if reply and self.finish_reason == "stop-string" else None

    @property
    def prefill_seconds(self) -> float:
        """The time from the first read to the first token; 0 until there is one."""
        return self._stream.first_token and self._stream.first_token - self._stream.submitted

    @property
    def decode_seconds(self) -> float:
        """The wall-clock time from the first token to the latest."""
        return self._stream.last_token - self._stream.first_token

    @property
    def _acceptance(self) -> Acceptance:
        return Acceptance() if self._stream.reply is None else self._stream.reply.sequence.acceptance

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        for chunk in self.chunks():
            if chunk.text:
                return chunk.text
        raise StopIteration

    def chunks(self) -> Iterator[Chunk]:
        """The rest of the output, with reasoning and token ids."""
        stream = self._stream
        while not stream.ended or stream.unread:
            if stream.unread:
                self._read.append(self._chunk(stream.unread.popleft()))
                yield self._read[-1]
            else:
                self._advance()
        if stream.error is not None and not self._closed:
            self._closed = True
            raise stream.error

    def read(self) -> str:
        """Run to the end and return the whole answer."""
        deque(self.chunks(), maxlen=0)
        return self.text

    def cancel(self) -> None:
        """End the output at the next step. Unlike `close`, it is safe in another thread or a signal handler."""
        self._stream.cancelled = True

    def close(self) -> None:
        """Stop generating and free the slot for other work."""
        self._closed = True
        self._batcher.end(self._stream, wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._batcher.end(self._stream, wait=False)

    def _advance(self) -> None:
        stream = self._stream
        try:
            self._batcher.submit(stream)
            self._batcher.run_until(lambda: stream.unread or stream.ended)
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        """Like `close`, but it does not wait for another thread's step."""
        self._closed = True
        self._batcher.end(self._stream, wait=False)

    def _chunk(self, piece: ReplyDelta) -> Chunk:
        calls = []
        for delta in piece.calls:
            if delta.name is not None:
                self._call.clear()
            self._call.append(delta)
            if delta.done:
                arguments = json.loads("".join(part.arguments for part in self._call))
                calls.append(ToolCall(name=self._call[0].name or "", arguments=arguments))
        return Chunk(
            text=piece.text,
            reasoning=piece.reasoning,
            token_ids=piece.token_ids,
            tool_calls=tuple(calls),
            logprobs=piece.logprobs,
        )


class BatchError(NinferError):
    """Some prompts of a batch failed. `generations` has all of them, and `errors` each failure by its index."""

    generations: list[Generation]
    errors: dict[int, NinferError]


def read_together(batcher: Batcher, generations: Sequence[Generation], progress: Progress) -> None:
    """Read every generation to its end, with all slots in use. One that fails does not stop the others."""
    waiting, window = enumerate(generations), OPEN_PER_SLOT * batcher.runtime.slots
    running: dict[Stream, int] = {}
    errors, done = {}, 0
    try:
        progress("generating", 0, len(generations), "prompts")
        while done < len(generations):
            for index, generation in islice(waiting, window - len(running)):
                running[generation._stream] = index
                batcher.submit(generation._stream)
            batcher.run_until(lambda: any(stream.ended for stream in running))
            for stream in [stream for stream in running if stream.ended]:
                index, done = running.pop(stream), done + 1
                try:
                    generations[index].read()
                except NinferError as error:
                    errors[index] = error
                progress("generating", done, len(generations), "prompts")
    finally:
        for index in running.values():
            generations[index]._abandon()
    if errors:
        first = min(errors)
        failure = BatchError(f"{len(errors):,} of {done:,} prompts failed, the first at index {first}: {errors[first]}")
        failure.generations, failure.errors = list(generations), dict(sorted(errors.items()))
        raise failure
