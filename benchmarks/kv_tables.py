"""The Markdown for the section `kv` and the group `fit`."""

from benchmarks.harness import Document
from benchmarks.rates import speed
from benchmarks.results import Results
from benchmarks.tables import sources, table
from ninfer_cli.base.memory import GIB

KV_PERPLEXITY: dict[str, float] = {
    "int8": 0.0002,
    "fp8": 0.0013,
    "rk8v4": 0.0095,
    "k8v4": 0.0065,
    "nvfp4": 0.0537,
    "rk4v4": 0.0644,
    "rk2v4-e8": 8.1007,
}
"""The relative change of perplexity against bf16. It takes real weights, so it is measured separately."""
KV_PERPLEXITY_NOTE = (
    "The perplexity is that of SmolLM2, which loses far more than a large model: see [the KV cache](kv-cache.md)."
)
FITS = "fit-16", "fit-24"


def formats_table(results: Results) -> list[str]:
    if not (section := results.sections.get("kv")):
        return []
    header = ["`--kv-dtype`", "Bytes a token, 27B", "Perplexity", f"Decode after {section['depth']:,} tokens, tok/s"]
    figures = table([*header, "Limit", "Of limit"], map(_format_row, section["formats"]))
    return [figures, KV_PERPLEXITY_NOTE, *sources(results, "kv")]


def _format_row(format: Document) -> list[str]:
    change, rate = KV_PERPLEXITY.get(format["kv_dtype"]), format["tokens_per_second"]
    return [
        f"`{format['kv_dtype']}`",
        f"{format['token_bytes']:,}",
        "-" if change is None else f"{change:+.2%}",
        speed(rate),
        speed(format["limit"]),
        f"{rate / format['limit']:.0%}",
    ]


def fit_table(results: Results) -> list[str]:
    if not (rows := [_fit_row(results.sections[name]) for name in FITS if name in results.sections]):
        return []
    header = ["The 27B with", "Free, GiB", "Held, GiB", "Prompt", "Prefill chunk", "Prefill, tok/s", "Decode, tok/s"]
    note = "Another allocation takes the rest of the card, so the sizes hold for a small card, and the rates do not."
    return [table(header, rows), note, *sources(results, *FITS)]


def _fit_row(section: Document) -> list[str]:
    return [
        f"`{section['flags']}`",
        *(f"{section[size] / GIB:.2f}" for size in ("free_bytes", "held_bytes")),
        *(f"{section[count]:,}" for count in ("prompt_tokens", "prefill_chunk")),
        *(speed(rate["tokens_per_second"]) for rate in section["rates"]),
    ]
