"""llama.cpp's route for editors, which fills the gap between two texts."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field, model_validator
from starlette.requests import Request as Http

from ninfer_cli.engine.request.settings import MAX_COUNT
from ninfer_cli.server.api.common.fields import BodyFields, Integer
from ninfer_cli.server.api.completions.line_limits import within_limits
from ninfer_cli.server.api.completions.llama_cpp import LlamaCompletionBody, respond
from ninfer_cli.server.api.completions.request import infill_request
from ninfer_cli.server.http.bodies import Many
from ninfer_cli.server.http.errors import ApiError
from ninfer_cli.server.served_model import ServedModel
from ninfer_cli.text.tokens.infill import File, Infill, NoInfillError

MAX_FILES = 1024
MAX_NAME_CHARACTERS = 4096
MAX_INDENT = 4096

router = APIRouter()


class ExtraFile(BodyFields):
    filename: str = Field("tmp", max_length=MAX_NAME_CHARACTERS)
    text: str


class InfillBody(LlamaCompletionBody):
    input_prefix: str
    input_suffix: str
    input_extra: Many[ExtraFile] = Field([], max_length=MAX_FILES)
    prompt: str = ""
    """The end of the prefix. Editors put the cursor's line here."""
    n_indent: Integer = Field(0, ge=0, le=MAX_INDENT)
    t_max_predict_ms: Integer = Field(0, ge=-1, le=MAX_COUNT)

    @model_validator(mode="before")
    @classmethod
    def _greedy_for_infill_sampler(cls, given: dict[str, Any]) -> dict[str, Any]:
        """llama.cpp's editor plugins ask for its `infill` sampler, which keeps only the few likeliest tokens."""
        if isinstance(given.get("samplers"), list) and "infill" in given["samplers"]:
            return given | {"samplers": None, "temperature": given.get("temperature") or 0}
        return given


@router.post("/infill")
async def infill(http: Http) -> Response:
    served = ServedModel.of(http)
    body = await served.read(http, InfillBody)
    try:
        layout = Infill(served.tokenizer)
    except NoInfillError as error:
        raise ApiError(501, "infill_not_supported", str(error)) from None
    settings = await body.raw_settings(served, top_logprobs=body.alternatives)
    context = served.card.context
    room = context - (context // 8 if body.max_new is None else min(max(body.max_new, 1), context // 2))
    files = [File(file.filename, file.text) for file in body.input_extra]
    prompt = await served.work(layout.project_prompt, body.input_prefix + body.prompt, body.input_suffix, files, room)
    stream = served.start(http, await infill_request(served, layout, prompt, settings), body.n)
    events = within_limits(stream, served.service, body.n_indent, body.t_max_predict_ms)
    return await respond(served, stream, events, body, truncated=prompt.truncated)
