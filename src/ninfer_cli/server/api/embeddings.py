"""Embeddings, in the shapes of OpenAI's, llama.cpp's and Ollama's APIs."""

import base64
import time
from typing import Any, Literal, NamedTuple

import numpy as np
from fastapi import APIRouter, Response
from numpy.typing import NDArray
from pydantic import AliasChoices, Field
from starlette.requests import Request as Http

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.request.embedding import Embedder, NoEmbedderError
from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.server.api.common.choices import json_response
from ninfer_cli.server.api.common.fields import BodyFields, Integer, Json, invalid
from ninfer_cli.server.api.common.many_prompts import answer_in_batches
from ninfer_cli.server.api.common.unsupported import unsupported
from ninfer_cli.server.api.ollama.request import KeepAlive
from ninfer_cli.server.http.context import RequestContext
from ninfer_cli.server.http.errors import ApiError, as_api_error
from ninfer_cli.server.served_model import ServedModel
from ninfer_cli.text.tokens.length_check import ContextOverflowError, FarTooLongError

MAX_INPUTS = 2048
MAX_TOKENS = 1 << 20
"""The most tokens in all of a request's inputs."""

router = APIRouter()


class EmbeddingsBody(BodyFields):
    input: str | list[Any] = Field(validation_alias=AliasChoices("input", "content"))
    dimensions: Integer | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] = "float"
    truncate: bool = False
    truncate_prompt_tokens: Integer | None = None
    embd_normalize: Integer = 2

    def inputs(self) -> list[str | list[int]]:
        """An array of token ids is one input. Any other array holds several."""
        given = self.input
        several = given if isinstance(given, list) and not (given and type(given[0]) is int) else [given]
        if len(several) > MAX_INPUTS:
            raise invalid("input", f"may hold at most {MAX_INPUTS:,} inputs")
        if not all(isinstance(one, str) or (isinstance(one, list) and set(map(type, one)) <= {int}) for one in several):
            raise invalid("input", "must be a string, an array of token ids, or an array of those")
        return several


class OllamaEmbedBody(EmbeddingsBody):
    input: str | list[Any] = Field([], validation_alias=AliasChoices("input", "prompt"))
    truncate: bool = True
    keep_alive: KeepAlive = None

    def inputs(self) -> list[str | list[int]]:
        """An empty input only asks to load the model."""
        return super().inputs() if self.input else []


class _Embedded(NamedTuple):
    vectors: list[NDArray[np.float32]]
    tokens: int


@router.post("/v1/embeddings")
async def openai_embeddings(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, EmbeddingsBody)
    if body.input == []:
        raise invalid("input", "must not be empty")
    vectors, tokens = await _embed(served, http, body)

    def response() -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": _encoded(vector, body.encoding_format)}
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": served.card.id, "data": data, "usage": usage}

    return await json_response(served, response)


@router.post("/embedding")
@router.post("/embeddings")
async def llama_cpp_embeddings(http: Http) -> Response:
    served = ServedModel.of(http)
    vectors, _ = await _embed(served, http, await served.read(http, EmbeddingsBody))
    entries = ({"index": index, "embedding": [vector.tolist()]} for index, vector in enumerate(vectors))
    return await json_response(served, lambda: list(entries))


@router.post("/api/embed")
async def ollama_embed(http: Http) -> Response:
    served = ServedModel.of(http)
    vectors, tokens = await _embed(served, http, await served.read(http, OllamaEmbedBody))
    nanoseconds = round(1e9 * (time.perf_counter() - RequestContext.of(http.scope).began))
    head = {"model": served.card.id, "total_duration": nanoseconds, "load_duration": 0, "prompt_eval_count": tokens}
    return await json_response(served, lambda: head | {"embeddings": [vector.tolist() for vector in vectors]})


@router.post("/api/embeddings")
async def ollama_embedding(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, OllamaEmbedBody)
    if body.input and not isinstance(body.input, str):
        raise invalid("prompt", "must be a string; /api/embed takes several")
    vectors, _ = await _embed(served, http, body)
    return await json_response(served, lambda: {"embedding": vectors[0].tolist() if vectors else []})


async def _embed(served: ServedModel, http: Http, body: EmbeddingsBody) -> _Embedded:
    try:
        embedder = await served.work(Embedder.of, served.loaded.artifact, served.tokenizer, served.card.context)
    except NoEmbedderError as error:
        raise ApiError(501, "embeddings_not_supported", str(error)) from None
    if body.truncate_prompt_tokens is not None:
        raise unsupported("truncate_prompt_tokens", "send truncate: true")
    if body.embd_normalize != EmbeddingsBody.model_fields["embd_normalize"].default:
        raise unsupported("embd_normalize", "the model's files say whether its vectors are scaled")
    if (body.dimensions or 0) > embedder.width:
        raise invalid("dimensions", f"may be at most this model's {embedder.width:,}")
    requests = await served.work(_requests, embedder, body)
    answers = await answer_in_batches(served, http, requests)

    def vectors() -> list[NDArray[np.float32]]:
        results = (answer.readout for answer in answers if answer.readout)
        return [embedder.vector(*each, body.dimensions) for each in zip(requests, results, strict=True)]

    return _Embedded(await served.work(vectors), sum(answer.outcome.prompt_tokens for answer in answers))


def _requests(embedder: Embedder, body: EmbeddingsBody) -> list[Request]:
    requests, tokens = [], 0
    for index, given in enumerate(body.inputs()):
        try:
            requests.append(embedder.request(given, truncate=body.truncate))
        except NinferError as problem:
            error, where = as_api_error(problem), f"input[{index}]"
            too_long = f"{where} has over {embedder.max_tokens:,} tokens; shorten it, or send truncate: true"
            overflows = isinstance(problem, ContextOverflowError | FarTooLongError)
            error.param, error.message = where, too_long if overflows else f"{where}: {problem}"
            raise error from None
        tokens += len(requests[-1].prompt.token_ids)
        if tokens > MAX_TOKENS:
            raise invalid("input", f"may have {MAX_TOKENS:,} tokens in all; send fewer")
    return requests


def _encoded(vector: NDArray[np.float32], encoding: str) -> Any:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode() if encoding == "base64" else vector.tolist()
