"""What one pass through a model is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 64
"""Tokens in one page of the KV cache."""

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


@dataclass(frozen=True)
class Sampling:
    """How a slot's tokens are drawn. In order:

    1. Ids from `BackendConfig.tokenizer_size` up are left out, and so are those that the span's mask forbids.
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
