"""llama.cpp's routes to the tokenizer and the chat template."""

from collections.abc import Sequence

from fastapi import APIRouter, Response
from pydantic import Field
from starlette.requests import Request as Http

from ninfer_cli.server.api.chat.request import ChatBody
from ninfer_cli.server.api.common.choices import json_response
from ninfer_cli.server.api.common.fields import BodyFields, Json, invalid
from ninfer_cli.server.served_model import ServedModel
from ninfer_cli.text.tokens.segments import encode_in_slices
from ninfer_cli.text.tokens.tokenizer import Tokenizer

MAX_CHARACTERS = 1 << 22
MAX_PIECES = 500_000
_IDS_AT_ONCE = 1 << 14

router = APIRouter()


class TokenizeBody(BodyFields):
    content: str = Field(max_length=MAX_CHARACTERS)
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(BodyFields):
    tokens: list[int] = Field(fail_fast=True)


@router.post("/tokenize")
async def tokenize(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, TokenizeBody)
    token_ids = await served.work(_token_ids, body, served.tokenizer)
    if body.with_pieces:
        return await json_response(served, lambda: {"tokens": _pieces(token_ids, served.tokenizer)})
    return Response(await served.work(_tokens_json, token_ids), media_type="application/json")


@router.post("/detokenize")
async def detokenize(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, DetokenizeBody)
    return await json_response(served, lambda: {"content": _text(body.tokens, served.tokenizer)})


@router.post("/apply-template")
async def apply_template(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, ChatBody)
    request = await body.prepare(served)
    return await json_response(served, lambda: {"prompt": request.prompt.text})


def _token_ids(body: TokenizeBody, tokenizer: Tokenizer) -> Sequence[int]:
    token_ids = encode_in_slices(tokenizer, body.content if body.parse_special else tokenizer.as_plain(body.content))
    if body.add_special and tokenizer.start_id is not None:
        token_ids.insert(0, tokenizer.start_id)
    return token_ids


def _tokens_json(token_ids: Sequence[int]) -> bytes:
    """Write the response in slices, since a JSON encoder would hold an object for each of millions of ids."""
    parts = (token_ids[start : start + _IDS_AT_ONCE] for start in range(0, len(token_ids), _IDS_AT_ONCE))
    return b'{"tokens":[%s]}' % b",".join(",".join(map(str, part)).encode() for part in parts)


def _pieces(token_ids: Sequence[int], tokenizer: Tokenizer) -> list[Json]:
    if len(token_ids) > MAX_PIECES:
        raise invalid("with_pieces", f"gives at most {MAX_PIECES:,} tokens; shorten the content")
    return [{"id": token_id, "piece": _piece(tokenizer.token_bytes(token_id))} for token_id in token_ids]


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _text(token_ids: list[int], tokenizer: Tokenizer) -> str:
    if not all(0 <= token_id < tokenizer.tokenizer_size for token_id in token_ids):
        raise invalid("tokens", f"must be ids from 0 to {tokenizer.tokenizer_size - 1}")
    return tokenizer.decode(token_ids)
