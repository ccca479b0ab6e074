"""Asks a model whether a document answers a query, in Qwen3-Reranker's words, and reads the odds of yes and no."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.frontend import Frontend, Request
from ninfer_cli.engine.request.reply import TokenLogprob
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.text.prompt.messages import Conversation

SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
BIAS = 100.0
"""Added to every answer's logit, this makes the answers the likeliest tokens and leaves their ratios as they were."""


class Judge:
    """Makes one request for each document. No sampling default, the server's or the model's, applies to it."""

    def __init__(self, frontend: Frontend, instruction: str, query: str, context: int, salt: str | None) -> None:
        self._frontend = frontend
        self._instruction = instruction
        self._query = query
        self._context = context
        self._settings = Settings(max_new=1, thinking=False, raw_output=True, cache_salt=salt)
        self._yes, self._no = self._answer_ids("yes"), self._answer_ids("no")
        answers = (*self._yes, *self._no)
        biases = tuple((token_id, BIAS) for token_id in answers)
        self._sampling = Sampling(temperature=1.0, top_k=1, biases=biases, top_logprobs=len(answers))
        self._has_pair_roles = not self._shows_document(pair_roles=False) and self._shows_document(pair_roles=True)

    def request(self, document: str) -> Request:
        request = self._frontend.prepare(
            self._conversation(self._query, document, self._has_pair_roles), self._settings
        )
        prompt, tokenizer = request.prompt, request.tokenizer
        if prompt.in_reasoning:  # The template cannot turn thinking off.
            closing = tokenizer.encode(tokenizer.syntax.ending)
            prompt = replace(prompt, token_ids=prompt.token_ids + closing, in_reasoning=False)
        request = replace(request, prompt=prompt, sampling=self._sampling)
        request.check_fits(self._context)
        return request

    def log_odds(self, first: TokenLogprob) -> float:
        """ln(P(yes) / P(no)) at the first token. An answer that is not listed counts as the last one that is."""
        best = dict(first.best)
        yes, no = ([best.get(token_id, min(best.values())) for token_id in ids] for ids in (self._yes, self._no))
        return float(np.logaddexp.reduce(yes) - np.logaddexp.reduce(no))

    def _answer_ids(self, word: str) -> list[int]:
        spellings = self._frontend.tokenizer.encode_many([word, word.capitalize()])
        if not (found := {token_ids[0] for token_ids in spellings if len(token_ids) == 1}):
            raise NinferError(f'this model cannot rerank, as "{word}" is not one of its tokens; use Qwen3-Reranker')
        return sorted(found)

    def _conversation(self, query: str, document: str, pair_roles: bool) -> Conversation:
        """A reranker's own template may hold the wording, and take messages with the roles `query` and `document`."""
        turns = {"system": self._instruction, "query": query, "document": document}
        if not pair_roles:
            turns = {
                "system": SYSTEM,
                "user": f"<Instruct>: {self._instruction}\n<Query>: {query}\n<Document>: {document}",
            }
        return Conversation(
            [{"role": role, "content": text} for role, text in turns.items()], [], context=self._context
        )

    def _shows_document(self, *, pair_roles: bool) -> bool:
        mark = secrets.token_hex(8)
        try:
            return mark in self._frontend.prepare(self._conversation("", mark, pair_roles), self._settings).prompt.text
        except NinferError:
            return False


def sharing_prefix(requests: Sequence[Request]) -> list[Request]:
    """Give the requests one breakpoint, where they part. Saving a snapshot after each document would serve nothing."""
    prompts = [request.prompt.token_ids for request in requests]
    pairs = zip(min(prompts), max(prompts), strict=False)  # What these two share, all share.
    shared = next((position for position, (low, high) in enumerate(pairs) if low != high), 0)
    breakpoints = (shared,) if shared else ()
    return [replace(request, prompt=replace(request.prompt, breakpoints=breakpoints)) for request in requests]
