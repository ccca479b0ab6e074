"""The public Python interface."""

import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.hub.catalogue import resolve
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import user_path
from ninfer_cli.base.json import check_value
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.engine.options import VisionOptions
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.request.generation import Generation, claim
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.gpu.driver import driver_starting
from ninfer_cli.media.access import TRUSTED, grant_paths
from ninfer_cli.text.prompt.messages import from_prompt, parse_conversation


class Engine:
    """A loaded model: a `.ninfer` or `.gguf` file, or a name such as `smollm2-135m`.

    Options are named after the flags of `ninfer run`. One generation runs at a time.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        backend: str = "auto",
        *,
        device: int = 0,
        devices: Sequence[int] | None = None,
        max_context: int | None = None,
        kv_capacity: int | None = None,
        kv_headroom_mib: int | None = None,
        prefill_chunk: int | None = None,
        cuda_graph: bool = True,
        kv_dtype: str = "bf16",
        rope_yarn: bool = False,
        rope_yarn_factor: float = 1.0,
        prefill_a8: bool | None = None,
        gdn_state_fp16: bool = False,
        embedding_bits: int | None = None,
        lm_head_bits: int | None = None,
        mtp_experts_q4: bool = False,
        device_profile: str = "auto",
        device_profile_path: str | os.PathLike[str] | None = None,
        spec: str | None = None,
        draft_tokens: int | None = None,
        vision: bool = False,
        vision_residency: str | None = None,
        vision_max_merged: int | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        progress: Progress | None = None,
    ) -> None:
        speculation = None if spec in (None, "none") else Speculation(str(spec), draft_tokens)
        if speculation is None and draft_tokens is not None:
            raise NinferError('draft_tokens needs a drafter; add spec="auto"')
        if isinstance(devices, str) or not isinstance(devices, Iterable | None):
            raise NinferError(f"devices must be a list of GPUs such as [0, 1], not {devices!r}")
        if device and devices:
            raise NinferError("device contradicts devices; leave one out")
        options = RuntimeOptions.of(
            backend=backend,
            device=device,
            devices=tuple(devices or ()),
            max_context=max_context,
            kv_capacity=kv_capacity,
            kv_headroom_mib=kv_headroom_mib,
            prefill_chunk=prefill_chunk,
            cuda_graph=cuda_graph,
            kv_dtype=kv_dtype,
            rope_yarn=rope_yarn,
            rope_yarn_factor=rope_yarn_factor,
            prefill_a8=prefill_a8,
            gdn_state_fp16=gdn_state_fp16,
            embedding_bits=embedding_bits,
            lm_head_bits=lm_head_bits,
            mtp_experts_q4=mtp_experts_q4,
            device_profile=device_profile,
            device_profile_path=None if device_profile_path is None else user_path(device_profile_path),
            speculation=speculation,
            vision=VisionOptions.asked(vision, vision_residency, vision_max_merged),
        )
        template = None if chat_template is None else user_path(chat_template)
        with ExitStack() as opened:
            artifact = opened.enter_context(Artifact.open(resolve(model, progress or silent)))
            with driver_starting(backend):
                self._frontend = Frontend.of(artifact, template, options)
            self._runtime = Runtime(artifact, options, self._frontend.tokenizer.tokenizer_size, progress or silent)
            opened.callback(self._runtime.close)
            self._opened: ExitStack | None = opened.pop_all()
        self._name = artifact.name
        self._turn = threading.Lock()

    @property
    def name(self) -> str:
        """The model's public name."""
        return self._name

    @property
    def max_context(self) -> int:
        """The most tokens of prompt and output together."""
        return self._runtime.max_context

    @property
    def vocab_size(self) -> int:
        """The width of `logits`. The last few ids may have no spelling, and are never sampled."""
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
        self._check_open()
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
        """`[tokens, vocab_size]`, unmasked: row t scores the token that follows tokens 0 to t."""
        claim(self._turn)
        try:
            return self._runtime.logits(token_ids)
        finally:
            self._turn.release()

    def tokenize(self, text: str) -> list[int]:
        """The ids of `text`, with no template and nothing added. Spellings of control tokens become those tokens."""
        if not isinstance(text, str):  # The library would take a list of two for a pair of texts.
            raise NinferError(f"the text must be one string, not a {type(text).__name__}")
        check_value(text, "the text")
        return self._frontend.tokenizer.encode(text)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """The text of `token_ids`, control tokens included."""
        ids = list(token_ids)
        if not all(isinstance(token_id, int | np.integer) and 0 <= token_id < self.vocab_size for token_id in ids):
            raise NinferError(f"token ids must be whole numbers from 0 to {self.vocab_size - 1}")
        return self._frontend.tokenizer.decode(map(int, ids))

    def close(self) -> None:
        """Free the model's memory and files. Closing again does nothing."""
        opened, self._opened = self._opened, None
        if opened is not None:
            opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._opened is None:
            raise NinferError("the model has been closed; load it again")


def _several(value: object) -> tuple[Any, ...]:
    """None, one value or many, as a tuple."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
