"""The speed benchmark: which cases run, and each one's rate beside its roofline."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count, product
from statistics import median
from time import perf_counter

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.engine.autotune.workloads import Workload
from ninfer_cli.engine.load.weights import as_loaded, resolve_spec
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.spec.config import SpecConfig
from ninfer_cli.evaluate.bench.roofline import Work, count_work
from ninfer_cli.evaluate.bench.speculation import RoundCost, measure_rounds
from ninfer_cli.evaluate.bench.timing import (
    WARM_UP_STEPS,
    decode_samples,
    last_context,
    round_samples,
    sized_for,
    time_decode,
    time_prefill,
    time_scoring,
)
from ninfer_cli.evaluate.breakdown.run import Breakdown, Profiler
from ninfer_cli.evaluate.perplexity.windows import Window, Windowing
from ninfer_cli.model import read_config
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.peaks import Peaks, measure_peaks


@dataclass(frozen=True)
class Cases:
    """Prefill is timed at each prompt length, and decode at each pair of batch and depth."""

    prompt_tokens: tuple[int, ...]
    batches: tuple[int, ...]
    depths: tuple[int, ...]
    new_tokens: int
    repeat: int
    score_tokens: int = 0
    """The tokens of a document that is scored in perplexity's default windows."""
    breakdown: bool = False
    """Whether one pass of each prefill and decode case is also timed kernel by kernel."""

    def __post_init__(self) -> None:
        if self.score_tokens == 1:
            raise NinferError("--score-tokens takes 2 or more, as the first token is not scored")
        if self.breakdown and not self.prefills and not self.decodes:
            raise NinferError("--breakdown needs a pass to break down; give --prompt-tokens or --new-tokens above 0")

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
    """Tokens per sequence in one run. For scoring, the total length of the windows, which overlap."""
    seconds: list[float]
    """The time of each run."""
    limit: float | None = None
    """The roofline: tokens a second at the card's peak bandwidth (decode) or peak bf16 FLOP/s (the others)."""

    @property
    def tokens_per_second(self) -> float:
        return self.batch * self.tokens / median(self.seconds)


@dataclass(frozen=True)
class Memory:
    """Memory use in bytes."""

    weights: int
    kv: int
    state: int
    held: int | None
    """How far the GPU's free memory fell from before loading to after the runs. The CUDA context is not in it."""


@dataclass(frozen=True)
class SpecReport:
    """The prefill and decode cases again, on a second load of the model, with speculation."""

    method: SpecConfig
    memory: Memory
    prefills: list[Rate]
    rounds: list[RoundCost]


@dataclass(frozen=True)
class Report:
    """The field names, nested ones too, are JSON keys. All but `speculation` is measured with no drafter."""

    model: str
    random_weights: bool
    processor: str
    ceilings: Peaks | None
    prefill_chunk: int
    kv_dtype: str
    load_seconds: float
    memory: Memory
    rates: list[Rate]
    breakdowns: list[Breakdown]
    speculation: SpecReport | None = None


def run_bench(
    artifact: Artifact, options: RuntimeOptions, cases: Cases, random_weights: bool, progress: Progress = silent
) -> Report:
    """Load the model sized for the largest case and time every case; then again with speculation, if any."""
    if options.speculation is None:
        return _run_plain(artifact, options, cases, random_weights, progress)
    resolve_spec(artifact, options)  # Refuses before the first load.
    if not cases.prefills and not cases.decodes:
        raise NinferError("--spec needs a pass to time; give --prompt-tokens or --new-tokens above 0")
    report = _run_plain(artifact, replace(options, speculation=None), cases, random_weights, progress)
    return replace(report, speculation=_run_speculating(artifact, options, cases, report, progress))


def _run_plain(
    artifact: Artifact, options: RuntimeOptions, cases: Cases, random_weights: bool, progress: Progress
) -> Report:
    began = perf_counter()
    with closing(_load(artifact, options, cases, progress)) as runtime:
        load_seconds = perf_counter() - began
        rates, breakdowns = _time_cases(runtime, cases, options.cuda_graph, progress)
        memory = _memory(runtime)
    peaks = None if memory.held is None else card_peaks(options.placement.gpus[0])
    if peaks:
        work = count_work(as_loaded(artifact, options), options.numerics.kv_dtype, options.numerics.gdn_state_fp16)
        rates = [replace(rate, limit=_roofline(rate, work, peaks)) for rate in rates]
    return Report(
        model=artifact.name,
        random_weights=random_weights,
        processor=runtime.description,
        ceilings=peaks,
        prefill_chunk=runtime.prefill_chunk,
        kv_dtype=options.numerics.kv_dtype,
        load_seconds=load_seconds,
        memory=memory,
        rates=rates,
        breakdowns=breakdowns,
    )


def _roofline(rate: Rate, work: Work, peaks: Peaks) -> float:
    if rate.kind != "decode":
        return peaks.bf16_flops / work.prompt_flops
    mean_depth = rate.depth + WARM_UP_STEPS + rate.tokens * len(rate.seconds) / 2
    return rate.batch * peaks.read_bytes_per_second / work.step_bytes(rate.batch, mean_depth)


