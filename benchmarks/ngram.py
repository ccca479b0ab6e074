"""Prints the decode rate of a real model's file with and without `--spec ngram`."""

import json
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.harness import Document
from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.summary import summarise
from ninfer_cli.engine.request.batcher import Batcher
from ninfer_cli.engine.request.frontend import Frontend, Request
from ninfer_cli.engine.request.generation import Generation
from ninfer_cli.engine.request.settings import Settings
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.engine.spec.config import Speculation
from ninfer_cli.text.prompt.messages import from_prompt

BACKEND = "cuda"
CONTEXT = 2048
MAX_NEW = 256
RUNS = 9
PARAGRAPH = (
    "The harbour town of Elmsworth lies at the mouth of a slow river, and for three centuries its people have lived "
    "from fishing and from building small wooden boats. In the spring of 1911 a storm destroyed the old pier, and the"
    " council decided to build a new one of stone. The work took four years and employed nearly two hundred men. When"
    " it was finished, larger ships could unload in the town for the first time, and a market for timber and grain "
    "grew up beside the quay. The railway arrived in 1923, bringing visitors from the cities, and several of the "
    "warehouses were turned into hotels. Today the fishing fleet has only twelve boats, but the boatyard is still "
    "open, and every August the town holds a regatta that draws crews from the whole coast. The museum in the old "
    "customs house tells teh story of the storm and shows the tools that the masons used."
)
PROMPTS = {
    "Copy and edit": (f"Proofread this paragraph and output the corrected paragraph.\n\n{PARAGRAPH}", 0.0),
    "Free prose": ("Write a short story about a lighthouse keeper who finds a message in a bottle.", 1.5),
}
"""Each prompt and its presence penalty. Without one, SmolLM2's greedy prose loops, which flatters n-gram drafts."""


def measure_ngram(path: Path) -> Document:
    options = RuntimeOptions.of(backend=BACKEND, max_context=CONTEXT)
    with_ngram = replace(options, speculation=Speculation("ngram"))
    prompts = []
    with Artifact.open(path) as artifact:
        frontend = Frontend(artifact.resource)
        tokenizer_size = frontend.tokenizer.tokenizer_size
        with (
            closing(Runtime(artifact, options, tokenizer_size)) as plain,
            closing(Runtime(artifact, with_ngram, tokenizer_size)) as ngram,
        ):
            for title, (text, penalty) in PROMPTS.items():
                settings = Settings(max_new=MAX_NEW, greedy=True, presence_penalty=penalty)
                request = frontend.prepare(from_prompt(text), settings)
                prompts.append({"title": title, "presence_penalty": penalty, **_compare(plain, ngram, request)})
        model = {"model": artifact.name, "format": summarise(artifact)["formats"][0]["format"]}
    commands = [f"python -m benchmarks measure --only copies --smollm2 {path.name}"]
    return {"commands": commands, "processor": plain.description, **model, "runs": RUNS, "prompts": prompts}


def _compare(plain: Runtime, ngram: Runtime, request: Request) -> Document:
    """The first run of each warms up."""
    pairs = [[_generate(runtime, request) for runtime in (plain, ngram)] for _ in range(1 + RUNS)]
    rates = [[(len(run.token_ids) - 1) / run.decode_seconds for run in pair] for pair in pairs[1:]]
    without, speculative = pairs[-1]
    return {
        "tokens": len(without.token_ids),
        "plain": median(rate for rate, _ in rates),
        "ngram": median(rate for _, rate in rates),
        "pairs": rates,
        "drafted": speculative._acceptance.drafted,
        "accepted": speculative._acceptance.accepted,
        "same_text": all(run.token_ids == without.token_ids for pair in pairs for run in pair),
    }


def _generate(runtime: Runtime, request: Request) -> Generation:
    generation = Generation(Batcher(runtime), request)
    generation.read()
    return generation


if __name__ == "__main__":
    print(json.dumps(measure_ngram(Path(sys.argv[1]))))
