"""The public Python interface."""

import inspect
import logging
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.errors import NinferError, check_range
from ninfer_cli.base.files import user_path
from ninfer_cli.base.json import check_value
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.engine.load.model import load_model
from ninfer_cli.engine.options import MAX_SLOTS, DevicePlacement, RuntimeOptions, VisionOptions, served_kv_dtype
from ninfer_cli.engine.request.batcher import Batcher
from ninfer_cli.engine.request.generation import Generation, read_together
from ninfer_cli.engine.request.keywords import (
    ChatKeywords,
    CompletionKeywords,
    check_names,
    settings_of,
    several,
    with_readout,
    with_tuples,
)
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.media.access import TRUSTED, grant_paths
from ninfer_cli.ops.config import Numerics
from ninfer_cli.text.prompt.messages import from_prompt, parse_conversation
from ninfer_cli.text.tokens.length_check import check_ids

log = logging.getLogger("ninfer")

ChatPrompt = str | Sequence[dict[str, Any]]
RawPrompt = str | Iterable[int]

OPTIONS = (
    *(field.name for group in (DevicePlacement, Numerics) for field in fields(group)),
    *("max_context", "kv_capacity", "kv_headroom_mib", "prefill_chunk", "cuda_graph"),
    *("device_profile", "device_profile_path"),
)
"""The keywords that `Engine` passes on to `RuntimeOptions`."""


