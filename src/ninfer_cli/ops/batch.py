"""The spans of a forward pass, and how their tokens are sampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.ops.readout import Readout

PAGE_TOKENS = 64

LAST_SAMPLED = -1
"""An input token that stands for the slot's last sampled one, which the host may not have read yet."""

NOT_FINITE = -2
"""The result of sampling from logits that hold a NaN or an infinity."""

MAX_DRAFTS = 15
"""With the anchor that makes 16 tokens, up to which the GPU gives a sequence the same bits at any M."""
MAX_VERIFIED_TOKENS = 64
"""The most tokens in a verifying pass, and in a drafter's own passes."""
MAX_SKIPPED = 2 * (1 + MAX_DRAFTS)
"""The longest span that a drafter skips at once. A round and its drafting write as far ahead."""

MAX_BIASES = 1024
MAX_TOP_LOGPROBS = 20
ALL_TOKENS = -1
"""The `repeat_last_n` that covers the whole sequence."""

Mask: TypeAlias = NDArray[np.uint32]
"""Bit `id % 32` of word `id // 32` allows an id. It covers the whole tokenizer, and allows at least one."""


def drafted(number: int) -> int:
    """Return the input token that stands for the slot's draft of this number, counted from 1."""
    return LAST_SAMPLED - number


class Embedded(NamedTuple):
    """Rows, such as an image's features, that replace the embeddings of a span's tokens from `first` on."""

    first: int
    rows: NDArray[np.float32]


@dataclass(frozen=True)
class Span:
    """One sequence's tokens in a pass."""

    tokens: Sequence[int]
    start: int
    """How many of the sequence's tokens are cached already. At 0, the slot's earlier state is ignored."""
    slot: int
    pages: NDArray[np.int32]
    """The KV page of each `PAGE_TOKENS` tokens, through the last of `tokens` and any that a drafter runs after it."""
    sample: bool = False
    """Whether to sample the token that follows."""
    positions: NDArray[np.int32] | None = None
    """[3, tokens]: time, height and width for M-RoPE. By default all three are the token's index plus `shift`."""
    masks: Sequence[Mask | None] = ()
    """The ids that each of the span's samples may take. By default they may take any."""
    usable: int = 0
    """In a verifying pass, the most drafts that may be accepted. Any others only fill the span up."""
    following: int = LAST_SAMPLED
    """The token after a span that does not sample, which a drafter needs."""
    shift: int = 0
    embedded: Sequence[Embedded] = ()
    readout: Readout | None = None
    """What `Backend.readouts` reads of the span's own tokens."""


Batch = Sequence[Span]
"""A pass's spans. Activations have a row for each token, span after span."""


@dataclass(frozen=True)
class Sampling:
    """How a slot's tokens are sampled. In order:

    1. Ids from `BackendConfig.tokenizer_size` up are left out, and so are those that the span's mask forbids.
    2. The logit of an id among the sequence's last `repeat_last_n` tokens, the prompt's included, is divided by
       `repetition_penalty` if it is positive, and multiplied by it otherwise. An id sampled n > 0 times in this slot
       then loses `presence_penalty + n * frequency_penalty`. Then its bias is added.
    3. The `top_k` best stay (0: all). Of equal scores the lower id is the better. At temperature 0 the best wins.
    4. An id's weight is `exp((score - best) / temperature)`. Those under `min_p` go.
    5. An id stays if the ids better than it hold less than `top_p` of the weight that step 3 left. The best stays.
    6. The winner has the largest `(score - best) / temperature - log(-log(u))`, where
       `u = ((mix(mix(mix(seed) ^ position) ^ id) >> 41) + 0.5) / 2**23`, `position` is the new token's index in its
       sequence, and `mix` is one step of SplitMix64, its increment included.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    biases: tuple[tuple[int, float], ...] = ()
    """At most `MAX_BIASES` different ids of the tokenizer, each with a finite value."""
    top_logprobs: int | None = None
    """How many of the best ids each sample's `Logprobs` list, up to `MAX_TOP_LOGPROBS`. None asks for none."""
    repetition_penalty: float = 1.0
    repeat_last_n: int = ALL_TOKENS

    def window_start(self, position: int) -> int:
        """The index of the first token that the repetition penalty counts, for a sample at `position`."""
        return 0 if self.repeat_last_n == ALL_TOKENS else max(position - self.repeat_last_n, 0)


def last_seen(tokens: Sequence[int], size: int) -> NDArray[np.int32]:
    """For each id below `size`, one more than its last index in `tokens`, or 0."""
    ids = np.array(tokens, np.intp)
    seen = np.zeros(max(size, ids.max(initial=0) + 1), np.int32)
    np.maximum.at(seen, ids, np.arange(1, len(ids) + 1, dtype=np.int32))
    return seen[:size]


class Logprobs(NamedTuple):
    """Natural logarithms of a softmax over the scores after step 2 of `Sampling`, at its temperature (1 for 0)."""

    log_probability: float
    best: tuple[tuple[int, float], ...]
    """(id, logprob) pairs, the best first. Masked ids are left out."""
