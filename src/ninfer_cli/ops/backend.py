"""The interface between the engine and backends."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.image import ImageInput
from ninfer_cli.base.progress import Progress
from ninfer_cli.ops.batch import Batch, Logprobs, Sampling, Span
from ninfer_cli.ops.drafting import Drafter, DraftOps
from ninfer_cli.ops.protocol import Floats, ForwardBatch, Hidden, Matrix, Norm, Ops
from ninfer_cli.ops.vision import TowerWeights


class StageLayers(NamedTuple):
    """A stage of a pipeline, and how many of the model's layers are to be declared on it."""

    ops: Ops
    layers: int


class Model(Protocol):
    """A forward pass over `Ops`, or that through the layers of one stage."""

    @property
    def earlier(self) -> "Model | None":
        """The stage before this one."""

    @property
    def input_norm(self) -> Norm:
        """That of the first layer."""

    @property
    def head(self) -> Matrix:
        """The matrix that turns the final stream into logits."""

    @property
    def feature_width(self) -> int:
        """The values per token that this stage and earlier ones keep with `keep_features`, or 0."""

    def forward(self, batch: ForwardBatch, hidden: Hidden | None = None) -> Hidden:
        """The stream after the last layer, under the norm that follows it. A later stage is given the earlier's."""


class Residency(Enum):
    """Where weights live between the passes that use them."""

    DEVICE = auto()
    HOST = auto()


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes of the memory that the backend computes in."""

    weights: int = 0
    state: int = 0
    """For all slots."""
    scratch: int = 0
    """Everything else that does not grow with the KV cache."""
    page: int = 0
    """One KV page, over all layers."""
    free: int = 0
    host: int = 0
    """The host memory that weights with `Residency.HOST` need. It is not a part of `weights`."""
    parts: tuple["MemoryPlan", ...] = ()
    """If these are sums over several GPUs, each one's own. The first has any vision tower."""
    min_snapshot_pages: int = 0

    def including(self, tower: "MemoryPlan") -> "MemoryPlan":
        """Add a vision tower's memory, which is on the first GPU."""
        parts = self.parts and (self.parts[0].including(tower), *self.parts[1:])
        return replace(self, weights=self.weights + tower.weights, host=self.host + tower.host, parts=parts)

    @classmethod
    def total(cls, plans: Sequence["MemoryPlan"]) -> "MemoryPlan":
        sizes = [(plan.weights, plan.state, plan.scratch, plan.page, plan.free, plan.host) for plan in plans]
        weights, state, scratch, page, free, host = map(sum, zip(*sizes, strict=True))
        return cls(weights, state, scratch, page, free, host)

    def snapshot_pages(self, slots: int) -> int:
        """The pages that a slot's state takes."""
        return max(-(-self.state // (slots * self.page)), self.min_snapshot_pages) if self.page else 0


@dataclass(frozen=True)
class Scores:
    """A value for each target. Logs are natural, and probabilities are a softmax over the public ids.

    A row with a public logit that is not finite gives NaN. All but the first field are empty without a baseline.
    """

    log_probabilities: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    baseline_log_probabilities: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    divergences: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    """KL(baseline || model)."""
    same_best: NDArray[np.bool_] = field(default_factory=lambda: np.empty(0, np.bool_))
    """Whether both rank the same id first."""

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        return cls(*(np.concatenate([getattr(part, each.name) for part in (cls(), *parts)]) for each in fields(cls)))


@dataclass(frozen=True)
class Baseline:
    """Another backend of the same kind, on the same processor and with the same public ids, and its pass."""

    backend: "Backend"
    span: Span


class Tower(Protocol):
    @property
    def memory(self) -> MemoryPlan:
        """What it will keep of the backend's memory."""

    def start(self, progress: Progress) -> None:
        """Follows the backend's own start."""

    def warm_up(self) -> None:
        """Do now what would slow the first image."""

    def encode(self, image: ImageInput) -> Floats:
        """Wait for queued work, and return [tokens, hidden size]."""


class Copier(Protocol):
    """Copies that are queued in order with the passes. The host's pages are numbered after the device's."""

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """No page is both."""

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        """Write a slot's recurrent state over pages: `MemoryPlan.snapshot_pages` of them."""

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        """The reverse, into any slot."""

    def host_page(self, page: int) -> Sequence[NDArray[np.uint8]]:
        """The memory of a host page, in pieces. Any thread may use it while no queued copy does, and until `close`."""

    def clear_stale_kv(self, page: int, tokens: int) -> None:
        """Zero all of a host page but the KV of its first `tokens`. The rules of `host_page` apply."""

    def clear_stale_state(self, page: int, index: int, length: int) -> None:
        """Zero what a sequence of `length` tokens does not use, in a host page that holds page `index` of its state."""

    def mark(self) -> Callable[[], None]:
        """The result, which any thread may call until `close`, waits for everything queued so far."""


class Backend(Copier, Protocol):
    """What the engine drives. It is made with its `BackendConfig`."""

    @property
    def description(self) -> str:
        """The processor's name, for people."""

    @property
    def ops(self) -> Ops:
        """The operations of the last stage, which has the head."""

    @property
    def draft_ops(self) -> DraftOps: ...

    @property
    def earlier(self) -> Sequence[StageLayers]:
        """The stages that come before its own layers."""

    @property
    def score_rows(self) -> int:
        """The most rows of logits that `score` holds at a time. It is known after `plan`."""

    def plan(self, model: Model, drafter: Drafter | None = None) -> MemoryPlan:
        """Count the memory that the model needs. Nothing large is read or allocated."""

    def tower(self, weights: TowerWeights, max_tokens: int, residency: Residency = Residency.DEVICE) -> Tower:
        """After `plan`: a tower for images of up to so many tokens. An `overlay` borrows memory if it can."""

    def start(self, pages: int, progress: Progress, host_pages: int = 0) -> None:
        """Allocate for the planned model and load its weights. Host pages serve only as the ends of copies."""

    def open_slot(self, slot: int, sampling: Sampling, sampled: Sequence[int] = ()) -> None:
        """Give a slot to a sequence: set its sampling, and the tokens that count as drawn in it.

        A pass of its previous user may still be queued.
        """

    def submit(self, batch: Batch) -> Callable[[], list[int]]:
        """Queue a pass. The result waits for it, and gives a token, or `NOT_FINITE`, for each span that samples.

        Results are read in order, perhaps more than once, and at most two passes are unread at a time. Only public
        ids count towards `NOT_FINITE`, and the `LAST_SAMPLED` that follows it is some harmless id.
        """

    def verify(self, batch: Batch) -> Callable[[], list[list[int]]]:
        """Queue a pass whose spans each hold an *anchor* and the same number of drafts, and draw after every token.

        Each draw is the one that plain decoding would make there. The result gives a span's draws up to the first that
        is not its next draft, or `usable` + 1 of them. Only those count as drawn, and the last becomes `LAST_SAMPLED`.
        Recurrent state stays as it was until `commit`.
        """

    def commit(self, counts: Mapping[int, int]) -> None:
        """For these slots of the latest verifying pass, move the state past that many of its tokens, from 1 up.

        Each slot is committed at most once: before it is used or saved, and before the next verifying pass.
        """

    def logprobs(self) -> Callable[[], list[Logprobs | None]]:
        """Follows `submit` or `verify` at once: for each draw, given or not, odds if its slot asks for them."""

    def draft(self, count: int) -> None:
        """With a drafter, this follows every `submit` or `verify` and its `logprobs`. Sampling spans get `count`.

        They last until the slot's next pass. The spans' pages must reach `count` + 1 tokens past their last, and
        spans times (`count` + 1) must be within `BackendConfig.verified_tokens`, unless `count` is 0.
        """

    def read_drafts(self, slot: int) -> list[int]:
        """Wait for queued work, and return the slot's `BackendConfig.drafts` drafts. Unproposed ones are junk."""

    def logits(self, batch: Batch) -> Floats:
        """Run a pass that samples nothing, and return [tokens, vocabulary] logits, unmasked."""

    def score(self, span: Span, targets: Sequence[int], baseline: Baseline | None = None) -> Callable[[], Scores]:
        """Queue a pass that samples nothing. `targets` are the public ids that follow its last rows, one a row.

        There may be none. The result is read by the rules of `submit`.
        """

    def close(self) -> None:
        """Wait for queued work and free the memory."""
