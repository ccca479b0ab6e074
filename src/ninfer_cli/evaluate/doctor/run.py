"""Checks a model on this machine: each kind of kernel against the reference, and the whole against a passage."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import cast

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.cache.pools import pages_for
from ninfer_cli.engine.load.backends import MakeBackend, open_factory
from ninfer_cli.engine.options import RuntimeOptions, VisionOptions
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.engine.runtime import Runtime
from ninfer_cli.evaluate.doctor.errors import MIXER_TOLERANCE, gemm_errors, mixer_error, moe_errors
from ninfer_cli.evaluate.doctor.tower import IMAGE_TOKENS, TwinTowers
from ninfer_cli.evaluate.doctor.watch import Check, WatchedBackend
from ninfer_cli.model import read_config
from ninfer_cli.ops.backend import Backend
from ninfer_cli.ops.batch import Sampling, Span
from ninfer_cli.ops.config import BackendConfig
from ninfer_cli.ops.cuda.backend import CudaBackend
from ninfer_cli.ops.cuda.gemm.configs.select import M_SUB_BUCKETS
from ninfer_cli.ops.reference.sampling import sample
from ninfer_cli.text.prompt.messages import from_prompt

PASS_TOKENS = (*(edge + 1 for edge in reversed(M_SUB_BUCKETS[1:-1])), M_SUB_BUCKETS[1] - 1, 1, 1)
"""The tokens of each checked pass: one per sub-bucket, never whole tiles. Decode comes last, on a long context."""
SAMPLINGS = (Sampling(), Sampling(1.0, seed=1), Sampling(0.8, top_k=20, top_p=0.9, min_p=0.01, seed=2))
PASSAGE = """\
The village stands at the mouth of a river, where the fresh water meets the sea. For hundreds of years the people \
who lived there made their living by fishing. They went out in small wooden boats before the sun came up, and they \
came back in the afternoon to sell what they had caught. In the winter, when the weather was too bad to leave the \
harbor, they stayed at home and repaired their nets.

Everything changed when the railway was built. For the first time, it was possible to reach the city in less than \
two hours, and fish that had been caught in the morning could be eaten there on the same day. Visitors began to \
arrive in the summer. Some of them liked the place so much that they decided to stay, and new houses were built on \
the hill behind the church.

