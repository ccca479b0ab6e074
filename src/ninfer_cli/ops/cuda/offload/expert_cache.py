"""The GPU's cache of routed experts that live on the host; see `kernels/moe/cache.cuh`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import numpy as np

from ninfer_cli.artifact.quant.formats import round_up
from ninfer_cli.gpu.device import Kernel, Pointer
from ninfer_cli.ops.cuda.offload.lookahead import Lookahead, time_copy
from ninfer_cli.ops.cuda.runtime.scratch import Scratch
from ninfer_cli.ops.cuda.runtime.workspace import ALIGNMENT, WARP, Buffer, Workspace, ceil_div
from ninfer_cli.ops.offload import ExpertCounts, OffloadedBytes

UP, DOWN = PROJECTIONS = 0, 1
LOCATION = np.dtype([("source", "<u8"), ("device", "<u8")])
ENTRY = np.dtype(
    [("locations", LOCATION, 2), ("host", "<u8", 2), ("last_used", "<u8"), ("cached", "<i4"), ("requested", "<i4")]
)
COUNTERS = np.dtype([("clock", "<u8"), ("lookups", "<u8"), ("misses", "<u8")])
LOOKUP_WARPS = 8
"""`moe/lookup.cu` also routes up to this many tokens."""
LOOKUP_BYTES_PER_EXPERT = 16
FETCH_THREADS = 512
SMS_PER_FETCH_BLOCK = 6
"""A few blocks fill the link, and leave the other SMs to the kernels that run meanwhile."""


class Selection(IntEnum):
    """The experts that `moe/fetch.cu` copies."""

    REQUESTED = 0
    UNCACHED = 1
    CACHED = 2


@dataclass(eq=False)
class CachedLayer:
    """One MoE layer's experts."""

    cache: "ExpertCache"
    experts: int
    top_k: int
    host: Sequence[Buffer]
    """Each projection of all experts."""
    sizes: Sequence[int]
    """Each projection's bytes for one expert."""
    lookup: Kernel
    fetch: Kernel
    entries: Buffer
    places: Sequence[Buffer]
    """Each projection of the cached experts."""
    cached: int = 0

    def locations(self, projection: int) -> tuple[Pointer, int]:
        """The address of the first expert's `LOCATION`, and the stride to the next's."""
        return self.entries.pointer + projection * LOCATION.itemsize, ENTRY.itemsize


