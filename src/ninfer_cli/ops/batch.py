"""What one pass through a model is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.errors import NinferError

PAGE_TOKENS = 64
"""Tokens in one page of the KV cache."""

KV_DTYPES = ("bf16", "int8", "fp8", "rk8v4", "rk4v4", "rk2v4-e8", "nvfp4", "k8v4")
"""The formats that keys and values may be cached in."""

QUANTISED_HEAD_SIZES = (64, 128, 256)
"""What every format but bf16 needs: whole groups, and a width that has a Hadamard matrix."""

LAST_SAMPLED = -1
"""As an input: the token last sampled in this slot, which the host may not have read yet."""

NOT_FINITE = -2
"""As a result: the logits held a NaN or an infinity."""

MAX_DRAFTS = 15
"""With its anchor that makes 16 tokens, up to which the GPU gives one sequence the same bits at any width."""
MAX_VERIFIED_TOKENS = 64
"""In one verifying pass, and in a drafter's own passes."""

MAX_BIASES = 1024
MAX_TOP_LOGPROBS = 20

Mask: TypeAlias = NDArray[np.uint32]
"""Bit `id % 32` of word `id // 32` allows an id. It covers every public id, and allows at least one."""


def drafted(number: int) -> int:
    """As an input: the slot's draft of this number, counted from 1, which the host may not have read."""
    return LAST_SAMPLED - number


class Embedded(NamedTuple):
    """Takes the place of the embedding's rows for a span's tokens from `first` on."""

    first: int
    rows: NDArray[np.float32]


@dataclass(frozen=True)
class Span:
    """One sequence's share of a pass."""

    tokens: Sequence[int]
    start: int
    """Tokens of this sequence already in the caches. At 0, whatever the slot held before is ignored."""
    slot: int
    pages: NDArray[np.int32]
    """The KV page of each `PAGE_TOKENS` tokens, through the last of `tokens` and any that a drafter runs after it."""
    sample: bool = False
    """Whether to draw the token that follows."""
    positions: NDArray[np.int32] | None = None
    """[3, tokens]: time, height and width for M-RoPE. By default all three are the token's index plus `shift`."""
    masks: Sequence[Mask | None] = ()
    """The ids that each of its draws may take. By default, all."""
    usable: int = 0
    """In a verifying pass, the most drafts that may be accepted. Any others only fill the span up."""
    following: int = LAST_SAMPLED
    """For a drafter: the token after a span that does not sample."""
    shift: int = 0
    embedded: Sequence[Embedded] = ()


Batch = Sequence[Span]
"""Activations have one row a token, span after span."""


def has_pictures(batch: Batch) -> bool:
    return any(span.embedded for span in batch)


@dataclass(frozen=True)
class Sampling:
    """How a slot's tokens are drawn. In order:

    1. Ids from `Limits.tokenizer_size` up are left out, and so are those that the span's mask forbids.
    2. An id drawn n > 0 times in this slot loses `presence_penalty + n * frequency_penalty`. Then its bias is added.
    3. The `top_k` best stay (0: all). Of equal scores the lower id is the better. At temperature 0 the best wins.
    4. An id's weight is `exp((score - best) / temperature)`. Those under `min_p` go.
    5. An id stays if the ids better than it hold less than `top_p` of the weight that step 3 left. The best stays.
    6. The winner has the largest `(score - best) / temperature - log(-log(u))`, where
       `u = ((mix(mix(mix(seed) ^ position) ^ id) >> 41) + 0.5) / 2**23`, `position` is the new token's index in its
       sequence, and `mix` is one step of SplitMix64, its increment included.

    A draw that judges a draft d which was itself drawn from q replaces step 6, where p is the distribution that step 5
    left. d wins if `u * q(d) < p(d)`, with 2**33 as the id in `u`. Otherwise the winner has the largest
    `log(p - q) - log(-log(u))` of the ids with p > q, and d if there is none. Drafts are drawn with id + 2**32 in `u`.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    biases: tuple[tuple[int, float], ...] = ()
    """At most `MAX_BIASES` different public ids, each with a finite value."""
    top_logprobs: int | None = None
    """How many of the best ids the `Logprobs` of each draw list, up to `MAX_TOP_LOGPROBS`. None asks for no odds."""


class Logprobs(NamedTuple):
    """Natural logarithms of a softmax over the scores after step 2 of `Sampling`, at its temperature (1 for 0)."""

    log_probability: float
    """Of the token drawn."""
    best: tuple[tuple[int, float], ...]
    """Ids with theirs, the best first. Masked ones are left out."""


class Yarn(NamedTuple):
    """Stretches rotary positions to `factor` times the context that the model was trained for."""

    factor: float
    native_context: int


@dataclass(frozen=True)
class Limits:
    """What a backend plans its buffers for."""

    pass_tokens: int
    """The most tokens in one pass, at least `slots`."""
    slots: int
    """The most sequences alive at once."""
    tokenizer_size: int
    """Ids below this may be sampled."""
    kv_dtype: str = "bf16"
    """One of `KV_DTYPES`."""
    span_pages: int = 1 << 14
    """The most pages of one span."""
    drafts: int = 0
    """The most that a span of a verifying pass has, and that a drafter proposes. 0 for no speculation."""
    prefill_a8: bool | None = False
    """Whether wide passes may round their operands to 8 bits. None leaves it to each parameter's `allows_a8`."""
    mlp_a8_decode: bool = False
    """Whether a dense MLP's inputs are rounded to 8 bits in passes that are wide, but too narrow for the library."""
    prefill_a4: bool = False
    """Whether wide passes round the inputs of NVFP4 matrices to that format too, on a card that can multiply it."""
    state_fp16: bool = False
    """Whether DeltaNet's state is rounded to fp16 after each span, and each token that is verified."""
    yarn: Yarn | None = None
    """For the causal attention layers."""

    @property
    def verified_tokens(self) -> int:
        """The most in a verifying pass. `pass_tokens` is at least this."""
        return min(self.slots * (1 + self.drafts), MAX_VERIFIED_TOKENS) if self.drafts else 0


def check_kv_dtype(kv_dtype: str, head_size: int) -> None:
    """Refuse a format that cannot hold these heads."""
    if kv_dtype not in KV_DTYPES:
        raise NinferError(f"there is no KV format {kv_dtype!r}; --kv-dtype takes {', '.join(KV_DTYPES)}")
    if kv_dtype != "bf16" and head_size not in QUANTISED_HEAD_SIZES:
        sizes = ", ".join(map(str, QUANTISED_HEAD_SIZES))
        raise NinferError(
            f"{kv_dtype} KV takes heads of {sizes}, and this model's are {head_size}; use --kv-dtype bf16"
        )
