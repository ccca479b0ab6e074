"""Runs sections one after another, and saves each as it ends."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from time import perf_counter

from benchmarks.agents import measure_agents
from benchmarks.baseline import PROMPT_TOKENS
from benchmarks.batch_file import measure_batch_file
from benchmarks.harness import MODEL, MOE_MODEL, NINFER, Document, Harness
from benchmarks.llama_cpp import measure_llama_cpp
from benchmarks.offload import CASES
from benchmarks.results import Results
from benchmarks.server import measure_server
from benchmarks.start import measure_first_start, measure_offloaded_start, measure_start, model_file
from benchmarks.swap import measure_swap
from ninfer_cli.base.errors import NinferError
from ninfer_cli.ops.cuda.gemm.configs.select import M_SUB_BUCKETS

LONG_DEPTH, BATCH_DEPTH = 32_768, 512
BATCHES = f"--prompt-tokens 0 --batch 8,32 --depth {BATCH_DEPTH} --new-tokens 43"
ONLY_DECODE = "--prompt-tokens 0 --prefill-chunk 1 --device-profile off"
"""A chunk of one token compiles no kernel that a decode step does not use."""
NEAR_AND_FAR = f"--prompt-tokens {PROMPT_TOKENS} --depth 0,{LONG_DEPTH} --new-tokens 43 --device-profile off"
SHORT_PREFILL = "--prompt-tokens 2048 --new-tokens 0 --device-profile off"
EDGES = M_SUB_BUCKETS[1:-1]
WIDTHS = f"--prompt-tokens {','.join(str(edge + past) for edge in EDGES for past in (0, 1))} --new-tokens 0 --repeat 5"
"""Prompts on both sides of each token count at which a GEMM's config or tiles change."""
BENCHES = {
    "single": ("", f"--prompt-tokens {PROMPT_TOKENS} --depth 0,{LONG_DEPTH} --breakdown"),
    "batches": ("", f"{BATCHES} --breakdown"),
    "defaults": ("", f"--prompt-tokens {PROMPT_TOKENS} --device-profile off"),
    "batch-defaults": ("", f"{BATCHES} --device-profile off"),
    "a8": ("", f"--prompt-tokens {PROMPT_TOKENS} --new-tokens 0 --prefill-a8"),
    "scoring": ("", "--kv-dtype int8 --prompt-tokens 4096 --new-tokens 0 --score-tokens 8192 --repeat 2"),
    "tier86": ("86", "--prompt-tokens 0"),
    "widths": ("", WIDTHS),
    "widths86": ("86", WIDTHS),
    "widths86-a8": ("86", f"{WIDTHS} --mlp-a8-decode"),
    "tier75": ("75", ONLY_DECODE),
    "tier86-prefill": ("86", SHORT_PREFILL),
    "tier75-prefill": ("75", SHORT_PREFILL),
}
"""NINFER_TIER and the flags of `ninfer bench`. Three runs of 43 steps cover the context that llama.cpp's 128 do."""
MODELS = {
    "mixture": (MOE_MODEL, f"--prompt-tokens 512,{PROMPT_TOKENS} --batch 1,8,32 --depth {BATCH_DEPTH} --new-tokens 43"),
    "gguf": ("qwen38-27b-gguf", ONLY_DECODE),
    "ternary": ("bonsai2-27b", ONLY_DECODE),
    "ternary-a8": ("bonsai2-27b", f"{ONLY_DECODE} --prefill-a8"),
    "qwen3": ("qwen3-8b-gguf", ONLY_DECODE),
    "llama31": ("llama31-8b-gguf", ONLY_DECODE),
    "gemma4": ("gemma4-31b-gguf", NEAR_AND_FAR),
    "gemma4-moe": ("gemma4-26b-a4b-gguf", NEAR_AND_FAR),
    "gpt-oss": ("gpt-oss-20b-gguf", NEAR_AND_FAR),
    "glm47": ("glm47-flash-gguf", NEAR_AND_FAR),
}
"""Other synthetic models, and the flags of `ninfer bench`."""
PROGRAMS = {
    "speculation": "benchmarks.speculation",
    "kernels": "benchmarks.our_kernels",
    "libraries": "benchmarks.library_kernels",
    "kv": "benchmarks.kv",
    "sampling": "benchmarks.sampling",
    "weight-formats": "benchmarks.weight_formats",
    "vision": "benchmarks.vision",
    "fit-16": "benchmarks.fit 16",
    "fit-24": "benchmarks.fit 24",
    **{f"offload-{name}": f"benchmarks.offload {name}" for name in CASES},
}
ON_A_FILE = {
    "start": measure_start,
    "server": measure_server,
    "batch-file": measure_batch_file,
    "swap": measure_swap,
    "agents": measure_agents,
}
SECTIONS = (*BENCHES, *MODELS, *PROGRAMS, *ON_A_FILE, "first-start", "offload-start", "disk", "copies", "llama")
GROUPS = {"models": tuple(MODELS), "fit": ("fit-16", "fit-24")}
GROUPS["offload"] = tuple(name for name in SECTIONS if name.startswith("offload-"))


