"""OpenAI's raw completions: no chat template, and no reasoning set apart."""

import codecs
from collections.abc import Sequence
from itertools import accumulate

from fastapi import APIRouter, Response
from starlette.requests import Request as Http

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.request.reply import TokenLogprob
from ninfer_cli.ops.readout import ReadoutResult
from ninfer_cli.server.api.common.choices import MIN_LOGPROB, finish_reason, respond
from ninfer_cli.server.api.common.fields import Json
from ninfer_cli.server.api.common.prompt_logprobs import PromptLogprobsFields
from ninfer_cli.server.api.common.unsupported import unsupported
from ninfer_cli.server.api.completions.request import RawFields
from ninfer_cli.server.response_stream import Answer, ReplyDelta
from ninfer_cli.server.served_model import ServedModel
from ninfer_cli.text.tokens.tokenizer import Tokenizer

router = APIRouter()


class CompletionBody(RawFields, PromptLogprobsFields):
    echo: bool = False
    suffix: str = ""


@router.post("/v1/completions")
async def completions(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, CompletionBody)
    if body.echo and body.suffix:
        raise unsupported("echo", "not together with a suffix")
    requests = await body.prepare(served, top_logprobs=body.logprobs, suffix=body.suffix)
    stream = served.start(http, body.scoring(requests, body.logprobs if body.echo else None), body.n)
    choices = _TextChoices([job.request for job in stream.jobs], body, served.tokenizer)
    return await respond(served, stream, body, choices)


class _TextChoices:
    id_prefix, chunk_object, whole_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, requests: list[Request], body: CompletionBody, tokenizer: Tokenizer) -> None:
        self._echoes = [request.prompt.text if body.echo else "" for request in requests]
        self._requests, self._body = requests, body
        self._scored = body.logprobs is not None
        self._tokenizer = tokenizer
        self._offsets = [len(request.prompt.text) for request in requests]
        """Each choice's length so far in characters, the prompt included."""
        self._decoders = [codecs.getincrementaldecoder("utf-8")(errors="replace") for _ in requests]

    def opening(self, index: int) -> Json | None:
        """An echo with logprobs waits for those."""
        return self.blank(index) | {"text": self._echoes[index]} if self._echoes[index] and not self._scored else None

    def middle(self, index: int, piece: ReplyDelta) -> Json | None:
        if piece.readout:
            return self.blank(index) | {"text": self._echoes[index], "logprobs": self._echoed(index, piece.readout)}
        logprobs = self._logprobs(index, piece.logprobs) if piece.logprobs else None
        if not piece.text and not logprobs:
            return None
        return {"index": index, "text": piece.text, "logprobs": logprobs, "finish_reason": None}

    def blank(self, index: int) -> Json:
        return {"index": index, "text": "", "logprobs": None, "finish_reason": None}

    def finished(self, index: int, answer: Answer) -> Json:
        logprobs = self._logprobs(index, answer.logprobs) if self._scored else None
        if logprobs and self._body.echo and answer.readout:
            logprobs = {name: values + logprobs[name] for name, values in self._echoed(index, answer.readout).items()}
        return {
            "index": index,
            "text": self._echoes[index] + answer.text,
            "logprobs": logprobs,
            "finish_reason": finish_reason(answer.outcome),
            **self._body.scored_prompt(self._requests[index], answer),
        }

    def _echoed(self, index: int, readout: ReadoutResult) -> Json:
        """The prompt's first token has no logprob. Offsets count back from its end, as a BOS token has no text."""
        prompt, decoder = self._requests[index].prompt, codecs.getincrementaldecoder("utf-8")(errors="replace")
        lengths = [len(decoder.decode(self._tokenizer.token_bytes(token_id))) for token_id in prompt.token_ids]
        offsets = accumulate(lengths[:-1], initial=len(prompt.text) - sum(lengths) - len(decoder.decode(b"", True)))
        scored = [
            TokenLogprob(token_id, own.log_probability, own.best[: self._body.logprobs])
            for token_id, own in zip(prompt.token_ids[1:], readout.logprobs, strict=True)
        ]
        return {
            "tokens": [self._spelling(token_id) for token_id in prompt.token_ids],
            "token_logprobs": [None, *(max(each.log_probability, MIN_LOGPROB) for each in scored)],
            "top_logprobs": [None, *map(self._best, scored)],
            "text_offset": [max(offset, 0) for offset in offsets],
        }

    def _logprobs(self, index: int, logprobs: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for sampled in logprobs:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].decode(self._tokenizer.token_bytes(sampled.token_id)))
        return {
            "tokens": [self._spelling(sampled.token_id) for sampled in logprobs],
            "token_logprobs": [max(sampled.log_probability, MIN_LOGPROB) for sampled in logprobs],
            "top_logprobs": [self._best(sampled) for sampled in logprobs],
            "text_offset": offsets,
        }

    def _best(self, sampled: TokenLogprob) -> dict[str, float]:
        """The top logprobs by spelling, always with the sampled token."""
        pairs = (*sampled.best, (sampled.token_id, sampled.log_probability))
        return {self._spelling(token_id): max(logprob, MIN_LOGPROB) for token_id, logprob in pairs}

    def _spelling(self, token_id: int) -> str:
        """Spellings are keys, so parts of characters must not all become U+FFFD."""
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
