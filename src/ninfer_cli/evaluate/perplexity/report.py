"""A perplexity run's table and `report.json`. Both are NInfer's, with lines and keys added."""

import hashlib
import json
import math
from dataclasses import asdict
from typing import Any

import ninfer_cli
from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.evaluate.perplexity.corpus import absolute
from ninfer_cli.evaluate.perplexity.run import Result, ScoredDocument, ScoredWindow
from ninfer_cli.evaluate.perplexity.tally import Tally, exp

SCHEMA_VERSION = 4
"""NInfer's version of the report."""
EXTENSION_VERSION = 1
"""The version of the added keys. Raise it when one changes its meaning or goes away."""
KV_NAMES = {
    "bf16": "bf16",
    "int8": "int8-g64",
    "fp8": "fp8-e4m3-r256",
    "rk8v4": "rotated-k8g64-v4g32",
    "rk4v4": "rotated-lloyd4g64-v4g32",
    "rk2v4-e8": "rotated-k2e8g64-v4g32",
    "nvfp4": "nvfp4",
    "k8v4": "k8v4",
}
SIGNATURE_DIGITS = 16
NAME_WIDTH = 24
COLUMN_WIDTH = 16


def signature(artifact: Artifact) -> str:
    """Tells apart builds of a model that differ in the shapes or formats of their tensors."""
    tensors = sorted((id, tensor.shape, tensor.format) for id, tensor in artifact.directory.tensors.items())
    return hashlib.sha256(json.dumps(tensors).encode()).hexdigest()[:SIGNATURE_DIGITS]


def as_text(result: Result, report_path: str | None) -> str:
    """Our added lines stand between the table and the last two, so parsers of NInfer's output still work."""
    task, overall = result.task, result.overall
    windows = f"{task.windowing.context}/{task.windowing.step}" + " (disjoint windows)" * task.windowing.disjoint
    tallies = [*result.domains.items(), ("overall", overall)]
    quoted_path = report_path and report_path.replace("\\", "\\\\").replace('"', '\\"')
    return "\n".join(
        [
            "Perplexity result",
            f"artifact: {task.model.artifact.name}",
            f"kv: {KV_NAMES[task.model.kv_dtype]}, corpus: {task.corpus.id} / {task.corpus.mode}, "
            f"context/stride: {windows}",
            "",
            _row("domain", "tokens", "mean_nll", "ppl"),
            *(_row(name, each.nll.count, f"{each.nll.mean:.6f}", f"{each.perplexity:.6f}") for name, each in tallies),
            "",
            f"standard error: {overall.perplexity * overall.nll.standard_error:.6f}",
            *_comparison_lines(result),
            f"score rate: {overall.nll.count / result.score_seconds:.1f} tok/s",
            *([f'report: "{quoted_path}"'] if quoted_path else []),
        ]
    )


def as_json(result: Result, read_seconds: float, total_seconds: float) -> str:
    task, options = result.task, result.options
    windowing = task.windowing
    input_tokens = sum(window.end - window.begin for document in task.documents for window in document.windows)
    report = {
        "schema_version": SCHEMA_VERSION,
        "producer": {"name": "ninfer-cli", "version": ninfer_cli.__version__, "extension_version": EXTENSION_VERSION},
        "metric": {"name": "fixed-window truncated-context causal perplexity", "log_base": "natural"},
        "artifact": _artifact(task.model.artifact),
        "corpus": {
            "id": task.corpus.id,
            "mode": task.corpus.mode,
            "source": str(task.corpus.source),
            "stream_count": len(task.documents),
        },
        "execution": {
            "purpose": "causal_scoring",
            "device": options.placement.gpus[0],
            "context_tokens": windowing.context,
            "stride_tokens": windowing.step,
            "windows": "disjoint" if windowing.disjoint else "sliding",
            **{name: value for name, value in asdict(options.numerics).items() if name != "mtp_experts_q4"},
            "kv_dtype": KV_NAMES[task.model.kv_dtype],
            "rope_scaling_factor": 1.0,
            "rope_scaling_original_context": 0,
            "fast_prefill_kernel": False,
            "prefill_chunk_tokens": result.prefill_chunk,
            "score_tile_tokens": result.score_rows,
            "processor": result.processor,
            "bos_token_id": task.bos_id,
            "kv_storage": result.kv_storage,
        },
        "timing": {
            "load_seconds": result.load_seconds,
            "read_and_tokenize_seconds": read_seconds,
            "score_seconds": result.score_seconds,
            "total_seconds": total_seconds,
            "scored_tokens_per_second": result.overall.nll.count / result.score_seconds,
            "input_tokens_per_second": input_tokens / result.score_seconds,
        },
        "streams": [_document(document) for document in result.documents],
        "domains": [{"domain": domain, **_metrics(tally)} for domain, tally in result.domains.items()],
        "overall": _metrics(result.overall),
    }
    if task.baseline:
        report["against"] = {**_artifact(task.baseline.artifact), "kv_dtype": KV_NAMES[task.baseline.kv_dtype]}
    return json.dumps(report, indent=2, allow_nan=False) + "\n"


