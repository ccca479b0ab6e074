"""The body of a raw completion request, in OpenAI's form or llama.cpp's."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.ops.batch import MAX_TOP_LOGPROBS
from ninfer_cli.server.api.common.fields import MAX_CHOICES, ChoiceFields, Integer, invalid
from ninfer_cli.server.http.bodies import MAX_ITEMS
from ninfer_cli.server.served_model import ServedModel

RawPrompt = list[str | int]
Alternatives = Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class RawFields(ChoiceFields):
    prompt: str | list[Any]
    logprobs: Annotated[Alternatives | None, BeforeValidator(lambda value: None if value is False else value)] = None
    """False asks for none, as on the other routes."""

    async def prepare(self, served: ServedModel, *, top_logprobs: int | None) -> list[Request]:
        settings = await served.work(self.generation_settings, served.tokenizer)
        settings["top_logprobs"] = top_logprobs
        if self.seed < 0:
            settings["seed"] = None
        return [await served.prepare_raw(prompt, **settings) for prompt in await served.work(self._prompts)]

    def _prompts(self) -> list[RawPrompt]:
        """An array that holds a token id is one prompt. Any other array holds several."""
        given = self.prompt
        if isinstance(given, str) or not given or any(type(item) is int for item in given):
            given = [given]
        if len(given) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"and n may ask for at most {MAX_CHOICES} choices in all")
        prompts = [prompt if isinstance(prompt, list) else [prompt] for prompt in given]
        if any(type(item) not in (str, int) for prompt in prompts for item in prompt):
            raise invalid("prompt", "must be a string, an array of token ids and strings, or an array of such prompts")
        if sum(type(item) is str for prompt in prompts for item in prompt) > MAX_ITEMS:
            raise invalid("prompt", f"may hold at most {MAX_ITEMS:,} strings; join them")
        return prompts
