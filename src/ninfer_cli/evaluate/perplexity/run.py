"""Scores a corpus under NInfer's protocol, alone or beside a baseline model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from time import perf_counter

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.engine.load.memory import ShortageError
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.scoring import score_passages
from ninfer_cli.evaluate.perplexity.corpus import Corpus, Document
from ninfer_cli.evaluate.perplexity.tally import Tally
from ninfer_cli.evaluate.perplexity.windows import MIN_TOKENS, Window, Windowing
from ninfer_cli.model import read_config
from ninfer_cli.model.config import AttentionConfig
from ninfer_cli.ops.config import QUANTISED_HEAD_SIZES, check_kv_dtype
from ninfer_cli.text.tokens.tokenizer import Tokenizer

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")

log = logging.getLogger("ninfer")


@dataclass(frozen=True)
class Subject:
    """A model, and the KV format that it is scored with."""

    artifact: Artifact
    kv_dtype: str


@dataclass(frozen=True)
class TokenizedDocument:
    source: Document
    token_ids: list[int]
    windows: list[Window]


@dataclass(frozen=True)
class Task:
    """Everything about a run that is known before a weight is loaded."""

    model: Subject
    baseline: Subject | None
    corpus: Corpus
    windowing: Windowing
    tokenizer_size: int
    bos_id: int | None
    """The token that starts every document and every window, if the model expects one."""
    documents: list[TokenizedDocument]


@dataclass(frozen=True)
class ScoredWindow:
    window: Window
    tally: Tally
    seconds: float
    """The time since the previous window's result."""


@dataclass(frozen=True)
class ScoredDocument:
    document: TokenizedDocument
    windows: list[ScoredWindow]

    @property
    def tally(self) -> Tally:
        return sum((window.tally for window in self.windows), Tally())

    @property
    def seconds(self) -> float:
        return sum(window.seconds for window in self.windows)


@dataclass(frozen=True)
class Result:
    task: Task
    options: RuntimeOptions
    processor: str
    kv_storage: str
    prefill_chunk: int
    score_rows: int
    load_seconds: float
    documents: list[ScoredDocument]

    @property
    def score_seconds(self) -> float:
        return sum(document.seconds for document in self.documents)

    @property
    def overall(self) -> Tally:
        return sum((document.tally for document in self.documents), Tally())

    @property
    def domains(self) -> dict[str, Tally]:
        tallies: dict[str, Tally] = {}
        for scored in self.documents:
            domain = scored.document.source.domain
            tallies[domain] = tallies.get(domain, Tally()) + scored.tally
        return dict(sorted(tallies.items()))


def choose_subjects(
    model: Artifact, kv_dtype: str | None, baseline: Artifact | None, baseline_kv_dtype: str | None
) -> tuple[Subject, Subject | None]:
    """The KV format defaults to int8 if the heads allow it. The baseline's defaults to the model's."""
    if kv_dtype is None:
        sizes = _head_sizes(model) | (_head_sizes(baseline) if baseline and not baseline_kv_dtype else set())
        unfit = sizes.difference(QUANTISED_HEAD_SIZES)
        if unfit:
            log.info("int8 KV cannot hold heads of %d, so the KV cache is bf16", min(unfit))
        kv_dtype = "bf16" if unfit else "int8"
    return _subject(model, kv_dtype), _subject(baseline, baseline_kv_dtype or kv_dtype) if baseline else None


def prepare(model: Subject, baseline: Subject | None, corpus: Corpus, windowing: Windowing) -> Task:
    """Tokenize the corpus and cut it into windows."""
    tokenizer = Tokenizer(model.artifact.resource)
    start = [] if tokenizer.start_id is None else [tokenizer.start_id]
    documents = [_cut(document, start + tokenizer.encode(document.text), windowing) for document in corpus.documents]
    if baseline and not _tokenizes_alike(model.artifact, tokenizer, documents, baseline.artifact):
        raise NinferError(
            f"{model.artifact.path} and {baseline.artifact.path} have different tokenizers, "
            "so their predictions cannot be compared; give --against another build of the same model"
        )
    return Task(model, baseline, corpus, windowing, tokenizer.tokenizer_size, tokenizer.start_id, documents)


