"""The load of coding agents: clients that share their instructions, and each send a turn when the last has ended."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import median, quantiles

from ninfer_cli.evaluate.serving.client import Message, ServerClient, StreamedAnswer
from ninfer_cli.evaluate.serving.prompts import Prompts
from ninfer_cli.evaluate.serving.trace import TokenTimes

SHARED_TOKENS, TURNS, TOKENS_IN, TOKENS_OUT = 4096, 6, 1500, 200


@dataclass(frozen=True)
class Agents:
    """The tokens are sums over all turns."""

    clients: int
    seconds: float
    """From the first request to the last token."""
    cached_tokens: int
    new_tokens: int
    generated_tokens: int
    first_token_seconds: float
    """The median turn's."""
    p99_gap_seconds: float
    """One in a hundred inter-token latencies is longer."""


def context_needed() -> int:
    return SHARED_TOKENS + TURNS * TOKENS_IN + TOKENS_OUT


def time_agents(server: ServerClient, prompts: Prompts, clients: int) -> Agents:
    """Every prompt is made beforehand, so filler stands for the answers, as a part of each turn's new tokens."""

    def converse(seed: int, conversations: list[list[Message]]) -> list[TokenTimes]:
        return [StreamedAnswer(server, messages, TOKENS_OUT, seed).wait() for messages in conversations]

    instructions = prompts.question(SHARED_TOKENS)
    turns = ([prompts.turn(TOKENS_IN) for _ in range(TURNS)] for _ in range(clients))
    scripts = [list(accumulate(own, initial=instructions))[1:] for own in turns]
    with ThreadPoolExecutor(clients) as threads:
        traces = [trace for own in threads.map(converse, range(clients), scripts) for trace in own]
    gaps = [later - earlier for trace in traces for earlier, later in pairwise(trace.times)]
    return Agents(
        clients=clients,
        seconds=max(trace.times[-1] for trace in traces) - min(trace.sent for trace in traces),
        cached_tokens=sum(trace.cached_tokens for trace in traces),
        new_tokens=sum(trace.new_tokens for trace in traces),
        generated_tokens=sum(trace.tokens for trace in traces),
        first_token_seconds=median(trace.first_token_seconds for trace in traces),
        p99_gap_seconds=quantiles(gaps, n=100, method="inclusive")[-1] if len(gaps) > 1 else 0.0,
    )
