"""The benchmark of a running server: which cases run, and what each one measures."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, product
from statistics import median

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress, silent
from ninfer_cli.evaluate.serving.agents import Agents, context_needed, time_agents
from ninfer_cli.evaluate.serving.client import Message, ServerClient, StreamedAnswer, one_line
from ninfer_cli.evaluate.serving.prompts import Prompts
from ninfer_cli.evaluate.serving.trace import TokenTimes, joint_rate, overall_rate

MAX_STREAMS = 512
WARM_UP_TOKENS = 16
TURN_TOKENS, TURNS = 200, 5
BYSTANDERS, BYSTANDER_DEPTH, BYSTANDER_TOKENS = 4, 512, 8192
"""The background streams that decode while a long prompt is prefilled. They are closed once it is answered."""
SETTLING_TOKENS = 64
"""The tokens that each background stream decodes first, which give their undisturbed rate."""


@dataclass(frozen=True)
class LoadCases:
    """Decode is timed at each pair of batch and depth. A length of 0 leaves its case out."""

    batches: tuple[int, ...]
    depths: tuple[int, ...]
    new_tokens: int
    repeat: int
    cached_turn: int = 0
    long_prompt: int = 0
    agents: int = 0

    def __post_init__(self) -> None:
        if not (self.new_tokens or self.cached_turn or self.long_prompt or self.agents):
            raise NinferError("there is nothing to time; give --new-tokens, --cached-turn, --long-prompt or --agents")
        for flag, streams in (("--batch", max(self.batches)), ("--agents", self.agents)):
            if streams > MAX_STREAMS:
                raise NinferError(f"{flag} takes at most {MAX_STREAMS} streams")

    @property
    def decodes(self) -> list[tuple[int, int]]:
        return list(product(self.batches, self.depths)) if self.new_tokens else []


@dataclass(frozen=True)
class Decode:
    """Rates and TTFT are medians over the runs. The gap is the largest inter-token latency of any run."""

    streams: int
    prompt_tokens: int
    cached_tokens: int
    """The most tokens that any prompt found in the prefix cache."""
    tokens: int
    tokens_per_second: float | None
    """The total rate while every stream was decoding, or None if they never all were."""
    overall_tokens_per_second: float
    first_token_seconds: float
    largest_gap_seconds: float


@dataclass(frozen=True)
class TurnTiming:
    cached_tokens: int
    new_tokens: int
    first_token_seconds: float


@dataclass(frozen=True)
class CachedTurns:
    messages: int
    cold: TurnTiming
    turns: list[TurnTiming]


@dataclass(frozen=True)
class LongPrompt:
    prompt: TurnTiming
    streams: int
    tokens_per_second_before: float | None
    tokens_per_second_during: float
    largest_gap_seconds: float


@dataclass(frozen=True)
class LoadReport:
    url: str
    model: str
    slots: int
    decodes: list[Decode]
    cached_turns: CachedTurns | None
    long_prompt: LongPrompt | None
    agents: Agents | None


def run_load(server: ServerClient, cases: LoadCases, progress: Progress = silent) -> LoadReport:
    model, context = _served_model(server)
    slots = server.ask("/props", "total_slots", int)
    _check_fits(cases, context, slots)
    prompts, done = Prompts(server), count()
    total = len(cases.decodes) * (1 + cases.repeat) + sum(
        map(bool, (cases.cached_turn, cases.long_prompt, cases.agents))
    )

    def tick() -> None:
        progress("timing", next(done), total, "runs")

    tick()
    decodes = [_time_decode(server, prompts, batch, depth, cases, tick) for batch, depth in cases.decodes]
    cached_turns = long_prompt = agents = None
    if cases.long_prompt:
        depth = min(BYSTANDER_DEPTH, context // 8)
        long_prompt = _time_long_prompt(server, prompts, cases.long_prompt, min(BYSTANDERS, slots - 1), depth)
        tick()
    if cases.cached_turn:
        cached_turns = _time_turns(server, prompts, cases.cached_turn)
        tick()
    if cases.agents:
        agents = time_agents(server, prompts, cases.agents)
        tick()
    return LoadReport(server.url, model, slots, decodes, cached_turns, long_prompt, agents)


def _served_model(server: ServerClient) -> tuple[str, int]:
    """Return the model's name and context length."""
    match server.ask("/v1/models", "data", list):
        case [{"id": str(name), "meta": {"n_ctx": int(context)}}, *_]:
            return one_line(name), context
    raise server.foreign("/v1/models does not give the model's context")


