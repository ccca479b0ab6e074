"""The Markdown for the sections that time parts of the TTFT: the vision tower and the disk tier."""

from benchmarks.results import Results
from benchmarks.tables import sources, table
from ninfer_cli.base.memory import GIB


def vision_table(results: Results) -> list[str]:
    if not (section := results.sections.get("vision")):
        return []
    side = f"{section['side_pixels']:,}"
    rows = [
        [f"`{tower['residency']}`", f"{tower['seconds'] * 1e3:.1f}", f"{tower['held_bytes'] / GIB:.2f}"]
        for tower in section["towers"]
    ]
    header = ["`--vision-residency`", f"A {side} x {side} image, ms", "GPU memory kept, GiB"]
    return [table(header, rows), *sources(results, "vision")]


def disk_table(results: Results) -> list[str]:
    if not (section := results.sections.get("disk")):
        return []
    prefill = section["first_tokens"]["prefill"]["seconds"]
    rows = [
        [source, f"{run['seconds']:.2f}", f"{prefill / run['seconds']:.1f}x", f"{run['bytes_from_disk'] / GIB:.2f}"]
        for source, run in section["first_tokens"].items()
    ]
    header = [f"{section['prompt_tokens']:,} tokens from", "First token, s", "Speed-up", "Read from the disk, GiB"]
    note = f"The answers are {'the same' if section['same_answer'] else 'NOT the same'}."
    return [table(header, rows), note, *sources(results, "disk")]
