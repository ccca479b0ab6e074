"""The Markdown for models with weights in host memory."""

from benchmarks.harness import MODEL, Document
from benchmarks.offload import CASES
from benchmarks.rates import speed
from benchmarks.results import Results
from benchmarks.tables import sources, table
from ninfer_cli.base.memory import GIB

HEADER = ["Model", "Free, GiB", "On the GPU", "Hit rate", "Decode, tok/s", "Link's bound", "Prefill of 8,192, tok/s"]


def offload_table(results: Results) -> list[str]:
    names = [name for case in CASES if (name := f"offload-{case}") in results.sections]
    if not names:
        return []
    sections = [results.sections[name] for name in names]
    link = min(section["link_bytes_per_second"] for section in sections) / 1e9
    notes = [
        "Another allocation takes the rest of the card. The link's bound counts only the bytes that a step brings "
        f"from the host, at the copy engine's measured rate of {link:.1f} GB/s or more."
    ]
    if skewed := results.sections.get("offload-skewed"):
        step, resident = skewed["step_seconds"], skewed["resident_step_seconds"]
        share = _link_seconds(skewed) / (step - resident)
        notes.append(
            f"The skewed model's step takes {step * 1e3:.2f} ms, and {resident * 1e3:.2f} ms with all weights on the "
            f"GPU. The difference is its misses at {share:.0%} of that rate."
        )
    if start := results.sections.get("offload-start"):
        notes.append(
            f"With about {start['free_gib']} GiB free, the 35B-A3B's first token comes {start['seconds']:.1f} s after "
            "the command, once kernels and file are cached."
        )
    return [table(HEADER, map(_row, sections)), " ".join(notes), *sources(results, *names, "offload-start")]


def _row(section: Document) -> list[str]:
    offloaded, hit_rate = section["offloaded"], section["hit_rate"]
    rates = {rate["kind"]: speed(rate["tokens_per_second"]) for rate in section["rates"]}
    if offloaded["experts"]:
        held = f"{offloaded['cached_experts'] / offloaded['experts']:.0%} of the experts"
    else:
        held = f"all but {offloaded['streamed'] / GIB:.1f} GiB"
    return [
        ("27B" if section["model"] == MODEL else "35B-A3B") + (", skewed" if section["favoured"] else ""),
        f"{section['free_gib']}",
        held,
        "-" if hit_rate is None else f"{hit_rate:.1%}",
        rates["decode"],
        speed(1 / seconds) if (seconds := _link_seconds(section)) else "-",
        rates.get("prefill", "-"),
    ]


def _link_seconds(section: Document) -> float:
    offloaded, hit_rate = section["offloaded"], section["hit_rate"]
    missed = 0 if hit_rate is None else (1 - hit_rate) * offloaded["token_experts"]
    return (offloaded["streamed"] + missed) / section["link_bytes_per_second"]
