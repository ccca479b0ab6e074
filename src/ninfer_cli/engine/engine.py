"""The public Python interface."""

import difflib
import inspect
import os
import threading
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import user_path
from ninfer_cli.base.json import check_value
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.engine.load.model import load_model
from ninfer_cli.engine.options import DevicePlacement, RuntimeOptions, VisionOptions, served_kv_dtype
from ninfer_cli.engine.request.generation import Generation, claim
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.media.access import TRUSTED, grant_paths
from ninfer_cli.ops.config import Numerics
from ninfer_cli.text.prompt.messages import from_prompt, parse_conversation

OPTIONS = (
    *(field.name for group in (DevicePlacement, Numerics) for field in fields(group)),
    *("max_context", "kv_capacity", "kv_headroom_mib", "prefill_chunk", "cuda_graph"),
    *("device_profile", "device_profile_path"),
)
"""The keywords that `Engine` passes on to `RuntimeOptions`."""


class Engine:
    """A loaded model: a `.ninfer` or `.gguf` file, a folder, `owner/repo[:QUANT]`, or a name like `smollm2-135m`.

    Options are named after the flags of `ninfer run`. One generation runs at a time.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        backend: str = "auto",
        *,
        spec: str | None = None,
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
            raise NinferError('draft_tokens needs a drafter; add spec="auto"')
        tower_file = None if mmproj is None else user_path(mmproj)
        runtime_options = RuntimeOptions.of(
            backend=backend,
            speculation=speculation,
            vision=VisionOptions.asked(vision, vision_residency, vision_max_merged, tower_file),
            **{name: _converted(name, value) for name, value in options.items()},
        )
        template = None if chat_template is None else user_path(chat_template)
        self._model = load_model(model, runtime_options, template, progress or silent)
        self._frontend, self._runtime = self._model.frontend, self._model.runtime
        self._turn = threading.Lock()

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

    def generate(
        self,
        prompt: str | Sequence[dict[str, Any]],
        *,
        tools: Sequence[dict[str, Any]] | None = None,
        json_schema: dict[str, Any] | None = None,
        max_new: int | None = None,
        thinking: bool = True,
        reasoning_effort: str | None = None,
        thinking_budget: int | None = None,
        greedy: bool = False,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        reasoning_stop: str | Iterable[str] | None = None,
        stop_token_ids: Iterable[int] | None = None,
        raw_output: bool = False,
        trust_media_sources: bool = False,
    ) -> Generation:
        """Stream the answer to one user message, or to a list of messages. A bad argument raises at once.

        An image or a video is a data URI or a `pathlib.Path`. With `trust_media_sources`, any path or URL that a
        message names in a string is read too.
        """
        self._runtime.check_open()
        settings = Settings(
            max_new=max_new,
            thinking=thinking,
            reasoning_effort=reasoning_effort,
            thinking_budget=thinking_budget,
            greedy=greedy,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            min_p=min_p,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            seed=seed,
            stop=_several(stop),
            reasoning_stop=_several(reasoning_stop),
            stop_token_ids=_several(stop_token_ids),
            raw_output=raw_output,
            json_schema=json_schema,
        )
        settings.check_for_reader()
        messages, granted = grant_paths(prompt)
        conversation = from_prompt(prompt, tools) if isinstance(prompt, str) else parse_conversation(messages, tools)
        if conversation.attachments:
            conversation = replace(conversation, context=self.max_context)
        request = self._frontend.prepare(conversation, settings, TRUSTED if trust_media_sources else granted)
        return Generation(self._runtime, request, self._turn)

    def logits(self, token_ids: Iterable[int]) -> NDArray[np.float32]:
        """Return unmasked logits, `[tokens, vocab_size]`: row t scores the token that follows tokens 0 to t."""
        claim(self._turn)
        try:
            return self._runtime.logits(token_ids)
        finally:
            self._turn.release()

    def tokenize(self, text: str) -> list[int]:
        """Encode `text`, with no template and nothing added. The text of a control token becomes that token."""
        if not isinstance(text, str):  # `tokenizers` would take a list of two for a pair of texts.
            raise NinferError(f"the text must be one string, not a {type(text).__name__}")
        check_value(text, "the text")
        return self._frontend.tokenizer.encode(text)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """Decode `token_ids`, control tokens included."""
        ids = list(token_ids)
        if not all(isinstance(token_id, int | np.integer) and 0 <= token_id < self.vocab_size for token_id in ids):
            raise NinferError(f"token ids must be whole numbers from 0 to {self.vocab_size - 1}")
        return self._frontend.tokenizer.decode(map(int, ids))

    def close(self) -> None:
        """Free the model's memory and files. Closing again does nothing."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _converted(name: str, value: Any) -> Any:
    """Convert one of `Engine`'s keywords to the type of its field."""
    if name not in OPTIONS:
        near = difflib.get_close_matches(name, [*OPTIONS, *inspect.signature(Engine).parameters], n=1, cutoff=0)
        raise TypeError(f"Engine has no option {name!r}; the nearest is {near[0]!r}")
    if name in ("devices", "stage_layers"):
        if isinstance(value, str) or not isinstance(value, Iterable | None):
            example = "GPUs such as [0, 1]" if name == "devices" else "counts such as [24, 40]"
            raise NinferError(f"{name} must be a list of {example}, not {value!r}")
        return _several(value)
    if name == "device_profile_path" and value is not None:
        return user_path(value)
    return served_kv_dtype(value) if name == "kv_dtype" and isinstance(value, str) else value


def _several(value: object) -> tuple[Any, ...]:
    """Turn None, one value or many into a tuple."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
