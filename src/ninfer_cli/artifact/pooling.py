"""How an embedding model turns a text into one vector. The text component's config holds it under `POOLING`."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from ninfer_cli.artifact.families.config import MAX_POSITIONS
from ninfer_cli.base.validate import Fields, as_list, as_size

POOLING = "pooling"
Mode = Literal["last", "mean", "first"]


@dataclass(frozen=True)
class Pooling:
    """An input is `prefix_ids`, the tokens of `prompt + text`, and `suffix_ids`. No chat template is applied."""

    mode: Mode
    """Which of the input's hidden states, after the final norm, make the vector. `mean` averages all of them."""
    normalise: bool
    """Whether the vector is scaled to length 1."""
    max_tokens: int
    """The longest input that the model is meant for. A longer one is cut before `suffix_ids`, which stay."""
    prefix_ids: tuple[int, ...] = ()
    suffix_ids: tuple[int, ...] = ()
    prompt: str = ""

    def stored(self) -> dict[str, Any]:
        return asdict(self) | {"prefix_ids": list(self.prefix_ids), "suffix_ids": list(self.suffix_ids)}


def read_pooling(config: Fields) -> Pooling | None:
    """Read a text component's pooling, or None if it is no embedding model. Raises `MalformedError`."""
    if config.get(POOLING) is None:
        return None
    own, last = config.nested(POOLING), config.size("vocab_size") - 1
    prefix, suffix = (
        tuple(
            as_size(id, f"an item of {POOLING}.{key}", 0, last) for id in as_list(own.get(key), key, may_be_empty=True)
        )
        for key in ("prefix_ids", "suffix_ids")
    )
    if not isinstance(prompt := own.get("prompt"), str):
        own.refuse("prompt", "a string")
    max_tokens = own.size("max_tokens", MAX_POSITIONS, least=len(prefix) + len(suffix) + 1)
    return Pooling(own.choice("mode", *get_args(Mode)), own.flag("normalise", True), max_tokens, prefix, suffix, prompt)
