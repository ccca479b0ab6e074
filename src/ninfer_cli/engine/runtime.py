"""A loaded model that turns token ids into token ids."""

import logging
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import GpuError, NinferError
from ninfer_cli.base.image import PlacedImage
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.engine.cache.disk.folder import prepare
from ninfer_cli.engine.cache.disk.key import disk_key
from ninfer_cli.engine.cache.disk.staging import staging_pages
from ninfer_cli.engine.cache.disk.tier import FLUSH_SECONDS, JOIN_SECONDS, DiskTier
from ninfer_cli.engine.cache.pools import PageStore, Pool, pages_for
from ninfer_cli.engine.cache.prefix import PrefixCache, salt_digest
from ninfer_cli.engine.load.backends import MakeBackend, open_factory
from ninfer_cli.engine.load.fit import fit_model, pinned
from ninfer_cli.engine.load.notices import announce_offload
from ninfer_cli.engine.load.weights import as_loaded, resolve_spec
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.engine.schedule.admission import SequenceManager
from ninfer_cli.engine.schedule.images import PromptImages
from ninfer_cli.engine.schedule.overlap import OverlapScheduler
from ninfer_cli.engine.schedule.scheduler import Scheduler, Sharing
from ninfer_cli.engine.schedule.sequence import Matcher, Sequence
from ninfer_cli.engine.spec.adaptive import AdaptiveDraftLength, Clock
from ninfer_cli.engine.spec.ngram import NO_SOURCES, NgramProposer, Sources
from ninfer_cli.engine.spec.runner import DrafterRunner
from ninfer_cli.engine.spec.verify import VerifyPlanner
from ninfer_cli.model import read_config
from ninfer_cli.ops.batch import Sampling, Span
from ninfer_cli.ops.offload import ExpertCounts
from ninfer_cli.ops.protocol import Floats
from ninfer_cli.ops.readout import Readout
from ninfer_cli.ops.reference import ReferenceBackend
from ninfer_cli.text.tokens.length_check import check_ids, check_length

__all__ = ["Occupancy", "Runtime", "RuntimeOptions", "Sequence"]

log = logging.getLogger("ninfer")

WARM_UP_STEPS = 6
"""The number of decode steps that it takes to capture a CUDA graph."""
ALWAYS_ZERO = Sampling(biases=((0, 1e4),))


@dataclass(frozen=True)
class Occupancy:
    """The use of slots, pages and the disk. The field names are keys of /stats; counters count from the start."""

    slots: int
    running: int
    waiting: int
    pages: int
    pages_running: int
    pages_cached: int
    """Pages that only the prefix cache holds."""
    host_pages: int
    host_pages_cached: int
    entries: int
    preemptions: int
    evictions: int
    disk_entries: int = 0
    """Entries for this model and these settings."""
    disk_bytes: int = 0
    """The size of the whole folder, other models' entries included."""
    disk_pending: int = 0
    """Entries that are being written, or may be soon."""
    disk_writes: int = 0
    disk_written_bytes: int = 0
    disk_restores: int = 0
    disk_restored_tokens: int = 0
    disk_failures: int = 0


