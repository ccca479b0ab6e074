"""The same cases on llama.cpp."""

from benchmarks.harness import Document, Harness

RUNS = ("-fa 1 -p 0 -n 128 -d 0,32768 -r 3", "-fa 1 -p 8192 -n 0 -b 4096 -ub 2048 -r 3")


def measure_llama_cpp(harness: Harness) -> Document:
    """The rates have the keys of `ninfer bench --json`."""
    assert harness.gguf is not None
    program = [str(harness.llama_bench), "-m", str(harness.gguf), "-ngl", "999", "-o", "json"]
    tests = [test for flags in RUNS for test in harness.run_json([*program, *flags.split()])]
    return {
        "commands": [f"llama-bench -m {harness.gguf.name} -ngl 999 {flags}" for flags in RUNS],
        "processor": tests[0]["gpu_info"],
        "commit": tests[0]["build_commit"],
        "rates": [
            {
                "kind": "decode" if test["n_gen"] else "prefill",
                "batch": 1,
                "depth": test["n_depth"],
                "tokens_per_second": test["avg_ts"],
            }
            for test in tests
        ],
    }