Today there are only a few fishing boats left. Most people work in the shops, the hotels and the school, or they take \
the train to the city every morning. But the tide still comes in and goes out twice a day, as it always has. It is \
caused by the pull of the moon and the sun on the water of the oceans. When the tide is low, children walk across the \
sand to look for crabs under the rocks, and their parents tell them to come back before the water rises again.
"""
QUESTION = "Describe a fishing village and its history."
ABSURD_PERPLEXITY = 200
"""The smallest useful models score under 20. One that guesses scores the size of its vocabulary."""
PASSAGE_TOKENS = 320
"""The most tokens of the passage that are scored."""


@dataclass(frozen=True)
class Findings:
    processor: str
    checks: Sequence[Check]
    """The kernel checks. There are none on the CPU, where the reference itself runs."""
    scored_tokens: int
    perplexity: float

    @property
    def mismatches(self) -> list[Check]:
        return [check for check in self.checks if not all(error <= check.tolerance for error in check.errors)]

    @property
    def absurd(self) -> bool:
        return not self.perplexity <= ABSURD_PERPLEXITY


def check_model(
    artifact: Artifact, options: RuntimeOptions, progress: Progress, make_backend: MakeBackend | None = None
) -> Findings:
    frontend = Frontend.of(artifact, None, RuntimeOptions())
    tokenizer = frontend.tokenizer
    context = min(read_config(artifact).native_context, sum(PASS_TOKENS))
    start = [] if tokenizer.start_id is None else [tokenizer.start_id]
    token_ids = (start + tokenizer.encode(PASSAGE))[: min(context, PASSAGE_TOKENS)]
    chunk = min(options.prefill_chunk or PASS_TOKENS[0], PASS_TOKENS[0])
    vision = options.vision and VisionOptions(max_merged=IMAGE_TOKENS)
    options = replace(options, max_context=context, prefill_chunk=chunk, cuda_graph=False, vision=vision)
    factory = open_factory(options, artifact, progress, make_backend)

    def watched(config: BackendConfig) -> Backend:
        backend = factory.make_backend(config)
        if not isinstance(backend, CudaBackend):
            return backend
        return cast(Backend, WatchedBackend(backend, pages_for(context)))

    with closing(Runtime(artifact, options, tokenizer.tokenizer_size, progress, watched)) as runtime:
        score = perplexity(runtime, token_ids)
        if score > ABSURD_PERPLEXITY:  # Gemma 4 and gpt-oss predict prose only in a turn of their own.
            opening = _turn_opening(frontend)
            if opening and len(answer := opening + token_ids[len(start) :]) <= context:
                score = min(score, perplexity(runtime, answer, first=len(answer) - len(token_ids) + 1))
        backend: object = runtime.backend
        checks = []
        if isinstance(backend, WatchedBackend):
            with np.errstate(all="ignore"):  # a NaN is a finding
                checks = _compare(backend, list(_spans(token_ids, runtime)), tokenizer.tokenizer_size, progress)
                if backend.towers:
                    checks.append(_check_tower(backend, backend.towers, progress))
        return Findings(runtime.description, checks, len(token_ids) - 1, score)


def _turn_opening(frontend: Frontend) -> list[int]:
    """The prompt to which the passage is an answer without reasoning. It is empty if the model has no chat template."""
    with suppress(NinferError):
        return frontend.template.render(from_prompt(QUESTION), thinking=False).token_ids
    return []


def _spans(token_ids: Sequence[int], runtime: Runtime) -> Iterator[Span]:
    """Cut one long sequence into the checked passes, restarting it if it outgrows the context."""
    tokens, start = cycle(token_ids), 0
    largest = min(runtime.prefill_chunk, runtime.max_context)
    for size in [largest, *(size for size in PASS_TOKENS if size < largest)]:
        if start + size > runtime.max_context:
            start = 0
        yield Span(list(islice(tokens, size)), start, 0, np.arange(pages_for(start + size), dtype=np.int32))
        start += size


def _compare(backend: WatchedBackend, spans: Sequence[Span], tokenizer_size: int, progress: Progress) -> list[Check]:
    backend.watching = True
    for done, span in enumerate(spans):
        progress("Running each kernel", done, len(spans), "pass")
        backend.logits([span])
    progress("Running each kernel", len(spans), len(spans), "pass")
    backend.watching = False

    matrices = [check for check in backend.checks.values() if check.samples]
    for done, check in enumerate(matrices):
        progress("Repeating it on the CPU", done, len(matrices), "matrix")
        if check.moe:
            check.errors = moe_errors(check.moe, check.samples)
        else:
            check.errors = gemm_errors(check.parameters, check.gated, check.samples, check.epilogue)
        check.samples = []
    progress("Repeating it on the CPU", len(matrices), len(matrices), "matrix")
    return [*backend.checks.values(), _check_sampling(backend, spans[0].tokens[0], tokenizer_size)]


def _check_sampling(backend: WatchedBackend, token: int, tokenizer_size: int) -> Check:
    """Compare sampled tokens with the reference sampler's, on the same logits. A different token is an error of 1."""
    check = Check("sampling", tolerance=0)
    prompt = Span([token], 0, 0, np.zeros(1, np.int32))
    (logits,) = backend.logits([prompt])
    for sampling in SAMPLINGS:
        backend.open_slot(0, sampling)
        (sampled,) = backend.run(check, 1, lambda: backend.submit([replace(prompt, sample=True)]))()
        check.kernels[-1] = [kernel for kernel in check.kernels[-1] if getattr(kernel, "name", "").startswith("sample")]
        check.errors.append(float(sampled != sample(logits, np.zeros(tokenizer_size, np.int32), sampling, position=1)))
    return check


def _check_tower(backend: WatchedBackend, towers: TwinTowers, progress: Progress) -> Check:
    check = Check("vision tower", MIXER_TOLERANCE)
    for image, expected in towers.cases(progress):
        features = backend.run(check, image.tokens, partial(towers.on_gpu.encode, image))
        check.errors.append(mixer_error(features, expected))
    return check


def perplexity(runtime: Runtime, token_ids: Sequence[int], first: int = 1) -> float:
    """The perplexity of the tokens from the index `first` on, or NaN if a logit is."""
    logits = runtime.logits(token_ids[:-1])[first - 1 :]
    with np.errstate(all="ignore"):
        losses = [
            np.log(np.exp(row - row.max()).sum(dtype=np.float64)) + row.max() - row[token]
            for row, token in zip(logits, token_ids[first:], strict=True)
        ]
        return float(np.exp(np.mean(losses)))
