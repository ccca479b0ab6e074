"""The passes to rehearse, so that every kernel is known and every scratch buffer large enough."""

from collections.abc import Iterator

from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.attention.configs import MAX_DECODE_TOKENS
from ninfer_cli.ops.cuda.gemm.configs.select import M_SUB_BUCKETS
from ninfer_cli.ops.cuda.runtime.inputs import PassShape


def extreme_shapes(config: BackendConfig) -> Iterator[PassShape]:
    """The largest pass of each route: as a prefill, as a decode step, as several short prompts and as a round."""
    for tokens in dict.fromkeys(min(width, config.pass_tokens) for width in M_SUB_BUCKETS):
        yield PassShape(1, tokens, tokens, 1)
    for spans in dict.fromkeys(min(width, config.slots) for width in M_SUB_BUCKETS):
        if spans > 1:
            yield PassShape(spans, spans, 1, spans, uneven=True)
            yield PassShape(spans, spans, min(MAX_DECODE_TOKENS, config.pass_tokens), spans)
    rounds = [(spans, width) for spans in range(1, config.slots + 1) for width in range(2, config.drafts + 2)]
    for tokens in dict.fromkeys(min(width, config.verified_tokens) for width in M_SUB_BUCKETS):
        if fitting := [(spans * width, width, spans) for spans, width in rounds if spans * width <= tokens]:
            tokens, width, spans = max(fitting)
            yield PassShape(spans, tokens, width, tokens, verifies=True)


def drafting_shapes(config: BackendConfig) -> Iterator[tuple[PassShape, int]]:
    """Decode steps, and the drafts after them. A drafter's own passes are largest where a count just fits a batch."""
    fullest = (config.verified_tokens // (1 + count) for count in range(1, config.drafts + 1))
    for spans in dict.fromkeys(min(spans, config.slots) for spans in (*M_SUB_BUCKETS, *fullest)):
        shape = PassShape(spans, spans, 1, spans)
        if most := max_drafts(config, shape):
            yield from ((shape, count) for count in {1, most})


def max_drafts(config: BackendConfig, shape: PassShape) -> int:
    """That may be proposed after a pass. After a round, as many as it had: its shape is then the drafter's too."""
    if shape.verifies:
        return shape.longest - 1
    return max(min(config.drafts, config.verified_tokens // shape.sampling_spans - 1), 0)
