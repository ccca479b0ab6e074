"""The passes in which an operation is timed."""

from dataclasses import dataclass
from typing import Any

from ninfer_cli.ops.batch import PAGE_TOKENS
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.attention.configs import AttentionOperation
from ninfer_cli.ops.cuda.gemm.configs.select import GemmOperation
from ninfer_cli.ops.cuda.moe.configs import MoeOperation
from ninfer_cli.ops.cuda.runtime.dispatch import Operation, bucket_start

SHORT_CONTEXT = 256
LONG_CONTEXT = 32_768
BATCH_CONTEXT = 65_536
"""The total tokens of the long contexts in a decode batch."""
ATTENTION_SPANS = 32
"""The batch size that represents decode attention's last, unbounded bucket."""
GEMM_TOKENS = 1024
"""The token count that represents the GEMMs' last, unbounded bucket."""
SHORT_PROMPT = 128
LONG_PROMPT = 2048
PROMPT_CONTEXT = 8192
"""The tokens cached before a later chunk of a long prompt."""


@dataclass(frozen=True)
class Workload:
    """A pass of equal spans."""

    spans: int
    tokens: int
    """Tokens in each span."""
    context: int
    """Tokens before each span, in whole pages."""
    samples: bool = False
    """Whether the pass runs the LM head and samples."""

    def __str__(self) -> str:
        what = f"decode of {self.spans}" if self.tokens == 1 else f"prefill of {self.tokens:,}"
        return f"{what} after {self.context:,} tokens{', with the head' if self.samples else ''}"


@dataclass(frozen=True)
class WorkloadSet:
    """A winner must gain in one of the primary workloads, and lose in none of them and in none of the guards."""

    primary: tuple[Workload, ...]
    guards: tuple[Workload, ...] = ()
    """Workloads at the bucket's other end, which are run only for a would-be winner."""

    @property
    def workloads(self) -> tuple[Workload, ...]:
        return self.primary + self.guards


def workloads_for(
    operation: Operation[Any], bucket: int, is_head: bool, config: BackendConfig, native_context: int
) -> WorkloadSet:
    def context(tokens: int) -> int:
        return min(tokens, native_context) // PAGE_TOKENS * PAGE_TOKENS

    def step_or_prompt(total: int) -> Workload:
        spans, tokens = (total, 1) if total <= config.slots else (1, total)
        return Workload(spans, tokens, context(SHORT_CONTEXT), samples=is_head)

    def decodes(spans: int) -> list[Workload]:
        long = min(LONG_CONTEXT, BATCH_CONTEXT // spans)
        return [Workload(spans, 1, context(tokens)) for tokens in (SHORT_CONTEXT, long)]

    smallest = bucket_start(operation.buckets, bucket)
    if isinstance(operation, GemmOperation | MoeOperation):
        largest = min(bucket, config.pass_tokens, max(GEMM_TOKENS, smallest))
        return _workload_set([step_or_prompt(largest)], [step_or_prompt(smallest)])
    if isinstance(operation, AttentionOperation) and operation.decode:
        return _workload_set(decodes(min(bucket, config.slots, max(ATTENTION_SPANS, smallest))), decodes(smallest))
    long, short = (min(tokens, config.pass_tokens) for tokens in (LONG_PROMPT, SHORT_PROMPT))
    contexts = (0, PROMPT_CONTEXT) if isinstance(operation, AttentionOperation) else (0,)
    return _workload_set(
        [Workload(1, long, context(tokens)) for tokens in contexts],
        [Workload(1, short, context(tokens)) for tokens in contexts],
    )


def _workload_set(primary: list[Workload], guards: list[Workload]) -> WorkloadSet:
    """Drop duplicates, which a short context or prefill chunk can cause."""
    return WorkloadSet(tuple(dict.fromkeys(primary)), tuple(dict.fromkeys(s for s in guards if s not in primary)))