class Runtime:
    """Add sequences, call `step` for their tokens, and release each one when done.

    The caller handles stop tokens and stop strings. One thread at a time may use a runtime.
    """

    def __init__(
        self,
        artifact: Artifact,
        options: RuntimeOptions,
        tokenizer_size: int,
        progress: Progress = silent,
        make_backend: MakeBackend | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        config = read_config(artifact)
        if not 0 < tokenizer_size <= config.vocab_size:
            raise NinferError(
                f"the tokenizer has {tokenizer_size:,} tokens but the model scores {config.vocab_size:,}; "
                "download or convert it again"
            )
        if options.disk:
            prepare(options.disk.path)
        artifact = as_loaded(artifact, options)
        resolve_spec(artifact, options)  # Refuses before the GPU is opened.
        factory = open_factory(options, artifact, progress, make_backend)
        undo = factory.close
        try:
            layout = fit_model(artifact, factory, options, config.native_context, tokenizer_size)
            undo = layout.backend.close
            layout = pinned(artifact, layout, progress)
            undo = layout.backend.close
            if factory.no_gpu:
                log.warning("running on the CPU: %s", factory.no_gpu)
            _warn_of_context(layout.context, config.native_context, options)
            self._reuses = options.prefix_cache and layout.plan.page > 0
            staging = staging_pages(layout.plan.page) if options.disk and self._reuses else 0
            replace(layout, host_pages=layout.host_pages + staging).start(progress)
            announce_offload(artifact, layout, options)
            if layout.spec_notice:
                log.info("%s", layout.spec_notice)
            self._store = PageStore(layout.backend, layout.pages, layout.host_pages)
            self._cache = PrefixCache(layout.backend, self._store, layout.snapshot_pages)
            self._disk = None
            if options.disk and staging:
                first = layout.pages + layout.host_pages
                key, pages = disk_key(artifact, options, layout), range(first, first + staging)
                self._disk = DiskTier(options.disk, key, layout.backend, self._cache, pages, layout.snapshot_pages)
        except BaseException:
            undo()
            raise

        self.backend = layout.backend
        self.description = layout.backend.description
        self.spec = spec = layout.spec
        self.drafter = spec.name
        self.vision = options.vision
        self.tower = layout.tower
        self.plan = layout.plan
        self.offloaded = layout.offloaded
        self.max_context = layout.context
        self.native_context = config.native_context
        self.yarn = layout.config.yarn
        self.slots = layout.config.slots
        self.kv_pages = layout.pages
        self.prefill_chunk = layout.prefill_chunk
        self.kv_dtype = options.numerics.kv_dtype
        self.tokenizer_size = tokenizer_size
        self.vocab_size = config.vocab_size
        self.closing_seconds = FLUSH_SECONDS + JOIN_SECONDS if self._disk else 0.0
        """The longest that `close` waits for the disk."""
        self._manager = SequenceManager(
            self.backend, Pool(self.slots), self._store, self._cache, layout.context, spec.margin, self._disk
        )
        self._adaptive = AdaptiveDraftLength(spec.drafts, clock) if spec.adaptive else None
        planner = drafter = None
        if spec.max_drafts:
            planner = VerifyPlanner(spec, layout.config.verified_tokens, self._manager, self._adaptive)
            drafter = DrafterRunner(self.backend, planner, self.prefill_chunk) if spec.drafter else None
        sharing = Sharing.of(config, layout.offloaded, options.numerics)
        scheduler = Scheduler(self._manager, self.prefill_chunk, planner, sharing)
        self._overlap = OverlapScheduler(self.backend, self._manager, scheduler, drafter, self._adaptive)
        self._warm_up_counts = ExpertCounts()
        self._closed = self._failed = False

    @property
    def kv_storage(self) -> str:
        """The KV cache's real dtype: the reference backend stores an unquantised cache in fp32."""
        return "fp32" if self.kv_dtype == "bf16" and isinstance(self.backend, ReferenceBackend) else self.kv_dtype

    @property
    def busy(self) -> bool:
        """Whether `step` has work."""
        known = (*self._manager.running, *self._manager.waiting)
        return bool(self._overlap.queued) or any(each.remaining for each in known)

    def sequences(self) -> list[Sequence]:
        return list(self._manager.running)

    def occupancy(self) -> Occupancy:
        store, manager, disk = self._store, self._manager, self._disk
        in_memory = Occupancy(
            slots=self.slots,
            running=len(manager.running),
            waiting=len(manager.waiting),
            pages=store.device.size,
            pages_running=store.device.size - store.available,
            pages_cached=store.idle,
            host_pages=store.host.size,
            host_pages_cached=store.host.size - store.host.free,
            entries=len(self._cache),
            preemptions=manager.preemptions,
            evictions=self._cache.evictions,
        )
        if disk is None:
            return in_memory
        return replace(
            in_memory,
            disk_pending=disk.pending,
            disk_entries=len(disk.folder.records),
            disk_bytes=disk.folder.size,
            disk_writes=disk.stats.writes,
            disk_written_bytes=disk.stats.written_bytes,
            disk_restores=disk.stats.restores,
            disk_restored_tokens=disk.stats.restored_tokens,
            disk_failures=disk.stats.failures,
        )

    def expert_counts(self) -> ExpertCounts:
        """The expert cache's counts since the start. If there is one, this waits for the queued passes."""
        self.check_open()
        offloader = self.backend.offloader
        return offloader.expert_counts().since(self._warm_up_counts) if offloader else ExpertCounts()

    def add(
        self,
        prompt_ids: Iterable[int],
        sampling: Sampling,
        limit: int,
        *,
        breakpoints: Iterable[int] = (),
        images: Iterable[PlacedImage] = (),
        matcher: Matcher | None = None,
        reuse: bool = True,
        salt: str | None = None,
        sources: Sources = NO_SOURCES,
        pause_after: Iterable[int] = (),
        readout: Readout | None = None,
    ) -> Sequence:
        """Queue a prompt that generates at most `limit` tokens, or as many as fit in the context.

        `breakpoints` are lengths at which later prompts are likely to branch off. Without `reuse` the prefix cache is
        neither read nor filled. Sequences share cached prefixes only if their salts are equal. `resample` and
        `extend` may be called after a token of `pause_after`. While that set is not empty, plain decoding does not
        overlap with the host, so empty `Sequence.pause_after` once it has served. A `readout` needs every token
        computed, so it leaves the prefix cache alone.
        """
        self.check_open()
        prompt = self._valid_ids(prompt_ids)
        check_length(len(prompt), self.max_context, spare=1)
        if readout and readout.scored:
            check_ids("token id", prompt, self.tokenizer_size, whose="tokenizer")
        limit = self._cut(limit, len(prompt))
        sequence = Sequence(
            prompt,
            sampling,
            limit,
            limit,
            len(prompt),
            pause_after=frozenset(pause_after),
            matcher=matcher,
            readout=readout,
            reuses=reuse and self._reuses and readout is None,
            salt=salt_digest(salt),
            breakpoints=frozenset(breakpoints),
        )
        if placed := list(images):
            if self.tower is None:
                raise NinferError("the prompt has an image or a video, which needs --vision")
            sequence.images = PromptImages(placed, self.tower)
        if self.spec.ngram_drafts:
            sequence.ngram = NgramProposer(self.spec.ngram_drafts, self.spec.min_match, sources)
        self._manager.enqueue(sequence)
        return sequence

    def extend(self, sequence: Sequence, forced_ids: Iterable[int], limit: int) -> None:
        """Append tokens to a paused sequence, and let it generate up to `limit` more.

        A sequence is paused when the caller has just had the last token of its limit, or one of `pause_after`. At any
        other token the backend may have run past it, and recurrent state cannot be rolled back. So to act at a known
        count of tokens, make that count the limit.
        """
        self._check_paused(sequence)
        forced = self._valid_ids(forced_ids)
        sequence.tokens += forced
        sequence.limit = sequence.remaining = self._cut(limit, len(sequence.tokens))
        if sequence.limit and (forced or sequence.cached < len(sequence.tokens) - 1):
            sequence.given = len(sequence.tokens)
        if forced and sequence.sampling.repetition_penalty != 1:
            self._manager.open_slot(sequence)
        self._manager.enqueue(sequence)

    def resample(self, sequence: Sequence, sampling: Sampling) -> None:
        """Change how a sequence is sampled from its next token on. It must be paused, as for `extend`."""
        self._check_paused(sequence)
        sequence.sampling = sampling
        self._manager.open_slot(sequence)

    def release(self, sequence: Sequence, length: int | None = None) -> None:
        """Free a sequence's slot and pages, at any time.

        If it ended inside its latest step's tokens, `length` (prompt included) says where. Only that much is cached.
        """
        if self._closed:
            sequence.reuses = False
        if self.spec.automatic and sequence.reuses and not self._failed and length in (None, len(sequence.tokens)):
            self._overlap.feed_last_token(sequence)
        self._manager.release(sequence, length)
        sequence.ngram = sequence.images = None
        if length is not None:
            del sequence.tokens[length:]

    def step(self) -> list[tuple[Sequence, int]]:
        """Wait for one pass, and return the tokens that it sampled, if any. `NOT_FINITE` ends its sequence."""
        self.check_open()
        self._failed = True
        sampled = self._overlap.step()
        self._failed = False
        return sampled

    def poll(self) -> None:
        """Run the disk tier's queued tasks. `step` does this too."""
        if not self._closed and not self._overlap.queued:
            self._manager.poll_disk()

    def set_wakeup(self, wake: Callable[[], None]) -> None:
        """Have `wake` called, from any thread, when `poll` has something to do."""
        if self._disk:
            self._disk.tasks.wake = wake

    def warm_up(self) -> None:
        """Run a full prefill chunk, decode steps and n-gram rounds, so that no request pays for their first use."""
        if isinstance(self.backend, ReferenceBackend):
            return
        self._dry_run(self.prefill_chunk, Sampling(), ngram=False)
        if self.spec.ngram_drafts:
            self._dry_run(2 * self.spec.min_match, ALWAYS_ZERO, ngram=True)
        if self.tower:
            self.tower.warm_up()
        if self._adaptive:
            self._adaptive.forget_acceptance()
        if self.backend.offloader:
            self._warm_up_counts = self.backend.offloader.expert_counts()

    def logits(self, token_ids: Iterable[int]) -> Floats:
        """[tokens, vocab_size], unmasked: row t scores what follows tokens 0 to t. It needs a free slot."""
        ids = self._valid_ids(token_ids)
        with self.borrow(ids) as span:
            logits = np.empty((len(ids), self.vocab_size), np.float32)
            for start in range(0, len(ids), self.prefill_chunk):
                end = min(start + self.prefill_chunk, len(ids))
                logits[start:end] = self.backend.logits([span(start, end)])
        return logits

    @contextmanager
    def borrow(self, token_ids: Iterable[int]) -> Iterator[Callable[[int, int], Span]]:
        """Hold a slot and pages for tokens that the caller runs itself. Yields a function (start, end) -> `Span`."""
        self.check_open()
        ids = self._valid_ids(token_ids)
        check_length(len(ids), self.max_context, spare=0)
        slots = self._manager.slots
        self._manager.abandon_restore()
        if not slots.free or self._store.available < pages_for(len(ids)):
            raise NinferError("the model is busy generating; finish or close that before asking for logits")
        self._overlap.read_queued()
        self._manager.commit()
        slot, pages = slots.take(), self._cache.take(pages_for(len(ids)))
        table = np.array([page.number for page in pages], np.int32)
        try:
            yield lambda start, end: Span(ids[start:end], start, slot, table[: pages_for(end)])
        finally:
            slots.give_back(slot)
            self._store.unpin(pages)

    def check_open(self) -> None:
        if self._closed:
            raise NinferError("the model has been closed; load it again")

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            if self._disk and not self._failed:
                with suppress(GpuError):
                    self._flush(self._disk)
        finally:
            self._overlap.queued.clear()
            if self._disk is None or self._disk.close():
                self.backend.close()

    def _flush(self, disk: DiskTier) -> None:
        """Write the prefix cache to disk, with unfinished sequences once their last passes have shown no NaN."""
        for sequence in (*self._manager.waiting, *self._manager.running):
            self._manager.release(sequence)
        while self._overlap.queued:
            self._overlap.step()
        disk.flush()

    def _dry_run(self, length: int, sampling: Sampling, ngram: bool) -> None:
        samples = WARM_UP_STEPS * (1 + (self.spec.ngram_drafts if ngram else self.spec.drafts))
        if (length := min(length, self.max_context - samples)) > 0:
            sequence = self.add([0] * length, sampling, samples, reuse=False)
            sequence.ngram = sequence.ngram if ngram else None
            while self.busy:
                self.step()
            self.release(sequence)

    def _check_paused(self, sequence: Sequence) -> None:
        if not sequence.paused or sequence not in self._manager:
            raise ValueError(
                "a sequence can be changed only at its limit or after a token of pause_after, until released"
            )

    def _cut(self, limit: int, length: int) -> int:
        return max(min(limit, self.max_context - length), 0)

    def _valid_ids(self, token_ids: Iterable[int]) -> list[int]:
        try:
            ids = list(map(operator.index, token_ids))
        except TypeError:
            raise NinferError("token ids must be a flat list of whole numbers") from None
        check_ids("token id", ids, self.vocab_size)
        return ids


def _warn_of_context(context: int, native: int, options: RuntimeOptions) -> None:
    if context > (reach := options.reach(native)):
        limit = "the model was trained for" if reach == native else "YaRN stretches to"
        message = "a context of %s tokens is past the %s that %s; expect worse answers there%s"
        log.warning(message, f"{context:,}", f"{reach:,}", limit, ", or add --rope-yarn" * (reach == native))
    elif options.numerics.rope_yarn and reach == native:
        log.info("--rope-yarn does nothing within the native context; give a --max-context past %s", f"{native:,}")
