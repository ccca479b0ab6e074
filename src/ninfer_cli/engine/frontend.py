"""Turns conversations into requests. It needs no weights, so mistakes show before any are loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.lengths import check_length
from ninfer_cli.engine.settings import SEED_BITS, Settings
from ninfer_cli.ops.batch import Sampling
from ninfer_cli.text.messages import Conversation
from ninfer_cli.text.template import ChatTemplate, Prompt, read_template
from ninfer_cli.text.tokenizer import Resources, Tokenizer


@dataclass(frozen=True)
class Request:
    """All that one generation needs besides a runtime."""

    prompt: Prompt
    settings: Settings
    sampling: Sampling
    tokenizer: Tokenizer

    def check_fits(self, context: int) -> None:
        check_length(len(self.prompt.token_ids), context, spare=1)

    def with_seed(self, seed: int) -> Self:
        """The same request with other luck. Any whole number will do."""
        return replace(self, sampling=replace(self.sampling, seed=seed % 2**SEED_BITS))


class Frontend:
    """A model's tokenizer, with its chat template or the one in the file `chat_template`."""

    def __init__(self, resources: Resources, chat_template: Path | None = None) -> None:
        self._resources = resources
        program = None if chat_template is None else read_template(chat_template)
        self.tokenizer = Tokenizer(resources)
        self._template = None if program is None else ChatTemplate(program, self.tokenizer)

    @property
    def template(self) -> ChatTemplate:
        """Compiled on first use: a model without one can still give logits."""
        if self._template is None:
            self._template = ChatTemplate.of_model(self._resources, self.tokenizer)
        return self._template

    def prepare(self, conversation: Conversation, settings: Settings) -> Request:
        for token_id in settings.stop_token_ids:
            if token_id >= self.tokenizer.public_tokens:
                last = self.tokenizer.public_tokens - 1
                raise NinferError(f"the stop token id {token_id} is outside the model's vocabulary, 0 to {last}")
        prompt = self.template.render(conversation, thinking=settings.thinks, effort=settings.reasoning_effort)
        return Request(prompt, settings, settings.sampling(in_reasoning=prompt.in_reasoning), self.tokenizer)

    def prepare_raw(self, prompt: Sequence[str | int], settings: Settings) -> Request:
        """Texts and token ids, with no template. All of the output is answer."""
        ids = [i for part in prompt for i in (self.tokenizer.encode(part) if isinstance(part, str) else [part])]
        raw = Prompt(self.tokenizer.decode(ids), ids, in_reasoning=False)
        return Request(raw, settings, settings.sampling(in_reasoning=False), self.tokenizer)

    def warm_up(self) -> None:
        """Do now what would slow the first request."""
        _ = self.template