def _run_speculating(
    artifact: Artifact, options: RuntimeOptions, cases: Cases, plain: Report, progress: Progress
) -> SpecReport:
    rates = [rate for rate in plain.rates if rate.kind != "score"]
    prefills, rounds = [], []
    with closing(_load(artifact, options, replace(cases, score_tokens=0), progress)) as runtime:
        tick = _ticker(progress, "timing with drafts", len(rates) * (1 + cases.repeat))
        for rate in rates:
            if rate.kind == "prefill":
                prefills.append(replace(rate, seconds=time_prefill(runtime, rate.tokens, cases.repeat, tick)))
            else:
                step = median(rate.seconds) / rate.tokens
                rounds.append(measure_rounds(runtime, rate.batch, rate.depth, rate.tokens, cases.repeat, step, tick))
        return SpecReport(runtime.spec, _memory(runtime), prefills, rounds)


def _load(artifact: Artifact, options: RuntimeOptions, cases: Cases, progress: Progress) -> Runtime:
    samples = (round_samples if options.speculation else decode_samples)(cases.new_tokens, cases.repeat)
    loads = [(1, tokens + 1) for tokens in cases.prefills]
    loads += [(batch, max(depth, 1) + samples) for batch, depth in cases.decodes]
    loads += [(1, window.end) for window in cases.windows[:1]]
    if not loads:
        raise NinferError("there is nothing to time; give --prompt-tokens, --new-tokens or --score-tokens above 0")
    return Runtime(artifact, sized_for(loads, options), read_config(artifact).vocab_size, progress)


def _memory(runtime: Runtime) -> Memory:
    plan, free = runtime.plan, _free_gpu_bytes(runtime)
    return Memory(plan.weights, runtime.kv_pages * plan.page, plan.state, None if free is None else plan.free - free)


def _ticker(progress: Progress, phase: str, total: int) -> Callable[[], None]:
    """Report a phase's progress as 0, and return a function that advances it by one run."""
    done = count(1)
    progress(phase, 0, total, "runs")
    return lambda: progress(phase, next(done), total, "runs")


def _time_cases(runtime: Runtime, cases: Cases, graphs: bool, progress: Progress) -> tuple[list[Rate], list[Breakdown]]:
    """A pass is broken down straight after its case, whose caches it needs."""
    total = (len(cases.prefills) + len(cases.decodes)) * (1 + cases.repeat + cases.breakdown)
    total += bool(cases.score_tokens) * (1 + cases.repeat)
    rates, breakdowns = [], []
    chunks = [_last_whole_chunk(tokens, runtime.prefill_chunk) for tokens in cases.prefills]
    steps = [Workload(batch, 1, last_context(depth, cases.new_tokens, cases.repeat)) for batch, depth in cases.decodes]
    shapes = [(workload.spans, workload.tokens) for workload in chunks + steps]
    profiler = Profiler(runtime.backend, graphs, shapes) if cases.breakdown else None
    tick = _ticker(progress, "timing", total)

    def break_down(workload: Workload) -> None:
        if profiler:
            breakdowns.append(profiler.break_down(workload))
            tick()

    for tokens, chunk in zip(cases.prefills, chunks, strict=True):
        rates.append(Rate("prefill", 1, 0, tokens, time_prefill(runtime, tokens, cases.repeat, tick)))
        if profiler and chunk.context + chunk.tokens < tokens:  # the latest pass was the prompt's remainder
            time_prefill(runtime, chunk.context + chunk.tokens, 0, lambda: None)
        break_down(chunk)
    for (batch, depth), step in zip(cases.decodes, steps, strict=True):
        seconds = time_decode(runtime, batch, depth, cases.new_tokens, cases.repeat, tick)
        rates.append(Rate("decode", batch, depth, cases.new_tokens, seconds))
        break_down(step)
    if cases.score_tokens:
        tokens = sum(window.end - window.begin for window in cases.windows)
        rates.append(Rate("score", 1, 0, tokens, time_scoring(runtime, cases.windows, cases.repeat, tick)))
    return rates, breakdowns


def _last_whole_chunk(tokens: int, chunk: int) -> Workload:
    """A prompt's last full prefill chunk, or the whole prompt if it is shorter than a chunk."""
    size = min(tokens, chunk)
    return Workload(1, size, (tokens // size - 1) * size)


def _free_gpu_bytes(runtime: Runtime) -> int | None:
    if not isinstance(runtime.backend, CudaBackend):
        return None
    return sum({stage.gpu: stage.device.free_bytes() for stage in runtime.backend.stages}.values())


def card_peaks(index: int) -> Peaks:
    """Measure the card's peaks on a separate device, which takes none of the model's memory."""
    from ninfer_cli.gpu.cuda_device import CudaDevice

    with closing(CudaDevice(index)) as device:
        return measure_peaks(device)