def run_perplexity(task: Task, options: RuntimeOptions, progress: Progress = silent) -> Result:
    """Load the model and any baseline with the longest window as their context, and score every window."""
    longest = max(window.end - window.begin for document in task.documents for window in document.windows)
    options = replace(options, max_context=longest)
    began = perf_counter()
    with ExitStack() as loaded:
        runtime = loaded.enter_context(closing(_load(task, task.model, options, progress)))
        baseline = (
            loaded.enter_context(closing(_load(task, task.baseline, options, progress))) if task.baseline else None
        )
        load_seconds = perf_counter() - began
        documents = list(_score_documents(runtime, baseline, task, progress))
    both = runtime, baseline or runtime
    return Result(
        task=task,
        options=options,
        processor=runtime.description,
        kv_storage=runtime.kv_storage,
        prefill_chunk=min(each.prefill_chunk for each in both),
        score_rows=min(each.backend.score_rows for each in both),
        load_seconds=load_seconds,
        documents=documents,
    )


def _head_sizes(artifact: Artifact) -> set[int]:
    return {mixer.head_size for mixer in read_config(artifact).mixers if isinstance(mixer, AttentionConfig)}


def _subject(artifact: Artifact, kv_dtype: str) -> Subject:
    for size in _head_sizes(artifact):
        check_kv_dtype(kv_dtype, size)
    return Subject(artifact, kv_dtype)


def _cut(document: Document, token_ids: list[int], windowing: Windowing) -> TokenizedDocument:
    if len(token_ids) < MIN_TOKENS:
        raise NinferError(f"{document.name} has fewer than two tokens, so nothing is left to score; give a longer text")
    windows = windowing.windows(len(token_ids))
    if not windows:
        raise NinferError(
            f"{document.name} has {len(token_ids):,} tokens, less than one window of {windowing.context:,}; "
            "lower --context or leave out --disjoint"
        )
    return TokenizedDocument(document, token_ids, windows)


def _tokenizes_alike(
    model: Artifact, tokenizer: Tokenizer, documents: Sequence[TokenizedDocument], baseline: Artifact
) -> bool:
    if all(model.resource(name) == baseline.resource(name) for name in TOKENIZER_FILES):
        return True
    theirs, first = Tokenizer(baseline.resource), int(tokenizer.start_id is not None)
    return (
        theirs.tokenizer_size == tokenizer.tokenizer_size
        and all(theirs.token_bytes(id) == tokenizer.token_bytes(id) for id in range(tokenizer.tokenizer_size))
        and all(theirs.encode(document.source.text) == document.token_ids[first:] for document in documents)
    )


def _load(task: Task, subject: Subject, options: RuntimeOptions, progress: Progress) -> Runtime:
    if subject is not task.model:  # So that the comparison shows what these cost.
        options = replace(options, numerics=options.numerics.exact())
    try:
        return Runtime(subject.artifact, options.updated(kv_dtype=subject.kv_dtype), task.tokenizer_size, progress)
    except ShortageError as error:
        cause = "" if subject is task.model else "--against holds both models at once, and the second does not fit: "
        raise NinferError(cause + str(error).replace("--max-context", "--context")) from None


def _score_documents(
    runtime: Runtime, baseline: Runtime | None, task: Task, progress: Progress
) -> Iterator[ScoredDocument]:
    documents = task.documents
    passages = (window.of(document.token_ids, task.bos_id) for document in documents for window in document.windows)
    results = score_passages(runtime, passages, baseline)
    done, total = 0, sum(window.end - window.target_begin for document in documents for window in document.windows)
    progress("scoring", done, total, "tokens")
    previous = perf_counter()
    for document in documents:
        scored = []
        for index, window in enumerate(document.windows):
            try:
                tally = Tally.of(next(results))
            except NinferError as error:
                raise NinferError(f"cannot score window {index} of {document.source.id}: {error}") from None
            now = perf_counter()
            scored.append(ScoredWindow(window, tally, now - previous))
            previous, done = now, done + tally.nll.count
            progress("scoring", done, total, "tokens")
        yield ScoredDocument(document, scored)
