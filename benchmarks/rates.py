"""The headline cases, each beside llama.cpp's rate."""

from dataclasses import dataclass

from benchmarks.baseline import LLAMA_CPP, MARK
from benchmarks.harness import Document
from benchmarks.results import Results


@dataclass(frozen=True)
class Headline:
    title: str
    ours: float
    limit: float
    peer: float
    peer_is_quoted: bool

    @property
    def peer_text(self) -> str:
        return speed(self.peer) + (f" {MARK}" if self.peer_is_quoted else "")


def speed(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.{int(tokens_per_second < 500)}f}"


def case_of(rate: Document) -> tuple[str, int, int]:
    return rate["kind"], rate["batch"], rate["depth"]


def title_of(rate: Document) -> str:
    if rate["kind"] == "prefill":
        return f"Prefill of {rate['tokens']:,} tokens"
    if rate["kind"] == "score":
        return f"Scoring of {rate['tokens']:,} input tokens"
    sequences = f", {rate['batch']} sequences" if rate["batch"] > 1 else ""
    return f"Decode{sequences}" + (f" after {rate['depth']:,} tokens" if rate["depth"] else "")


def rates_of(results: Results, *names: str) -> list[Document]:
    return [rate for name in names if name in results.sections for rate in results.sections[name]["rates"]]


def headlines(results: Results) -> list[Headline]:
    measured = {case_of(rate): rate["tokens_per_second"] for rate in rates_of(results, "llama")}
    peer = LLAMA_CPP | measured
    return [
        Headline(title_of(rate), rate["tokens_per_second"], rate["limit"], peer[case], case not in measured)
        for rate in sorted(rates_of(results, "single", "batches"), key=case_of)
        for case in [case_of(rate)]
    ]
