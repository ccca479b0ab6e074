"""NInfer's flags that have no function here: those that are harmless to ignore, and those that must be refused."""

from collections.abc import Iterable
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
    (_TUNING, "prefill-cublas prefill-cublas-projections gumbel-sampling invariant-attention"),
    (_TUNING, "wddm-evictable-budget cuda-backend= embedding-residency= gpu-clock-floor= log-colours="),
    (_TUNING, "mtp-attention-window= nvfp4-w4a16 fast-prefill-kernel"),
    ("loading a drafter from a file of its own", "draft-model="),
    ("RoPE scaling other than YaRN", "rope-scaling-factor=1 rope-scaling-original-context="),
    ("computing at a lower precision", "nvfp4-w4a8-int"),
    ("separate sampling after thinking", "post-thinking post-thinking-temperature= post-thinking-top-p="),
    ("separate sampling after thinking", "post-thinking-top-k= post-thinking-sampler="),
)
_SERVER_TABLE: tuple[tuple[str | None, str], ...] = (
    (_TUNING, "structured-output lenient-assistant-history concurrent-prefill kv-lease-growth"),
    (_TUNING, "use-alt-prefix-caching use-original-prefix-caching device-state-slots= device-snapshot-slots="),
    (_TUNING, "max-private-continuations= max-shared-prefixes= auto-prefix-grid derive-session-keys"),
    (_TUNING, "auto-long-anchors long-anchor-spacing= max-long-anchors-per-continuation= branch-anchors"),
    (_TUNING, "endpoint-anchors max-cache-markers-per-request= recency-eviction value-aware-demote"),
    (_TUNING, "thorough-admission-search release-diverged-checkpoints context-cost-presets= context-cache-policy="),
    (_TUNING, "cache-taps-per-request= cache-tap-ladder= cache-tap-min-gap= cuda-graph-allowance-mib="),
    (_TUNING, "recover-invariant-failures log-stats-interval-ms= log-stats-panel= request-log-max-mib="),
    (_TUNING, "request-log-keep= response-store-max-records= response-store-max-mib="),
    (_TUNING, "ngram-archive-mib= ngram-session-mib= ngram-native-sessions"),
    (_TUNING, "media-cache-mib= media-live-mib= media-preprocess-threads="),
    (_TUNING, "disk-kv-directstorage"),
    ("a cache in one file (--disk-kv-path keeps it in a folder)", "prefix-cache-file="),
    ("saving slots by name (--disk-kv-path saves every conversation)", "slot-save-path= auto-save-evicted"),
    ("the router for several models", "models-dir= models-preset= models-max=1 models-autoload unload-idle-seconds=0"),
    ("suspending a model", "model-suspend sleep-idle-seconds=0 auto-resume"),
    ("prompt grafts", "graft= default-graft="),
    ("a second port", "stats-port="),
    ("a proxy for MCP", "webui-mcp-proxy"),
    ("leaving a response format unenforced", "unconstrained-response-format"),
    ("a choice of words at the thinking budget", "thinking-budget-message="),
)
_FAMILIES = {
    "expert-": "placing experts",
    "tensor-": "tensor parallelism",
    "suspend-": "suspending a model",
    "lora": "LoRA",
    "control-vector": "steering by control vectors",
    "reasoning-loop": "detecting loops in reasoning",
}
"""Refused by the start of their names."""


def _by_name(table: Iterable[tuple[str | None, str]]) -> dict[str, Foreign]:
    return {
        name: Foreign(missing, bool(equals), neutral or None)
        for missing, row in table
        for name, equals, neutral in (entry.partition("=") for entry in row.split())
    }


FLAGS = _by_name(_TABLE)
SERVER_FLAGS = FLAGS | _by_name(_SERVER_TABLE)


def missing_family(name: str) -> str | None:
    """The missing feature of a flag that is known only by its family."""
    return next((missing for start, missing in _FAMILIES.items() if name.startswith(start)), None)
