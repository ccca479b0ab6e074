"""Turns a text into the request that embeds it, and that request's readout into the vector."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.pooling import Pooling
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.json import check_value
from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.model import read_config
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.ops.readout import Readout, ReadoutResult
from ninfer_cli.text.prompt.template import Prompt
from ninfer_cli.text.tokens.length_check import ContextOverflowError, FarTooLongError, check_ids, check_length_early
from ninfer_cli.text.tokens.tokenizer import Tokenizer

_NO_OUTPUT = Settings(max_new=0, thinking=False)
_CHARACTERS_PER_TOKEN = 8
"""A first guess at how much of a long text is needed to fill the input."""


class NoEmbedderError(NinferError):
    """The model's files do not say how to pool its hidden states."""


@dataclass(frozen=True)
class Embedder:
    pooling: Pooling
    tokenizer: Tokenizer
    max_tokens: int
    """The longest input, with the tokens that are added to it."""
    width: int

    @classmethod
    def of(cls, artifact: Artifact, tokenizer: Tokenizer, context: int) -> "Embedder":
        if (pooling := artifact.pooling) is None:
            raise NoEmbedderError(f"{artifact.name} is no embedding model; use one such as Qwen/Qwen3-Embedding-0.6B")
        return cls(pooling, tokenizer, min(pooling.max_tokens, context - 1), read_config(artifact).hidden_size)

    def request(self, given: str | Sequence[int], *, truncate: bool = False) -> Request:
        """Token ids are taken as they are. An input that is too long is refused, or with `truncate` loses its end."""
        if isinstance(given, str):
            check_value(given, "the input")
            prefix, suffix = self.pooling.prefix_ids, self.pooling.suffix_ids
            ids = self._encode(self.pooling.prompt + given, truncate)
        else:
            check_ids("the token id", given, self.tokenizer.tokenizer_size)
            prefix, ids, suffix = (), list(given), ()
        room = max(self.max_tokens - len(prefix) - len(suffix), 0)
        if len(ids) > room and not (truncate and room):
            raise ContextOverflowError(len(prefix) + len(ids) + len(suffix), self.max_tokens)
        ids = [*prefix, *ids[:room], *suffix]
        if not ids:
            raise NinferError("the input is empty, so it has no embedding")
        rows = range(len(ids))
        readout = Readout(pooled={"last": rows[-1:], "mean": rows, "first": rows[:1]}[self.pooling.mode])
        return Request(Prompt("", ids, in_reasoning=False), _NO_OUTPUT, Sampling(), self.tokenizer, readout=readout)

    def vector(self, request: Request, result: ReadoutResult, dimensions: int | None = None) -> NDArray[np.float32]:
        """With `dimensions` the vector is cut to its first values, before any scaling to length 1."""
        assert request.readout is not None
        assert result.hidden_sum is not None
        mean = result.hidden_sum[:dimensions] / len(request.readout.pooled)
        length = np.linalg.norm(mean) if self.pooling.normalise else 0
        return (mean / (length or 1)).astype(np.float32)

    def _encode(self, text: str, truncate: bool) -> list[int]:
        """Of a text that is far too long, only a start that still has twice the tokens that fit is tokenised."""
        try:
            check_length_early(text, self.tokenizer, self.max_tokens)
        except FarTooLongError:
            if not truncate:
                raise
            end = _CHARACTERS_PER_TOKEN * self.max_tokens
            while len(ids := self.tokenizer.encode(text[:end])) < 2 * self.max_tokens and end < len(text):
                end *= 2
            return ids
        return self.tokenizer.encode(text)