def _row(name: str, *cells: object) -> str:
    """NInfer's columns have fixed widths: a long name shifts only its own row."""
    return name.ljust(NAME_WIDTH) + "".join(f" {cell}".rjust(COLUMN_WIDTH) for cell in cells)


def _comparison_lines(result: Result) -> list[str]:
    baseline, tally = result.task.baseline, result.overall
    if baseline is None:
        return []
    ratio = exp(tally.extra_nll.mean)
    return [
        f"against: {baseline.artifact.path.name} with {KV_NAMES[baseline.kv_dtype]} KV, "
        f"which scores {exp(tally.baseline_nll.mean):.6f}",
        f"change: {ratio - 1:+.4%} +/- {ratio * tally.extra_nll.standard_error:.4%}",
        f"kl divergence: {tally.divergence.mean:.6f} +/- {tally.divergence.standard_error:.6f}",
        f"same top token: {tally.same_best.mean:.2%} +/- {tally.same_best.standard_error:.2%}",
    ]


def _artifact(artifact: Artifact) -> dict[str, Any]:
    return {
        "path": str(absolute(artifact.path)),
        "architecture": artifact.config()["architectures"][0],
        "name": artifact.name,
        "prefill_signature": signature(artifact),
        "formats": sorted({tensor.format for tensor in artifact.directory.tensors.values()}),
    }


def _document(scored: ScoredDocument) -> dict[str, Any]:
    source, tokens, tally = scored.document.source, len(scored.document.token_ids), scored.tally
    return {
        "id": source.id,
        "domain": source.domain,
        "path": str(source.path),
        "text_sha256": hashlib.sha256(source.text.encode()).hexdigest(),
        "input_tokens": tokens,
        "unscored_tokens": tokens - tally.nll.count,
        "seconds": scored.seconds,
        **_metrics(tally),
        "windows": [_window(index, window) for index, window in enumerate(scored.windows)],
    }


def _window(index: int, scored: ScoredWindow) -> dict[str, Any]:
    window = scored.window
    return {
        "index": index,
        "input_begin": window.begin,
        "input_end": window.end,
        "target_begin": window.target_begin,
        "target_end": window.end,
        "first_target": window.target_begin - window.begin,
        "seconds": scored.seconds,
        **_metrics(scored.tally),
    }


def _metrics(tally: Tally) -> dict[str, Any]:
    metrics = _finite(
        scored_tokens=tally.nll.count,
        total_nll=tally.nll.total,
        mean_nll=tally.nll.mean,
        perplexity=tally.perplexity,
        mean_nll_standard_error=tally.nll.standard_error,
        perplexity_standard_error=tally.perplexity * tally.nll.standard_error,
    )
    if tally.baseline_nll.count:
        metrics["against"] = _finite(
            baseline_mean_nll=tally.baseline_nll.mean,
            baseline_perplexity=exp(tally.baseline_nll.mean),
            extra_nll=tally.extra_nll.mean,
            extra_nll_standard_error=tally.extra_nll.standard_error,
            kl_divergence=tally.divergence.mean,
            kl_divergence_standard_error=tally.divergence.standard_error,
            same_top_token=tally.same_best.mean,
        )
    return metrics


def _finite(**metrics: float) -> dict[str, Any]:
    """JSON has no NaN and no infinity."""
    return {key: value if math.isfinite(value) else None for key, value in metrics.items()}
