"""The interface between the engine and backends: a model is declared on `ops`, planned, started and then run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ninfer_cli.base.image import ImageInput
from ninfer_cli.base.progress import Progress
from ninfer_cli.ops.batch import Batch, Logprobs, Sampling, Span
from ninfer_cli.ops.drafting import Drafter, DraftOps
from ninfer_cli.ops.offload import ExpertCounts, Offload, OffloadedBytes
from ninfer_cli.ops.protocol import Floats, ForwardBatch, Hidden, Matrix, Norm, Ops
from ninfer_cli.ops.readout import ReadoutResult
from ninfer_cli.ops.vision import TowerWeights


class StageLayers(NamedTuple):
    """A stage of a pipeline, and how many of the model's layers are to be declared on it."""

    ops: Ops
    layers: int


class Model(Protocol):
    """A forward pass over `Ops`, through the layers of one stage."""

    @property
    def earlier(self) -> "Model | None":
        """The layers of the stage before this one."""

    @property
    def input_norm(self) -> Norm:
        """The norm that this stage's first layer reads its input through."""

    @property
    def head(self) -> Matrix:
        """The matrix that turns the final residual stream into logits."""

    @property
    def feature_width(self) -> int:
        """The values per token that this stage and earlier ones keep with `keep_features`, or 0."""

    def forward(self, batch: ForwardBatch, hidden: Hidden | None = None) -> Hidden:
        """Return the residual stream after the stage's last layer. A later stage starts from the earlier's `hidden`."""


