"""The passes of the dry run, which between them meet every kernel and the largest use of each scratch buffer."""

from collections.abc import Iterator

from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.attention.configs import MAX_DECODE_TOKENS
from ninfer_cli.ops.cuda.gemm.configs.select import M_SUB_BUCKETS
from ninfer_cli.ops.cuda.runtime.inputs import PassShape


def extreme_shapes(config: BackendConfig) -> Iterator[PassShape]:
    """Yield each sub-bucket's largest pass: as a prefill, a decode step, several short prompts and a round."""
    for tokens in dict.fromkeys(min(size, config.pass_tokens) for size in M_SUB_BUCKETS):
        yield PassShape(1, tokens, tokens, 1)
    for spans in dict.fromkeys(min(size, config.slots) for size in M_SUB_BUCKETS):
        if spans > 1:
            yield PassShape(spans, spans, 1, spans, uneven=True)
            yield PassShape(spans, spans, min(MAX_DECODE_TOKENS, config.pass_tokens), spans)
    rounds = [(spans, size) for spans in range(1, config.slots + 1) for size in range(2, config.drafts + 2)]
    for tokens in dict.fromkeys(min(size, config.verified_tokens) for size in M_SUB_BUCKETS):
        if fitting := [(spans * size, size, spans) for spans, size in rounds if spans * size <= tokens]:
            tokens, size, spans = max(fitting)
            yield PassShape(spans, tokens, size, tokens, verifies=True)


def drafting_shapes(config: BackendConfig) -> Iterator[tuple[PassShape, int]]:
    """Yield decode steps, each with a count of drafts. A drafter's passes are largest where a count just fits."""
    fullest = (config.verified_tokens // (1 + count) for count in range(1, config.drafts + 1))
    for spans in dict.fromkeys(min(spans, config.slots) for spans in (*M_SUB_BUCKETS, *fullest)):
        shape = PassShape(spans, spans, 1, spans)
        if count_limit := max_drafts(config, shape):
            yield from ((shape, count) for count in {1, count_limit})


def max_drafts(config: BackendConfig, shape: PassShape) -> int:
    """Return the most drafts that may follow a pass. After a round, that is as many as the round had."""
    if shape.verifies:
        return shape.longest - 1
    return max(min(config.drafts, config.verified_tokens // shape.sampling_spans - 1), 0)