def _check_fits(cases: LoadCases, context: int, slots: int) -> None:
    needs = {
        "--depth with --new-tokens": cases.new_tokens and max(cases.depths) + cases.new_tokens,
        "--cached-turn with its turns": cases.cached_turn and cases.cached_turn + TURNS * TURN_TOKENS + 1,
        "--long-prompt": cases.long_prompt and cases.long_prompt + 1,
    }
    for flags, tokens in needs.items():
        if tokens > context:
            raise NinferError(f"{flags} needs {tokens:,} tokens, and the server's context is {context:,}; lower it")
    if cases.agents and context_needed() > context:
        raise NinferError(
            f"--agents needs {context_needed():,} tokens, and the server's context is {context:,}; raise it"
        )
    if cases.long_prompt and slots < 2:
        raise NinferError("--long-prompt needs a server that runs two requests at once; raise its --max-concurrency")


def _time_decode(
    server: ServerClient, prompts: Prompts, batch: int, depth: int, cases: LoadCases, tick: Callable[[], None]
) -> Decode:
    runs = []
    for tokens in (WARM_UP_TOKENS, *[cases.new_tokens] * cases.repeat):
        with _streaming(server, [prompts.question(depth) for _ in range(batch)], tokens) as streams:
            runs.append([stream.wait() for stream in streams])
        if (least := min(trace.tokens for trace in runs[-1])) < min(tokens, cases.new_tokens):
            raise NinferError(f"an answer ended after {least:,} of {tokens:,} tokens, in spite of ignore_eos")
        tick()
    del runs[0]
    traces = [trace for run in runs for trace in run]
    rates = [rate for run in runs if (rate := joint_rate(run))]
    return Decode(
        streams=batch,
        prompt_tokens=round(median(trace.cached_tokens + trace.new_tokens for trace in traces)),
        cached_tokens=max(trace.cached_tokens for trace in traces),
        tokens=cases.new_tokens,
        tokens_per_second=median(rates) if rates else None,
        overall_tokens_per_second=median(map(overall_rate, runs)),
        first_token_seconds=median(trace.first_token_seconds for trace in traces),
        largest_gap_seconds=max(trace.largest_gap() for trace in traces),
    )


def _time_turns(server: ServerClient, prompts: Prompts, tokens: int) -> CachedTurns:
    messages = prompts.conversation(tokens)
    length, cold, turns = len(messages), _turn(_first_token(server, messages)), []
    for _ in range(TURNS):
        messages += prompts.turn(TURN_TOKENS)
        turns.append(_turn(_first_token(server, messages)))
    return CachedTurns(length, cold, turns)


def _time_long_prompt(server: ServerClient, prompts: Prompts, tokens: int, bystanders: int, depth: int) -> LongPrompt:
    question = prompts.question(tokens)
    with _streaming(server, [prompts.question(depth) for _ in range(bystanders)], BYSTANDER_TOKENS) as streams:
        for stream in streams:
            stream.wait(SETTLING_TOKENS)
        prompt = _first_token(server, question)
    traces = [stream.wait() for stream in streams]
    begin, end = prompt.sent, prompt.times[0]
    during = sum(trace.tokens_by(end) - trace.tokens_by(begin) for trace in traces) / (end - begin)
    gap = max(trace.largest_gap(begin, end) for trace in traces)
    return LongPrompt(_turn(prompt), bystanders, joint_rate(traces, until=begin), during, gap)


@contextmanager
def _streaming(
    server: ServerClient, conversations: Sequence[list[Message]], tokens: int
) -> Iterator[list[StreamedAnswer]]:
    streams = [StreamedAnswer(server, messages, tokens, seed) for seed, messages in enumerate(conversations)]
    try:
        yield streams
    finally:
        for stream in streams:
            stream.hang_up()


def _first_token(server: ServerClient, messages: list[Message]) -> TokenTimes:
    return StreamedAnswer(server, messages, max_tokens=1, seed=0).wait()


def _turn(trace: TokenTimes) -> TurnTiming:
    return TurnTiming(trace.cached_tokens, trace.new_tokens, trace.first_token_seconds)