class Residency(Enum):
    """Where weights live between the passes that use them."""

    DEVICE = auto()
    HOST = auto()


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes in bytes. All but `host` are of the memory that the backend computes in."""

    weights: int = 0
    state: int = 0
    """The recurrent state of all slots."""
    scratch: int = 0
    """Everything else that does not grow with the KV cache."""
    page: int = 0
    """One KV page, over all layers."""
    free: int = 0
    host: int = 0
    """The host memory that weights with `Residency.HOST` need. It is not a part of `weights`."""
    parts: tuple["MemoryPlan", ...] = ()
    """With several stages the sizes are sums, and these are each GPU's own. The first has any vision tower."""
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
        """Return how many KV pages a snapshot of one slot's state takes."""
        return max(-(-self.state // (slots * self.page)), self.min_snapshot_pages) if self.page else 0


@dataclass(frozen=True)
class Scores:
    """A value for each target. Logs are natural, and probabilities are a softmax over the tokenizer's ids.

    A row in which such a logit is not finite gives NaN. All but the first field are empty without a baseline.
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
    """A second backend of the same kind, on the same device and with the same tokenizer, and its pass."""

    backend: "Backend"
    span: Span


class Tower(Protocol):
    @property
    def memory(self) -> MemoryPlan:
        """The tower's needs. Its `weights` are all that it keeps of the backend's memory, scratch included."""

    def start(self, progress: Progress) -> None:
        """Load the tower's weights, after the backend has started."""

    def warm_up(self) -> None:
        """Run a blank image, so that the first real one is not slow."""

    def encode(self, image: ImageInput) -> Floats:
        """Wait for queued work, and return [tokens, hidden size]."""


class Offloader(Protocol):
    """Moves weights to host memory, between a backend's `plan` and its `start`. A tower is planned after `place`."""

    @property
    def movable(self) -> OffloadedBytes:
        """The most that could be on the host."""

    @property
    def offloaded(self) -> OffloadedBytes: ...

    @property
    def streaming_seconds(self) -> float:
        """The time that each pass needs to copy the streamed matrices, as `start` measured it."""

    def place(self, offload: Offload) -> MemoryPlan:
        """Count the memory again, with these weights on the host. The last call holds."""

    def pin(self, progress: Progress) -> None:
        """Allocate their host memory. After a `PinError` nothing is held, and another backend may be started."""

    def expert_counts(self) -> ExpertCounts:
        """Wait for queued work, and return the expert cache's counts since the start."""


class Copier(Protocol):
    """Copies that are queued in order with the passes. The host's pages are numbered after the device's."""

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy KV pages. No page may be both a source and a target."""

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        """Write a slot's recurrent state over pages: `MemoryPlan.snapshot_pages` of them."""

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        """Read a snapshot from its pages into any slot."""

    def host_page(self, page: int) -> Sequence[NDArray[np.uint8]]:
        """Return a host page's memory, in pieces. Any thread may use it until `close`, while no queued copy does."""

    def clear_stale_kv(self, page: int, tokens: int) -> None:
        """Zero all of a host page but the KV of its first `tokens`. The rules of `host_page` apply."""

    def clear_stale_state(self, page: int, index: int, length: int) -> None:
        """Zero what a sequence of `length` tokens does not use, in a host page that holds page `index` of its state."""

    def mark(self) -> Callable[[], None]:
        """Return a function that waits for everything queued so far. Any thread may call it until `close`."""


class Backend(Copier, Protocol):
    @property
    def description(self) -> str:
        """The name of the CPU or the GPUs, for people."""

    @property
    def ops(self) -> Ops:
        """The operations of the last stage, which has the head."""

    @property
    def draft_ops(self) -> DraftOps: ...

    @property
    def earlier(self) -> Sequence[StageLayers]:
        """The stages before the last."""

    @property
    def offloader(self) -> Offloader | None:
        """None if the backend's memory is the host's."""

    @property
    def score_rows(self) -> int:
        """The most rows of logits that `score` holds at a time. It is known after `plan`."""

    def plan(self, model: Model, drafter: Drafter | None = None) -> MemoryPlan:
        """Count the memory that the model needs. Nothing large is read or allocated."""

    def page_pieces(self) -> list[int]:
        """The sizes of the pieces that `host_page` will give. They are known after `plan`."""

    def tower(self, weights: TowerWeights, max_tokens: int, residency: Residency = Residency.DEVICE) -> Tower:
        """Plan a vision tower, after `plan`. One on the host borrows the memory of the model's weights to run."""

    def start(self, pages: int, progress: Progress, host_pages: int = 0) -> None:
        """Allocate for the planned model and load its weights. Host pages serve only as the ends of copies."""

    def open_slot(self, slot: int, sampling: Sampling, sampled: Sequence[int] = (), tokens: Sequence[int] = ()) -> None:
        """Set a slot's sampling. `tokens` are all of its sequence's so far, and `sampled` those that were sampled.

        A pass of the slot's previous sequence may still be queued. `LAST_SAMPLED` and the drafts stay as they are.
        """

    def submit(self, batch: Batch) -> Callable[[], list[int]]:
        """Queue a pass. The result waits for it, and gives a token, or `NOT_FINITE`, for each span that samples.

        Results are read in order, perhaps more than once, and at most two passes are unread at a time. Only the
        tokenizer's ids count towards `NOT_FINITE`, and the `LAST_SAMPLED` that follows it is some harmless id.
        """

    def verify(self, batch: Batch) -> Callable[[], list[list[int]]]:
        """Queue a pass whose spans each hold an *anchor* and equally many drafts, and sample after every token.

        Each sample is what plain decoding would give there. The result has a span's samples up to the first that is
        not its next draft, or `usable` + 1 of them. Only those count as sampled, and the last becomes `LAST_SAMPLED`.
        Recurrent state stays as it was until `commit`.
        """

    def submit_constrained(
        self, batch: Batch, constrain: Callable[[], Batch], verifies: bool
    ) -> Callable[[], list[Any]]:
        """Like `submit` or `verify`, but the layers may run while `constrain` works out how the pass is sampled.

        That returns the same spans with their `masks` and `usable`. It may read earlier results and `read_drafts`,
        neither of which waits for these layers, and may use the backend in no other way.
        """

    def commit(self, counts: Mapping[int, int]) -> None:
        """For these slots of the latest verifying pass, move the state past that many of its tokens, from 1 up.

        Each slot is committed at most once: before it is saved, and before the next pass.
        """

    def logprobs(self) -> Callable[[], list[Logprobs | None]]:
        """Call right after `submit` or `verify`. Each sample, accepted or not, has logprobs if its slot asks."""

    def readouts(self) -> Callable[[], list[ReadoutResult]]:
        """Call after `submit` and any `logprobs`, and before `draft`. Each span with a `readout` has a result."""

    def draft(self, count: int) -> None:
        """Propose `count` drafts for each span that sampled. With a drafter, call this after every pass's `logprobs`.

        Drafts last until the slot's next pass. The spans' pages must reach `count` + 1 tokens past their last, and
        spans times (`count` + 1) must be within `BackendConfig.verified_tokens`, unless `count` is 0.
        """

    def skip_drafter(self, batch: Batch) -> None:
        """Give these tokens zeros in the drafter's KV cache. After a decode step, one call may replace `draft`.

        A span has at most `MAX_SKIPPED` tokens. A step whose tokens an earlier call has covered needs neither.
        """

    def first_drafts(self, slots: Sequence[int]) -> Callable[[], list[int]]:
        """Call right after `draft`. The result gives each slot's first draft, until the next drafts are proposed."""

    def read_drafts(self, slot: int) -> list[int]:
        """Wait for the drafter, and return the slot's drafts. Those past the proposed count are arbitrary."""

    def logits(self, batch: Batch) -> Floats:
        """Run a pass that samples nothing, and return [tokens, vocabulary] logits, unmasked."""

    def score(self, span: Span, targets: Sequence[int], baseline: Baseline | None = None) -> Callable[[], Scores]:
        """Queue a pass that samples nothing. `targets` are the ids that follow its last rows, one a row.

        There may be none. The result is read by the rules of `submit`.
        """

    def close(self) -> None:
        """Wait for queued work and free the memory."""