class ExpertCache:
    """Each layer caches the same share of its experts, and evicts the least recently used.

    A pass fetches the experts that it misses as it meets them. A *wide* pass needs nearly all, so it streams every
    uncached one through the bank ahead of its layer, and leaves the cache as it is.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._lookahead = Lookahead(workspace)
        self._banks = [workspace.cache() for _ in PROJECTIONS]
        self._layers: list[CachedLayer] = []
        self._order: dict[CachedLayer, None] = {}
        """The layers of the model's pass, as dry runs found them. A drafter's are not among them."""
        self._in_pass = self._counted = self._wide = False

    def layer(self, host: Sequence[Buffer], sizes: Sequence[int], routing: dict[str, int]) -> CachedLayer:
        """Declare a layer. `routing` has the parameters of `moe/top_k.cuh`."""
        experts, workspace = routing["EXPERTS"], self._workspace
        lookup = Kernel.of("moe/lookup", LOOKUP_WARPS * WARP, (experts + 1) * LOOKUP_BYTES_PER_EXPERT, **routing)
        fetch = Kernel.of("moe/fetch", FETCH_THREADS, round_up(experts, WARP) // 8, EXPERTS=experts)
        entries, places = workspace.cache(), [workspace.cache() for _ in PROJECTIONS]
        entries.size = round_up(experts * ENTRY.itemsize, ALIGNMENT)
        self._layers.append(CachedLayer(self, experts, routing["TOP_K"], host, sizes, lookup, fetch, entries, places))
        return self._layers[-1]

    @property
    def sizes(self) -> OffloadedBytes:
        return OffloadedBytes(
            experts=sum(layer.experts * sum(layer.sizes) for layer in self._layers),
            cached_experts=sum(layer.cached * sum(layer.sizes) for layer in self._layers),
            token_experts=sum(layer.top_k * sum(layer.sizes) for layer in self._order),
        )

    def place(self, share: float) -> None:
        for layer in self._layers:
            layer.cached = int(share * layer.experts)
            for places, size in zip(layer.places, layer.sizes, strict=True):
                places.size = round_up(layer.cached * size, ALIGNMENT)
        for projection, bank in enumerate(self._banks):
            uncached = ((layer.experts - layer.cached) * layer.sizes[projection] for layer in self._layers)
            bank.size = round_up(max(uncached, default=0), ALIGNMENT)

    def start(self) -> None:
        """Once the weights are loaded, cache each layer's first experts."""
        for layer in self._layers:
            ids, entries = np.arange(layer.experts), np.zeros(layer.experts, ENTRY)
            entries["cached"] = ids < layer.cached
            for projection, size in enumerate(layer.sizes):
                in_cache = int(layer.places[projection].pointer) + ids * size
                in_bank = int(self._banks[projection].pointer) + (ids - layer.cached) * size
                entries["locations"]["device"][:, projection] = np.where(ids < layer.cached, in_cache, in_bank)
                entries["host"][:, projection] = int(layer.host[projection].pointer) + ids * size
            self._workspace.device.upload(layer.entries.pointer, entries.view(np.uint8))
            self._fetch(layer, Selection.CACHED)
            self._workspace.device.mark()()

    def stream_seconds(self) -> float:
        """Measure the link on one layer, and return the time that a wide pass's copies take at that rate."""
        uncached = {layer: (layer.experts - layer.cached) * sum(layer.sizes) for layer in self._order}
        if not any(uncached.values()):
            return 0.0
        layer = max(uncached, key=uncached.__getitem__)
        seconds = time_copy(self._workspace.device, partial(self._fetch, layer, Selection.UNCACHED))
        return seconds * sum(uncached.values()) / uncached[layer]

    def counts(self) -> ExpertCounts:
        """Wait for queued work, and return the counts since the start."""
        if not self._layers:
            return ExpertCounts()
        counters = np.empty(1, COUNTERS)
        self._workspace.device.download(counters.view(np.uint8), self._counters())
        self._workspace.device.mark()()
        return ExpertCounts(int(counters["lookups"][0]), int(counters["misses"][0]))

    @contextmanager
    def forward(self, wide: bool, counted: bool) -> Iterator[None]:
        """The body launches the stage's layers. `counted` says whether their lookups add to `counts`."""
        streamed = list(self._order) if wide else []
        self._in_pass, self._counted, self._wide = True, counted, wide
        try:
            with self._copying(streamed, Selection.UNCACHED):
                yield
        finally:
            self._in_pass = self._counted = self._wide = False

    @contextmanager
    def fetching(
        self, layer: CachedLayer, scores: Pointer, table: Pointer, choices: Pointer, tokens: int, gemv: bool
    ) -> Iterator[None]:
        """Bring in the experts that the body multiplies by: with GEMVs, or a projection at a time within `reading`.

        Given `scores` and their routing `table`, this also routes the tokens.
        """
        if self._in_pass:
            self._order[layer] = None
        if self._wide:
            yield
            return
        arguments = (scores, tokens, choices, layer.entries.pointer, int(gemv), self._counters(), int(self._counted))
        try:
            self._workspace.launch(layer.lookup, (1, 1, 1), *arguments, table)
            if gemv and (tokens > 1 or self._workspace.in_dry_run):  # `start` needs the kernel in any case.
                self._fetch(layer, Selection.REQUESTED, pdl=True)
            with nullcontext() if gemv else self._copying([layer], Selection.REQUESTED):
                yield
        except (KeyboardInterrupt, SystemExit):
            self._fetch(layer, Selection.CACHED)  # The lookup may have admitted experts that nothing else will copy.
            raise

    def reading(self) -> AbstractContextManager[None]:
        """The body multiplies by the next projection: a layer's up, and then its down."""
        return self._lookahead.reading()

    def _copying(self, layers: Sequence[CachedLayer], selection: Selection) -> AbstractContextManager[None]:
        return self._lookahead.copying(
            partial(self._fetch, layer, selection, [projection]) for layer in layers for projection in PROJECTIONS
        )

    def _fetch(
        self, layer: CachedLayer, selection: Selection, projections: Sequence[int] = PROJECTIONS, pdl: bool = False
    ) -> None:
        sizes = (size if projection in projections else 0 for projection, size in enumerate(layer.sizes))
        grid = (ceil_div(self._workspace.card.sm_count, SMS_PER_FETCH_BLOCK), 1, 1)
        self._workspace.launch(layer.fetch, grid, layer.entries.pointer, int(selection), *sizes, pdl=pdl)

    def _counters(self) -> Pointer:
        return self._workspace.scratch(Scratch.EXPERT_COUNTERS, COUNTERS.itemsize)
