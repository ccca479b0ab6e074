"""What the status routes report about the served model."""

import time
from dataclasses import dataclass
from typing import Self

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.summary import summarise
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.model import read_config


@dataclass(frozen=True)
class ModelCard:
    id: str
    """The public name."""
    file: str
    created: int
    """When the model was loaded, in Unix time."""
    context: int
    """The context that is served, in tokens."""
    native_context: int
    slots: int
    kv_dtype: str
    drafter: str | None
    vocab_size: int
    hidden_size: int
    parameters: int
    bytes: int
    format: str
    """The weight format that holds most of the bytes."""
    vision: bool = False

    @classmethod
    def of(cls, artifact: Artifact, runtime: Runtime, id: str | None) -> Self:
        summary = summarise(artifact)
        text = summary["components"]["text"]
        return cls(
            id=id or artifact.name,
            file=artifact.path.name,
            created=int(time.time()),
            context=runtime.max_context,
            native_context=runtime.native_context,
            slots=runtime.slots,
            kv_dtype=runtime.kv_dtype,
            drafter=runtime.drafter,
            vocab_size=runtime.vocab_size,
            hidden_size=read_config(artifact).hidden_size,
            parameters=text["values"],
            bytes=text["bytes"],
            format=summary["formats"][0]["format"],
            vision=runtime.vision is not None,
        )
