"""Prints what a round of each drafter costs on the 27B, beside a plain step. Arguments choose among the drafters.

N-gram drafts are off: if the random model repeated itself, they would replace the drafter's.
"""

import json
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from statistics import median

from benchmarks.harness import MODEL, Document
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.evaluate.bench.speculation import measure_rounds
from ninfer_cli.evaluate.bench.timing import round_samples, sized_for, time_decode
from ninfer_cli.model import read_config

BACKEND = "cuda"
DRAFT_TOKENS = {"mtp": 3, "dflash2": 7}
DECODES = ((1, 512), (1, 32_768), (8, 512))
"""Each batch and depth."""
TOKENS, REPEAT = 20, 3


def measure_speculation(drafters: Sequence[str] = tuple(DRAFT_TOKENS)) -> Document:
    with closing(_start(None)) as runtime:
        plain = [median(time_decode(runtime, *case, TOKENS, REPEAT, lambda: None)) / TOKENS for case in DECODES]
    rounds = []
    for drafter in drafters:
        with closing(_start(Speculation(drafter, DRAFT_TOKENS[drafter], ngram_draft_tokens=0))) as runtime:
            for case, step in zip(DECODES, plain, strict=True):
                cost = measure_rounds(runtime, *case, TOKENS, REPEAT, step, lambda: None)
                rounds.append({"drafter": drafter, "drafts": runtime.spec.drafts, **asdict(cost)})
                print(f"{drafter} {case}: {cost.seconds * 1e3:.2f} ms, {cost.plain_steps:.2f} steps", file=sys.stderr)
    return {"processor": runtime.description, "rounds": rounds}


def _start(speculation: Speculation | None) -> Runtime:
    artifact = synthetic_artifact(MODEL, drafters=(speculation.kind,) if speculation else ())
    loads = [(batch, depth + round_samples(TOKENS, REPEAT)) for batch, depth in DECODES]
    options = sized_for(loads, RuntimeOptions.of(backend=BACKEND, speculation=speculation))
    return Runtime(artifact, options, read_config(artifact).vocab_size)


if __name__ == "__main__":
    print(json.dumps(measure_speculation(sys.argv[1:] or tuple(DRAFT_TOKENS))))