def measure(harness: Harness, names: Sequence[str], path: Path) -> list[str]:
    """Returns the sections that failed."""
    results = Results.read(path) if path.exists() else Results()
    results.write(path)  # so that a path which cannot be written costs no GPU time
    runners: dict[str, Callable[[], Document]] = {"llama": partial(measure_llama_cpp, harness)}
    runners["first-start"] = partial(measure_first_start, harness)
    runners["copies"] = partial(harness.run_json, [sys.executable, "-m", "benchmarks.ngram", str(harness.smollm2)])
    runners |= {name: partial(_bench, harness, MODEL, flags, tier) for name, (tier, flags) in BENCHES.items()}
    runners |= {name: partial(_bench, harness, model, flags) for name, (model, flags) in MODELS.items()}
    for name, program in PROGRAMS.items():
        runners[name] = partial(harness.run_json, [sys.executable, "-m", *program.split()])
    in_folder = {"TMPDIR": str(harness.folder)}
    runners["disk"] = partial(harness.run_json, [sys.executable, "-m", "benchmarks.disk"], in_folder)
    with ExitStack() as stack:
        if ON_A_FILE.keys() & names:
            file = stack.enter_context(model_file(harness.folder))
            runners |= {name: partial(run, harness, file) for name, run in ON_A_FILE.items()}
        if "offload-start" in names:
            moe_file = stack.enter_context(model_file(harness.folder, MOE_MODEL))
            runners["offload-start"] = partial(measure_offloaded_start, harness, moe_file)
        for name in names:
            _run_section(name, runners[name], results)
            results.write(path)
    return [name for name in names if name in results.failures]


def _run_section(name: str, run: Callable[[], Document], results: Results) -> None:
    began = perf_counter()
    try:
        section = run()
    except Exception as error:
        results.failures[name] = str(error) if isinstance(error, NinferError) else repr(error)
        outcome = f"failed: {results.failures[name]}"
    else:
        results.sections[name] = {"date": datetime.now(UTC).date().isoformat(), **section}
        results.failures.pop(name, None)
        outcome = ", ".join(_figures(section)) or "done"
    print(f"{name} ({perf_counter() - began:.0f} s): {outcome}", file=sys.stderr, flush=True)


def _figures(section: Document) -> Iterator[str]:
    for rate in section.get("rates", ()):
        yield f"{rate['kind']} {rate['tokens_per_second']:,.1f} tok/s"
    for format in section.get("formats", ()):
        yield f"{format['kv_dtype']} {format['tokens_per_second']:,.1f} tok/s"
    for cost in section.get("rounds", ()):
        yield f"{cost['drafter']} {cost['seconds'] * 1e3:.2f} ms ({cost['plain_steps']:.2f} steps)"
    for prompt in section.get("prompts", ()):
        yield f"{prompt['plain']:,.0f} to {prompt['ngram']:,.0f} tok/s" + " with OTHER TEXT" * (not prompt["same_text"])
    for tower in section.get("towers", ()):
        yield f"{tower['residency']} {tower['seconds'] * 1e3:.1f} ms"
    for start in section.get("starts", ()):
        yield f"{start['model']} on {start['cores']} cores {start['seconds']:.1f} s"
    if "swap_seconds" in section:
        yield f"a swap in {section['swap_seconds']:.1f} s"
    if "share_of_server" in section:
        yield f"{section['share_of_server']:.1%} of the server's rate"
    for source, first in section.get("first_tokens", {}).items():
        yield f"{source} {first['seconds']:.2f} s" + " with ANOTHER ANSWER" * (not section["same_answer"])


def _bench(harness: Harness, model: str, flags: str, tier: str = "") -> Document:
    arguments = f"bench --synthetic {model} {flags}"
    report = harness.run_json([*NINFER, *arguments.split(), "--backend", "cuda", "--json"], {"NINFER_TIER": tier})
    return {"commands": [f"{f'NINFER_TIER={tier} ' if tier else ''}ninfer {arguments}"], **report}
