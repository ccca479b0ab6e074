"""What only NInfer's command lines need: its aliases of our flags, and the flags that are ignored or refused here."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

import typer

from ninfer_cli.cli.terminal.console import log

COMMAND_ALIASES = {"generate": "run", "calibrate-device-profile": "calibrate"}
WITH_USAGE_CODE = ("calibrate",)
"""Bad usage of these commands has an exit code of its own."""
MAX_NGRAM_DRAFTS = 63
DEFAULT_HOST_KV_MIB = 8192
DEFAULT_HOST_STATE_SLOTS = 8
STATE_SLOT_MIB = 147
"""NInfer counts its host cache in recurrent states, which have this size on a 27B."""
IGNORED_VARIABLES = {
    "NINFER_FALLBACK": "the context is fitted to the free memory, unless NINFER_CONTEXT fixes it",
    "NINFER_SERVER": "this program is the server",
    **dict.fromkeys(("NINFER_GRAFTS", "NINFER_GRAFT_DIR"), "this version loads no grafts"),
}


@dataclass(frozen=True)
class VisionAliases:
    vision_cpu: Annotated[bool, typer.Option("--vision-cpu/--no-vision-cpu", hidden=True)] = False
    vision_offload: Annotated[Literal["on", "off"] | None, typer.Option("--vision-offload", hidden=True)] = None

    def applied(self, vision: bool, residency: str | None) -> tuple[bool, str | None]:
        """Return the values of `--vision` and `--vision-residency` that these flags stand for."""
        if self.vision_cpu:
            return True, "cpu"
        return vision, {"on": "overlay", "off": "resident", None: residency}[self.vision_offload]


@dataclass(frozen=True)
class NgramAliases:
    lookup_ngram: Annotated[int, typer.Option("--lookup-ngram", min=0, hidden=True)] = 0

    def applied(
        self, spec: str | None, drafts: int | None, match: int | None
    ) -> tuple[str | None, int | None, int | None]:
        """Return `--spec`, `--ngram-draft-tokens` and `--ngram-min-match`, with NInfer's longer drafts cut to ours."""
        from ninfer_cli.engine.spec.config import MAX_MATCH, MIN_MATCH
        from ninfer_cli.ops.batch import MAX_DRAFTS

        if self.lookup_ngram:
            spec, drafts = "ngram" if spec in (None, "none") else spec, drafts or None
            match = min(max(self.lookup_ngram, MIN_MATCH), MAX_MATCH) if match is None else match
            log.info("--lookup-ngram is served by n-gram drafting, as --spec %s --ngram-min-match %d", spec, match)
        if spec != "none" and drafts is not None and MAX_DRAFTS < drafts <= MAX_NGRAM_DRAFTS:
            log.info("--ngram-draft-tokens %d is lowered to %d, the longest draft here", drafts, MAX_DRAFTS)
            drafts = MAX_DRAFTS
        return spec, drafts, match


@dataclass(frozen=True)
class HostCacheAliases:
    host_kv_mib: Annotated[int | None, typer.Option(min=0, hidden=True)] = None
    host_state_slots: Annotated[int | None, typer.Option(min=0, hidden=True)] = None

    def applied(self, host_cache_mib: int | None) -> int | None:
        """Return the value of `--host-cache-mib` that these flags stand for."""
        kv_mib, states = self.host_kv_mib, self.host_state_slots
        if kv_mib is None and states is None:
            return host_cache_mib
        states = DEFAULT_HOST_STATE_SLOTS if states is None else states
        return (DEFAULT_HOST_KV_MIB if kv_mib is None else kv_mib) + states * STATE_SLOT_MIB


def note_ignored_variables() -> None:
    for name in filter(os.environ.get, IGNORED_VARIABLES):
        log.info("%s has no effect: %s", name, IGNORED_VARIABLES[name])


@dataclass(frozen=True)
class Foreign:
    """A flag of NInfer's that has no function here."""

    missing: str | None
    """The feature that the flag needs, for which it is refused. None if it only tunes NInfer, and is ignored."""
    takes_value: bool
    neutral: str | None = None
    """The value that asks for what happens anyway."""


_TUNING = None
_TABLE: tuple[tuple[str | None, str], ...] = (
    # "name" is a switch, "name=" takes a value, and "name=x" asks for nothing new when that value is x.
    (_TUNING, "prefill-cublas prefill-cublas-projections gumbel-sampling invariant-attention"),
    (_TUNING, "wddm-evictable-budget cuda-backend= embedding-residency= gpu-clock-floor= log-colours="),
    (_TUNING, "mtp-attention-window= nvfp4-w4a16 fast-prefill-kernel"),
    (_TUNING, "expert-dma-share= expert-cpu-threads= expert-profile= expert-misses= expert-prefill-buffers="),
    (_TUNING, "expert-cache-adaptive"),
    ("reading experts from disk", "expert-mirror= expert-direct=off"),
    ("recording the routing", "expert-profile-out="),
    ("skipping experts", "expert-tail-skip="),
    ("loading a drafter from a file of its own", "draft-model="),
    ("RoPE scaling other than YaRN", "rope-scaling-factor=1 rope-scaling-original-context="),
    ("computing at a lower precision", "nvfp4-w4a8-int"),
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
    ("suspending a model", "model-suspend sleep-idle-seconds=0 auto-resume"),
    ("prompt grafts", "graft= default-graft="),
    ("a second port", "stats-port="),
    ("a proxy for MCP", "webui-mcp-proxy"),
    ("leaving a response format unenforced", "unconstrained-response-format"),
)
_FAMILIES = {
    "tensor-": "tensor parallelism",
    "suspend-": "suspending a model",
    "lora": "LoRA",
    "control-vector": "steering by control vectors",
}
"""Maps a prefix of refused flags to the feature that they need."""


def _by_name(table: Iterable[tuple[str | None, str]]) -> dict[str, Foreign]:
    return {
        name: Foreign(missing, bool(equals), neutral or None)
        for missing, row in table
        for name, equals, neutral in (entry.partition("=") for entry in row.split())
    }


FLAGS = _by_name(_TABLE)
SERVER_FLAGS = FLAGS | _by_name(_SERVER_TABLE)


def missing_family(name: str) -> str | None:
    return next((missing for start, missing in _FAMILIES.items() if name.startswith(start)), None)
