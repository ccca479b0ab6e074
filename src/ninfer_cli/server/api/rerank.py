"""Reranking, in the shape of Jina's and Cohere's API or of TEI's. The routes and the score are NInfer's."""

import math
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field
from starlette.requests import Request as Http

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.engine.request.relevance import INSTRUCTION, Judge, sharing_prefix
from ninfer_cli.server.api.common.choices import json_response
from ninfer_cli.server.api.common.fields import MAX_SALT_CHARACTERS, BodyFields, Integer, Json, invalid
from ninfer_cli.server.api.common.many_prompts import answer_in_batches
from ninfer_cli.server.http.bodies import Many
from ninfer_cli.server.http.errors import ApiError, as_api_error
from ninfer_cli.server.served_model import ServedModel
from ninfer_cli.text.tokens.length_check import ContextOverflowError, FarTooLongError

MAX_DOCUMENTS = 1000
MAX_CHARACTERS = 1 << 23
"""The most text in all of a request's prompts, each of which repeats the query and the instruction."""

Document = Annotated[str, BeforeValidator(lambda given: given.get("text") if isinstance(given, dict) else given)]

router = APIRouter()


class RerankBody(BodyFields):
    query: str = Field(min_length=1)
    documents: Many[Document] = Field([], max_length=MAX_DOCUMENTS)
    texts: Many[Document] = Field([], max_length=MAX_DOCUMENTS)
    instruction: str = ""
    top_n: Integer = Field(0, ge=0)
    return_documents: bool = True
    return_text: bool = False
    raw_scores: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_SALT_CHARACTERS)


@router.post("/v1/rerank")
@router.post("/v1/reranking")
@router.post("/rerank")
@router.post("/reranking")
async def rerank(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, RerankBody)
    name, documents = ("texts", body.texts) if body.texts else ("documents", body.documents)
    if bool(body.texts) == bool(body.documents):
        raise invalid("documents", f"or texts, but not both, must hold 1 to {MAX_DOCUMENTS:,} documents")
    if sum(map(len, documents)) + len(documents) * len(body.query + body.instruction) > MAX_CHARACTERS:
        raise invalid(name, f"may have {MAX_CHARACTERS:,} characters in all, counting the query for each; send fewer")
    if served.card.embeds:
        raise ApiError(501, "rerank_not_supported", "an embedding model cannot rerank; use one such as Qwen3-Reranker")
    instruction, frontend = body.instruction or INSTRUCTION, served.loaded.frontend
    try:
        judge = await served.work(Judge, frontend, instruction, body.query, served.card.context, body.cache_salt)
    except NinferError as error:
        raise ApiError(501, "rerank_not_supported", str(error)) from None
    requests = [await served.work(_request, judge, text, f"{name}[{index}]") for index, text in enumerate(documents)]
    answers = await answer_in_batches(served, http, await served.work(sharing_prefix, requests))

    def response() -> Json | list[Json]:
        odds = [judge.log_odds(answer.logprobs[0]) for answer in answers]
        ranked = sorted(range(len(odds)), key=lambda index: -odds[index])[: body.top_n or None]
        results = [_result(body, index, documents[index], odds[index]) for index in ranked]
        tokens = sum(answer.outcome.prompt_tokens for answer in answers)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return (
            results if body.texts else {"object": "list", "model": served.card.id, "results": results, "usage": usage}
        )

    return await json_response(served, response)


def _request(judge: Judge, document: str, where: str) -> Request:
    try:
        return judge.request(document)
    except (ContextOverflowError, FarTooLongError) as overflow:
        error = as_api_error(overflow)
        error.param, error.message = where, f"{where} with the query: {overflow}"
        raise error from None


def _result(body: RerankBody, index: int, document: str, log_odds: float) -> Json:
    score = log_odds if body.raw_scores else math.exp(min(log_odds, 0)) / (1 + math.exp(-abs(log_odds)))
    if body.texts:
        return {"index": index, "score": score} | ({"text": document} if body.return_text else {})
    return {"index": index, "relevance_score": score} | (
        {"document": {"text": document}} if body.return_documents else {}
    )
