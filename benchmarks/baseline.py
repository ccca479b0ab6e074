"""Figures of other software that were measured once, on one H100. Tables mark them as quoted."""

MARK = "†"
CARD = "one H100 80GB HBM3 (132 SMs, 700 W, CUDA 13.0)"

LLAMA_CPP = {
    ("decode", 1, 0): 90.3,
    ("decode", 1, 32_768): 82.9,
    ("prefill", 1, 0): 3294.0,
    ("decode", 8, 512): 574.0,
    ("decode", 32, 512): 869.0,
}
"""Tokens a second on the 27B, by kind, batch and depth."""
LLAMA_CPP_NOTE = (
    f"{MARK} Quoted from an earlier measurement on {CARD}, not from this run: llama.cpp commit `f5e6915c2` (in the "
    "`llama-cpp-python` 0.3.38 source package), CUDA build for sm_90, flash attention, F16 KV, on random weights with "
    "the official recipe's bits for each role, which ggml's blocks make about 3% larger. Each figure is the best over "
    "the Q4_0/Q5_0 and Q4_K/Q5_K mixes and micro-batches of 512 to 4,096. Commands: `llama-bench -fa 1 -n 128`, the "
    "same with `-d 32768`, `llama-bench -fa 1 -p 8192 -b 4096 -ub 2048`, and "
    "`llama-batched-bench -npp 512 -ntg 128 -npl 8` and `-npl 32`."
)
PROMPT_TOKENS = 8192
"""The prompt of every quoted prefill."""
OTHER_MODELS = {
    ("mixture", "decode", 1): 223.0,
    ("mixture", "decode", 8): 986.0,
    ("mixture", "prefill", 1): 12_014.0,
    ("gguf", "decode", 1): 80.4,
}
"""llama.cpp's tokens a second, by section, kind and batch."""
OTHER_MODELS_NOTE = (
    f"{MARK} Quoted from an earlier measurement on {CARD}, not from this run: llama.cpp commit `f5e6915c2` with the "
    "commands and settings given for the 27B. The 35B-A3B was in Q4_0/Q5_0 blocks, with micro-batches of 4,096. One "
    "sequence decoded from an empty context."
)
SERVER_NOTE = (
    f"{MARK} Quoted from an earlier measurement on {CARD}, not from this run: `llama-bench` on an empty context for "
    "one stream, and `llama-batched-bench` for the others."
)

KERNELS = {
    "prefill attention": ("cuDNN", 1.25e-3),
    "decode attention": ("best library kernel", 0.205e-3),
    "prefill delta": ("flash-linear-attention 0.6.2", 0.92e-3),
}
"""Seconds for one layer of the 27B."""
KERNELS_NOTE = f"{MARK} Quoted from an earlier measurement on {CARD}, not from this run."
