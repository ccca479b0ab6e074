"""The operations of one layer of the 27B at which our kernels and the libraries' are compared."""

from ninfer_cli.artifact.synthetic import config_27b

PROMPT_TOKENS = 8192
CONTEXT = 131_072
CONFIG = config_27b()
MLP_MATRICES = {
    "gate and up": (2 * CONFIG["intermediate_size"], CONFIG["hidden_size"]),
    "down": (CONFIG["hidden_size"], CONFIG["intermediate_size"]),
}
"""Rows and columns."""
TITLES = {
    "prefill attention": f"Causal attention over {PROMPT_TOKENS:,} tokens",
    "decode attention": f"Attention for one token over {CONTEXT:,}",
    "prefill delta": f"Gated DeltaNet over {PROMPT_TOKENS:,} tokens",
    **{
        f"{kind} {name}": f"MLP {name} ({rows:,} x {columns:,}), {tokens}"
        for kind, tokens in (("prefill", f"{PROMPT_TOKENS:,} tokens"), ("decode", "one token"))
        for name, (rows, columns) in MLP_MATRICES.items()
    },
}
