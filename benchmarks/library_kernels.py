"""Prints the time of each installed library's kernel for each operation of `layer.py`, through PyTorch."""

import importlib
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import cycle
from math import ceil
from statistics import median
from time import perf_counter
from typing import TypeAlias

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import Document
from benchmarks.layer import CONFIG, CONTEXT, MLP_MATRICES, PROMPT_TOKENS

Call: TypeAlias = Callable[[], object]

DEVICE = "cuda"
ATTENTION_LIBRARIES = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
COPIES = 3
"""This many copies of a matrix take turns, so that none is found in L2."""
SAMPLE_SECONDS = 0.02
SAMPLES = 5


def measure_library_kernels() -> Document:
    seconds: dict[str, dict[str, float]] = {}
    skipped = {}
    for operation, library, prepare in _cases():
        try:
            taken = _time(prepare())
        except Exception as error:  # each library has its own way to refuse a card or a shape
            skipped[f"{operation}, {library}"] = repr(error)
        else:
            seconds.setdefault(operation, {})[library] = taken
    return {
        "processor": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "seconds": seconds,
        "skipped": skipped,
    }


def _cases() -> Iterator[tuple[str, str, Callable[[], Call]]]:
    for name, matrix in MLP_MATRICES.items():
        yield f"decode {name}", "cuBLAS on bf16 weights", partial(_gemm, 1, *matrix)
        yield f"prefill {name}", "cuBLAS on bf16 weights", partial(_gemm, PROMPT_TOKENS, *matrix)
    for library, backend in ATTENTION_LIBRARIES.items():
        yield "prefill attention", library, partial(_attention, backend, PROMPT_TOKENS, PROMPT_TOKENS)
        yield "decode attention", library, partial(_attention, backend, 1, CONTEXT)
    yield "prefill delta", "flash-linear-attention", _delta


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def _gemm(tokens: int, rows: int, columns: int) -> Call:
    x, matrices = _random(tokens, columns), cycle([_random(rows, columns) for _ in range(COPIES)])
    return lambda: functional.linear(x, next(matrices))


def _attention(backend: SDPBackend, tokens: int, context: int) -> Call:
    heads, kv_heads, size = CONFIG["num_attention_heads"], CONFIG["num_key_value_heads"], CONFIG["head_dim"]
    key, value = _random(1, kv_heads, context, size), _random(1, kv_heads, context, size)
    # One token's heads that share their keys go in as rows of one head, so that the keys are read once.
    query = _random(1, heads, tokens, size) if tokens > 1 else _random(1, kv_heads, heads // kv_heads, size)

    def attend() -> object:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(
                query, key, value, is_causal=tokens > 1, enable_gqa=tokens > 1
            )

    return attend


def _delta() -> Call:
    rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    heads = 1, PROMPT_TOKENS, CONFIG["linear_num_value_heads"]
    query, key, value = (_random(*heads, CONFIG["linear_key_head_dim"]) for _ in range(3))
    gates = {"g": functional.logsigmoid(_random(*heads).float()), "beta": _random(*heads).sigmoid()}
    return partial(rule, query, key, value, **gates, output_final_state=True, use_qk_l2norm_in_kernel=True)


def _time(call: Call) -> float:
    def sample(calls: int) -> float:
        torch.cuda.synchronize()
        began = perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (perf_counter() - began) / calls

    sample(1)  # loads, plans or compiles
    calls = ceil(SAMPLE_SECONDS / sample(1))
    return median(sample(calls) for _ in range(SAMPLES))


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):  # libraries print as they tune
        document = measure_library_kernels()
    print(json.dumps(document))