class Engine:
    """A loaded model: a `.ninfer` or `.gguf` file, a folder, `owner/repo[:QUANT]`, or a name like `smollm2-135m`.

    Options are named after the flags of `ninfer run`. Any thread may call it, and generations are batched together.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        backend: str = "auto",
        *,
        max_concurrency: int | None = None,
        spec: str | None = "auto",
        draft_tokens: int | None = None,
        vision: bool = False,
        vision_residency: str | None = None,
        vision_max_merged: int | None = None,
        mmproj: str | os.PathLike[str] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> None:
        speculation = None if spec in (None, "none") else Speculation(str(spec), draft_tokens)
        if speculation is None and draft_tokens is not None:
            raise NinferError('draft_tokens needs a drafter; leave out either it or spec="none"')
        check_range("max_concurrency", max_concurrency, 1, MAX_SLOTS)
        tower_file = None if mmproj is None else user_path(mmproj)
        runtime_options = RuntimeOptions.of(
            backend=backend,
            slots=max_concurrency or 1,
            spare_slots=max_concurrency is None,
            speculation=speculation,
            vision=VisionOptions.asked(vision, vision_residency, vision_max_merged, tower_file),
            **{name: _converted(name, value) for name, value in options.items()},
        )
        template = None if chat_template is None else user_path(chat_template)
        self._model = load_model(model, runtime_options, template, progress or silent)
        self._frontend, self._runtime = self._model.frontend, self._model.runtime
        self._batcher = Batcher(self._runtime)
        self._lacks_slots = max_concurrency is None and self._runtime.slots == 1

    @property
    def name(self) -> str:
        """The model's public name."""
        return self._model.artifact.name

    @property
    def max_context(self) -> int:
        """The most tokens of prompt and output together."""
        return self._runtime.max_context

    @property
    def vocab_size(self) -> int:
        """The number of columns of `logits`. The last few ids may be padding, and are never sampled."""
        return self._runtime.vocab_size

    @property
    def max_concurrency(self) -> int:
        """How many generations run together. Further ones wait for their turn."""
        return self._runtime.slots

    def generate(self, prompt: ChatPrompt, **options: Unpack[ChatKeywords]) -> Generation:
        """Stream the answer to one user message, or to a list of messages. A bad argument raises at once.

        An image or a video is a data URI or a `pathlib.Path`. With `trust_media_sources`, any path or URL that a
        message names in a string is read too.
        """
        self._runtime.check_open()
        check_names("generate", options, ChatKeywords.__annotations__)
        settings, tools = settings_of(options), options.get("tools")
        messages, granted = grant_paths(prompt)
        conversation = from_prompt(prompt, tools) if isinstance(prompt, str) else parse_conversation(messages, tools)
        if conversation.attachments:
            conversation = replace(conversation, context=self.max_context)
        access = TRUSTED if options.get("trust_media_sources") else granted
        request = self._frontend.prepare(conversation, settings, access)
        return Generation(self._batcher, with_readout(request, options.get("prompt_logprobs")))

    def complete(self, prompt: RawPrompt, **options: Unpack[CompletionKeywords]) -> Generation:
        """Stream what follows a text or a list of token ids, with no chat template. A bad argument raises at once."""
        self._runtime.check_open()
        check_names("complete", options, CompletionKeywords.__annotations__)
        settings = settings_of({**options, "thinking": False})
        parts: Sequence[str | int] = [prompt] if isinstance(prompt, str) else self._token_ids(prompt)
        request = self._frontend.prepare_raw(parts, settings)
        return Generation(self._batcher, with_readout(request, options.get("prompt_logprobs")))

    def generate_batch(
        self,
        prompts: Iterable[ChatPrompt],
        *,
        per_prompt: Iterable[ChatKeywords] | None = None,
        progress: Progress | None = None,
        **options: Unpack[ChatKeywords],
    ) -> list[Generation]:
        """Run `generate` on all prompts by continuous batching, and return the finished generations in their order.

        `per_prompt` has a dict for each prompt, whose options override the shared ones.
        """
        return self._batch(self.generate, prompts, options, per_prompt, progress)

    def complete_batch(
        self,
        prompts: Iterable[RawPrompt],
        *,
        per_prompt: Iterable[CompletionKeywords] | None = None,
        progress: Progress | None = None,
        **options: Unpack[CompletionKeywords],
    ) -> list[Generation]:
        """Like `generate_batch`, for `complete`."""
        return self._batch(self.complete, prompts, options, per_prompt, progress)

    def logits(self, token_ids: Iterable[int]) -> NDArray[np.float32]:
        """Return unmasked logits, `[tokens, vocab_size]`: row t scores the token that follows tokens 0 to t."""
        return self._batcher.logits(self._token_ids(token_ids))

    def tokenize(self, text: str) -> list[int]:
        """Encode `text`, with no template and nothing added. The text of a control token becomes that token."""
        if not isinstance(text, str):  # `tokenizers` would take a list of two for a pair of texts.
            raise NinferError(f"the text must be one string, not a {type(text).__name__}")
        check_value(text, "the text")
        return self._frontend.tokenizer.encode(text)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """Decode `token_ids`, control tokens included."""
        return self._frontend.tokenizer.decode(self._token_ids(token_ids))

    def close(self) -> None:
        """Free the model's memory and files. Closing again does nothing."""
        self._batcher.between_steps(self._model.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _token_ids(self, given: Iterable[int]) -> list[int]:
        try:
            ids = list(map(operator.index, given))
        except TypeError:
            raise NinferError("token ids must be a flat list of whole numbers") from None
        check_ids("token id", ids, self.vocab_size)
        return ids

    def _batch(
        self,
        start: Callable[..., Generation],
        prompts: Iterable[Any],
        shared: Mapping[str, Any],
        per_prompt: Iterable[Mapping[str, Any]] | None,
        progress: Progress | None,
    ) -> list[Generation]:
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise NinferError(f"a batch takes a list of prompts, not a {type(prompts).__name__}")
        prompts, shared = list(prompts), with_tuples(shared)
        own = [{}] * len(prompts) if per_prompt is None else several(per_prompt)
        if len(own) != len(prompts) or not all(isinstance(options, Mapping) for options in own):
            raise NinferError(f"per_prompt must be a list of {len(prompts):,} dicts, one for each prompt")
        generations = []
        for index, (prompt, options) in enumerate(zip(prompts, own, strict=True)):
            try:
                generations.append(start(prompt, **{**shared, **options}))
            except NinferError as error:
                raise NinferError(f"the prompt at index {index}: {error}") from None
        if len(prompts) > 1 and self._lacks_slots:
            self._lacks_slots = False
            log.warning("prompts run one at a time, as no memory is spare; give Engine a max_concurrency, such as 8")
        read_together(self._batcher, generations, progress or silent)
        return generations


def _converted(name: str, value: Any) -> Any:
    """Convert one of `Engine`'s keywords to the type of its field."""
    check_names("Engine", [name], [*OPTIONS, *inspect.signature(Engine).parameters.keys() - {"options"}])
    if name in ("devices", "stage_layers"):
        if isinstance(value, str) or not isinstance(value, Iterable | None):
            example = "GPUs such as [0, 1]" if name == "devices" else "counts such as [24, 40]"
            raise NinferError(f"{name} must be a list of {example}, not {value!r}")
        return several(value)
    if name == "device_profile_path" and value is not None:
        return user_path(value)
    return served_kv_dtype(value) if name == "kv_dtype" and isinstance(value, str) else value
