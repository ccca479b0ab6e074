"""The body of a raw completion request, in OpenAI's form or llama.cpp's."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ninfer_cli.engine.request.frontend import Request
from ninfer_cli.ops.batch import MAX_TOP_LOGPROBS
from ninfer_cli.server.api.common.fields import MAX_CHOICES, ChoiceFields, Integer, Json, invalid
from ninfer_cli.server.api.common.unsupported import unsupported
from ninfer_cli.server.http.bodies import MAX_ITEMS
from ninfer_cli.server.served_model import ServedModel
from ninfer_cli.text.prompt.breakpoints import MIN_RAW_TOKENS
from ninfer_cli.text.tokens.infill import Infill, InfillPrompt, NoInfillError
from ninfer_cli.text.tokens.length_check import check_length_early

RawPrompt = list[str | int]
Alternatives = Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class RawFields(ChoiceFields):
    prompt: str | list[Any]
    logprobs: Annotated[Alternatives | None, BeforeValidator(lambda value: None if value is False else value)] = None
    """False asks for none, as on the other routes."""

    async def prepare(self, served: ServedModel, *, top_logprobs: int | None, suffix: str = "") -> list[Request]:
        """With a `suffix`, each request fills the gap between its prompt and that."""
        settings = await self.raw_settings(served, top_logprobs=top_logprobs)
        prompts = await served.work(self._prompts)
        if not suffix:
            return [await served.prepare_raw(prompt, **settings) for prompt in prompts]
        if any(type(part) is int for prompt in prompts for part in prompt):
            raise invalid("prompt", "must be text, not token ids, when there is a suffix")
        return [await gap_request(served, "".join(map(str, prompt)), suffix, settings) for prompt in prompts]

    async def raw_settings(self, served: ServedModel, *, top_logprobs: int | None) -> Json:
        settings = await served.work(self.generation_settings, served.tokenizer)
        settings["top_logprobs"] = top_logprobs
        if self.seed < 0:
            settings["seed"] = None
        return settings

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


async def gap_request(served: ServedModel, prefix: str, suffix: str, settings: Json) -> Request:
    """A request for the text between `prefix` and `suffix`, which are never cut."""
    try:
        layout = Infill(served.tokenizer)
    except NoInfillError as error:
        raise unsupported("suffix", str(error)) from None
    await served.work(check_length_early, prefix + suffix, served.tokenizer, served.card.context)
    return await infill_request(served, layout, await served.work(layout.prompt, prefix, suffix), settings)


async def infill_request(served: ServedModel, layout: Infill, prompt: InfillPrompt, settings: Json) -> Request:
    """The next keystroke changes the edited file, so the prefix cache's breakpoint is before it."""
    request = await served.prepare_raw(prompt.token_ids, **settings)
    breakpoints = (prompt.shared,) if prompt.shared >= MIN_RAW_TOKENS else ()
    stop_ids = (*request.settings.stop_token_ids, *(() if request.settings.ignore_eos else layout.stop_ids))
    return replace(
        request,
        prompt=replace(request.prompt, breakpoints=breakpoints),
        settings=replace(request.settings, stop_token_ids=stop_ids),
    )
