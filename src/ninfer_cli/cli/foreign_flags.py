"""NInfer's flags that have no function here: those that are harmless to ignore, and those that must be refused."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Foreign:
    missing: str | None
    """The feature that the flag needs. None if it only tunes NInfer's internals."""
    takes_value: bool
    neutral: str | None = None
    """The value that asks for what happens anyway."""


_TUNING = None
_TABLE: tuple[tuple[str | None, str], ...] = (
    # "name" is a switch, "name=" takes a value, and "name=x" asks for nothing new when that value is x.
    (_TUNING, "prefill-cublas prefill-cublas-projections prefill-a8 gumbel-sampling invariant-attention"),
    (_TUNING, "wddm-evictable-budget cuda-backend= embedding-residency= gpu-clock-floor= log-colours="),
    (_TUNING, "ngram-min-match= mtp-attention-window= nvfp4-w4a16 fast-prefill-kernel"),
    ("speculative decoding", "spec=none draft-tokens= lm-head-draft full-draft-head draft-model="),
    ("speculative decoding", "ngram-draft-tokens=0 lookup-ngram=0"),
    ("structured output", "json json-schema="),
    ("image and video input", "vision vision-cpu vision-residency= vision-offload= vision-max-merged="),
    ("running on several GPUs", "devices= stage-layers="),
    ("RoPE scaling", "rope-yarn rope-yarn-factor=1 rope-scaling-factor=1 rope-scaling-original-context="),
    ("a change of precision while loading", "embedding-q4 embedding-q6 lm-head-q4 lm-head-q6 mtp-experts-q4"),
    ("computing at a lower precision", "gdn-state-fp16 mlp-a8-decode nvfp4-w4a8-int"),
    ("separate sampling after thinking", "post-thinking post-thinking-temperature= post-thinking-top-p="),
    ("separate sampling after thinking", "post-thinking-top-k= post-thinking-sampler="),
)
_FAMILIES = {
    "expert-": "placing experts",
    "tensor-": "running on several GPUs",
    "lora": "LoRA",
    "control-vector": "steering by control vectors",
    "reasoning-loop": "detecting loops in reasoning",
}
"""Refused by the start of their names."""

FLAGS = {
    name: Foreign(missing, bool(equals), neutral or None)
    for missing, row in _TABLE
    for name, equals, neutral in (entry.partition("=") for entry in row.split())
}


def missing_family(name: str) -> str | None:
    """The missing feature of a flag that is known only by its family."""
    return next((missing for start, missing in _FAMILIES.items() if name.startswith(start)), None)
