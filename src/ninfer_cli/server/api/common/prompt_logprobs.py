"""The logprobs of a prompt's own tokens, and vLLM's field for them."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.ops.batch import MAX_TOP_LOGPROBS
from ninfer_cli.ops.readout import Readout
from ninfer_cli.server.api.common.fields import ChoiceFields, Integer, Json, invalid
from ninfer_cli.server.response_stream import Answer

MAX_VALUES = 1 << 20
"""The most logprobs of prompts in one response, the top ones included."""


class PromptLogprobsFields(ChoiceFields):
    prompt_logprobs: Integer | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    def scoring(self, requests: Sequence[Request], echoed: int | None = None) -> list[Request]:
        """Have the prompts scored if the body asks for that. `echoed` is the count of top logprobs for an echo."""
        if self.stream and self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "cannot be streamed; leave out one or the other")
        if echoed is None and self.prompt_logprobs is None:
            return list(requests)
        top, lengths = max(echoed or 0, self.prompt_logprobs or 0), [len(each.prompt.token_ids) for each in requests]
        if sum(lengths) * self.n * (1 + top) > MAX_VALUES:
            name = "logprobs" if self.prompt_logprobs is None else "prompt_logprobs"
            raise invalid(name, f"would give over {MAX_VALUES:,} values for the prompts; ask for fewer")
        return [
            replace(request, readout=Readout(range(length - 1), top), all_logprobs=echoed is not None)
            for request, length in zip(requests, lengths, strict=True)
        ]

    def scored_prompt(self, request: Request, answer: Answer) -> Json:
        """vLLM's `prompt_logprobs`, if the body asks for it: null for the first token, and then entries by id."""
        if self.prompt_logprobs is None or answer.readout is None:
            return {}

        def entry(token_id: int, logprob: float, rank: int) -> tuple[str, Json]:
            spelling = request.tokenizer.token_bytes(token_id).decode(errors="replace")
            return str(token_id), {"logprob": logprob, "rank": rank, "decoded_token": spelling}

        tokens: list[Json | None] = [None]
        for token_id, own in zip(request.prompt.token_ids[1:], answer.readout.logprobs, strict=True):
            best = (entry(*other, rank) for rank, other in enumerate(own.best[: self.prompt_logprobs], 1))
            tokens.append(dict([entry(token_id, own.log_probability, own.rank), *best]))
        return {"prompt_logprobs": tokens}
