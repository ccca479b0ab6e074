"""The speed benchmark: which cases run, and each one's rate beside the card's limit."""

from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count, product
from statistics import median
from time import perf_counter
from typing import TYPE_CHECKING

from ninfer_cli.artifact.container import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.engine.pools import pages_for
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.evaluate.timing import WARM_UP_STEPS, decode_draws, time_decode, time_prefill, time_scoring
from ninfer_cli.evaluate.windows import Window, Windowing
from ninfer_cli.evaluate.work import count_work
from ninfer_cli.model import read_config
from ninfer_cli.ops.batch import PAGE_TOKENS
from ninfer_cli.ops.reference import ReferenceBackend

if TYPE_CHECKING:
    from ninfer_cli.ops.cuda.ceilings import Ceilings


@dataclass(frozen=True)
class Cases:
    """Prefill is timed at each prompt length, and decode at each pair of batch and depth."""

    prompt_tokens: tuple[int, ...]
    batches: tuple[int, ...]
    depths: tuple[int, ...]
    new_tokens: int
    repeat: int
    score_tokens: int = 0
    """The length of a stream that is scored in perplexity's default windows."""

    def __post_init__(self) -> None:
        if self.score_tokens == 1:
            raise NinferError("--score-tokens takes 2 or more, as the first token is not scored")

    @property
    def windows(self) -> list[Window]:
        return Windowing().windows(self.score_tokens)

    @property
    def prefills(self) -> list[int]:
        return [tokens for tokens in self.prompt_tokens if tokens]

    @property
    def decodes(self) -> list[tuple[int, int]]:
        return list(product(self.batches, self.depths)) if self.new_tokens else []


@dataclass(frozen=True)
class Rate:
    kind: str
    """One of "prefill", "decode" and "score"."""
    batch: int
    depth: int
    """Tokens in each sequence's prompt before a decode."""
    tokens: int
    """Of each sequence, in one run. For scoring, the lengths of the windows, which overlap."""
    seconds: list[float]
    """Of each run."""
    limit: float | None
    """Tokens a second at the card's measured bandwidth (decode) or bf16 arithmetic (the others)."""

    @property
    def tokens_per_second(self) -> float:
        return self.batch * self.tokens / median(self.seconds)


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: int
    kv: int
    state: int
    held: int | None
    """How far the GPU's free memory fell from before loading to after the runs. The CUDA context is not in it."""


@dataclass(frozen=True)
class Report:
    model: str
    random_weights: bool
    processor: str
    ceilings: "Ceilings | None"
    prefill_chunk: int
    kv_dtype: str
    load_seconds: float
    memory: Memory
    rates: list[Rate]


def run_bench(
    artifact: Artifact, options: RuntimeOptions, cases: Cases, random_weights: bool, progress: Progress = silent
) -> Report:
    """Load the model once, with room for the largest case, and time them all."""
    began = perf_counter()
    vocab_size = read_config(artifact).decoder.vocab_size
    with closing(Runtime(artifact, _sized_for(cases, options), vocab_size, progress)) as runtime:
        load_seconds = perf_counter() - began
        prefills, decodes, scoring = _time_cases(runtime, cases, progress)
        plan, free = runtime.plan, _free_gpu_bytes(runtime)
    held = None if free is None else plan.free - free
    ceilings = None if free is None else _measure_ceilings(options.device)

    work, rates = count_work(artifact, options.kv_dtype), []
    prefill_limit = ceilings.bf16_flops / work.prompt_flops if ceilings else None
    for tokens, seconds in zip(cases.prefills, prefills, strict=True):
        rates.append(Rate("prefill", 1, 0, tokens, seconds, prefill_limit))
    for (batch, depth), seconds in zip(cases.decodes, decodes, strict=True):
        middle = depth + WARM_UP_STEPS + cases.new_tokens * cases.repeat / 2
        limit = batch * ceilings.read_bytes_per_second / work.step_bytes(batch, middle) if ceilings else None
        rates.append(Rate("decode", batch, depth, cases.new_tokens, seconds, limit))
    if scoring:
        tokens = sum(window.end - window.begin for window in cases.windows)
        rates.append(Rate("score", 1, 0, tokens, scoring, prefill_limit))
    return Report(
        model=artifact.name,
        random_weights=random_weights,
        processor=runtime.description,
        ceilings=ceilings,
        prefill_chunk=runtime.prefill_chunk,
        kv_dtype=options.kv_dtype,
        load_seconds=load_seconds,
        memory=Memory(plan.weights, runtime.kv_pages * plan.page, plan.state, held),
        rates=rates,
    )


def _sized_for(cases: Cases, options: RuntimeOptions) -> RuntimeOptions:
    draws = decode_draws(cases.new_tokens, cases.repeat)
    loads = [(1, tokens + 1) for tokens in cases.prefills]
    loads += [(batch, max(depth, 1) + draws) for batch, depth in cases.decodes]
    loads += [(1, window.end) for window in cases.windows[:1]]
    if not loads:
        raise NinferError("there is nothing to time; give --prompt-tokens, --new-tokens or --score-tokens above 0")
    return replace(
        options,
        slots=max(batch for batch, _ in loads),
        max_context=max(length for _, length in loads),
        kv_capacity=max(batch * pages_for(length) for batch, length in loads) * PAGE_TOKENS,
    )


def _time_cases(
    runtime: Runtime, cases: Cases, progress: Progress
) -> tuple[list[list[float]], list[list[float]], list[float]]:
    done, total = count(), (len(cases.prefills) + len(cases.decodes) + bool(cases.score_tokens)) * (1 + cases.repeat)

    def tick() -> None:
        progress("timing", next(done), total, "runs")

    tick()
    return (
        [time_prefill(runtime, tokens, cases.repeat, tick) for tokens in cases.prefills],
        [time_decode(runtime, batch, depth, cases.new_tokens, cases.repeat, tick) for batch, depth in cases.decodes],
        time_scoring(runtime, cases.windows, cases.repeat, tick) if cases.score_tokens else [],
    )


def _free_gpu_bytes(runtime: Runtime) -> int | None:
    """None on the CPU."""
    if isinstance(runtime.backend, ReferenceBackend):
        return None
    from ninfer_cli.ops.cuda.backend import CudaBackend

    assert isinstance(runtime.backend, CudaBackend)
    return runtime.backend.device.free_bytes()


def _measure_ceilings(index: int) -> "Ceilings":
    """On a device of its own, so that it takes none of the model's memory."""
    from ninfer_cli.gpu.cuda_device import CudaDevice
    from ninfer_cli.ops.cuda.ceilings import measure_ceilings

    with closing(CudaDevice(index)) as device:
        return measure_ceilings(device)
