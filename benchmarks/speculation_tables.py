"""The Markdown for the sections `speculation` and `copies`."""

from benchmarks.harness import Document
from benchmarks.rates import speed
from benchmarks.results import Results
from benchmarks.tables import sources, table

NAMES = {"mtp": "MTP", "dflash2": "DFlash2"}


def rounds_table(results: Results) -> list[str]:
    if not (section := results.sections.get("speculation")):
        return []
    header = ["A whole round", "ms", "Plain step, ms", "Plain steps", "Accepted", "Projection, tok/s"]
    note = (
        "The round's cost is the measurement, with copies off. Random weights accept almost nothing. The last column "
        "is not measured: it assumes the tokens a round that NInfer publishes for the real weights."
    )
    return [table(header, map(_round_row, section["rounds"])), note, *sources(results, "speculation")]


def _round_row(cost: Document) -> list[str]:
    sequences, ahead = f"{cost['batch']} sequence{'s' * (cost['batch'] > 1)}", cost["projection"]
    return [
        f"{NAMES[cost['drafter']]}, {cost['drafts']} drafts, {sequences} after {cost['depth']:,} tokens",
        f"{cost['seconds'] * 1e3:.2f}",
        f"{cost['plain_seconds'] * 1e3:.2f}",
        f"{cost['plain_steps']:.2f}",
        f"{cost['accepted_per_round']:.2f} of {cost['drafted_per_round']:.1f}",
        f"{speed(ahead['tokens_per_second'])} at {ahead['assumed_tokens_per_round']:g} a round" if ahead else "-",
    ]


def ngram_table(results: Results) -> list[str]:
    if not (section := results.sections.get("copies")):
        return []
    header = ["Greedy decode, tok/s", "Tokens", "Plain", "`--spec ngram`", "Ratio", "Drafts accepted", "Same text"]
    rows = [
        [
            f"{prompt['title']}, presence penalty {prompt['presence_penalty']:g}",
            f"{prompt['tokens']:,}",
            speed(prompt["plain"]),
            speed(prompt["ngram"]),
            f"{prompt['ngram'] / prompt['plain']:.2f}x",
            f"{prompt['accepted']:,} of {prompt['drafted']:,}",
            "yes" if prompt["same_text"] else "**no**",
        ]
        for prompt in section["prompts"]
    ]
    note = f"{section['model']}, stored as {section['format']}. Medians of {section['runs']} alternating runs."
    return [table(header, rows), note, *sources(results, "copies")]
