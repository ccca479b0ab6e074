"""The Markdown that goes between markers. A block is empty if its sections have not been measured."""

from collections.abc import Iterable, Sequence
from statistics import median

from benchmarks import baseline
from benchmarks.baseline import MARK, OTHER_MODELS, OTHER_MODELS_NOTE
from benchmarks.harness import Document
from benchmarks.layer import TITLES
from benchmarks.rates import case_of, headlines, rates_of, speed, title_of
from benchmarks.results import Results
from ninfer_cli.base.memory import GIB


def speed_table(results: Results) -> list[str]:
    if not (lines := headlines(results)):
        return []
    rows = [
        [line.title, speed(line.ours), speed(line.limit), f"{line.ours / line.limit:.0%}", line.peer_text, ratio]
        for line in lines
        for ratio in [f"{line.ours / line.peer:.2f}x"]
    ]
    figures = table(["tok/s", "ninfer", "Limit", "Of limit", "llama.cpp", "Ratio"], rows)
    ceilings = (results.sections.get("single") or results.sections["batches"])["ceilings"]
    limits = (
        f"The limits follow from this card's measured {ceilings['read_bytes_per_second'] / 1e9:,.0f} GB/s of reads "
        f"and {ceilings['bf16_flops'] / 1e12:,.0f} TFLOP/s in bf16."
    )
    notes = [baseline.LLAMA_CPP_NOTE] if any(line.peer_is_quoted for line in lines) else []
    return [figures, limits, *sources(results, "single", "batches", "llama"), *notes]


def profile_table(results: Results) -> list[str]:
    calibrated = {case_of(rate): rate["tokens_per_second"] for rate in rates_of(results, "single", "batches")}
    rows = [
        [title_of(rate), speed(off), speed(auto), f"{auto / off - 1:+.1%}"]
        for rate in rates_of(results, "defaults", "batch-defaults")
        if (auto := calibrated.get(case_of(rate))) and (off := rate["tokens_per_second"])
    ]
    header = ["tok/s", "`--device-profile off`", "`auto`", "Gain"]
    return [table(header, rows), *sources(results, "defaults", "batch-defaults")] if rows else []


def a8_table(results: Results) -> list[str]:
    rows = [
        [f"{title_of(rate)}, {operands}", speed(rate["tokens_per_second"])]
        for name, operands in (("single", "bf16"), ("a8", "FP8"))
        for rate in rates_of(results, name)
        if rate["kind"] == "prefill"
    ]
    return [table(["The 27B", "tok/s"], rows), *sources(results, "a8")] if rates_of(results, "a8") else []


def prompt_lengths_table(results: Results) -> list[str]:
    codes = {"widths": "The card's own tier", "widths86": "Tier 86", "widths86-a8": "Tier 86, `--mlp-a8-decode`"}
    columns = {title: rates for name, title in codes.items() if (rates := rates_of(results, name))}

    def pair(rates: Sequence[Document]) -> str:
        return " / ".join(f"{1e3 * rate['tokens'] / rate['tokens_per_second']:.1f}" for rate in rates)

    if not columns:
        return []
    first = next(iter(columns.values()))
    rows = [
        [
            f"{first[at]['tokens']:,} / {first[at + 1]['tokens']:,}",
            *(pair(rates[at : at + 2]) for rates in columns.values()),
        ]
        for at in range(0, len(first), 2)
    ]
    return [table(["A prompt of so many tokens, ms", *columns], rows), *sources(results, *codes)]


def tiers_table(results: Results) -> list[str]:
    codes = {"single": "The card's own tier", "tier86": "Tier 86", "tier75": "Tier 75, not calibrated"}
    codes |= {f"tier{tier}-prefill": f"Tier {tier}, not calibrated" for tier in (86, 75)}
    rows = [
        [code, title_of(rate), *_against_limit(rate)]
        for name, code in codes.items()
        for rate in rates_of(results, name)
        if name.endswith("prefill") or (rate["kind"] == "decode" and not rate["depth"])
    ]
    header = ["Code", "Case", "tok/s", "Of limit"]
    return [table(header, rows), *sources(results, *codes)] if rows else []


def scoring_table(results: Results) -> list[str]:
    if not (rates := rates_of(results, "scoring")):
        return []
    prefill, _ = rates
    rows = [
        [title_of(rate), *_against_limit(rate), f"{rate['tokens_per_second'] / prefill['tokens_per_second']:.0%}"]
        for rate in rates
    ]
    return [table(["With int8 KV", "tok/s", "Of limit", "Of prefill"], rows), *sources(results, "scoring")]


def memory_table(results: Results) -> list[str]:
    rows = []
    for name in ("single", "batches"):
        if section := results.sections.get(name):
            parts = [section["memory"][part] for part in ("weights", "kv", "state")]
            sizes = [*parts, section["memory"]["held"] - sum(parts), section["memory"]["held"]]
            rows.append([title_of(section["rates"][-1]), *(f"{size / GIB:.2f}" for size in sizes)])
    header = ["GPU memory, GiB", "Weights", "KV", "State", "Other", "Held"]
    return [table(header, rows), *sources(results, "single", "batches")] if rows else []


def start_table(results: Results) -> list[str]:
    if not (section := results.sections.get("start")):
        return []
    rows = [
        [
            title,
            f"{median(run['seconds'] for run in section[caches]):.1f} s",
            f"{max(run['private_bytes'] for run in section[caches]) / GIB:.2f} GiB",
        ]
        for caches, title in (("warm", "Warm"), ("empty", "Empty"))
    ]
    figures = table(["Kernel cache and user's profile", "Command to first token", "Peak private host memory"], rows)
    host = f"The file has {section['file_bytes'] / 1e9:.1f} GB and was just written; the host has {section['cores']}"
    server = (
        f"With warm caches, a server with {section['slots']} slots is ready after {section['ready_seconds']:.1f} s."
    )
    return [figures, f"{host} cores. {server}", *sources(results, "start")]


def server_table(results: Results) -> list[str]:
    if not (section := results.sections.get("server")):
        return []
    direct = {rate["batch"]: rate for rate in section["direct"]}
    rows = [_server_row(decode, direct[decode["streams"]]) for decode in section["decodes"]]
    header = ["Decode, tok/s in all", "Over HTTP", "Of `ninfer bench`", "llama.cpp, without HTTP", "Limit"]
    figures = table([*header, "With prefill", "First token", "Largest gap"], rows)
    cold, turns, long = section["cached_turns"]["cold"], section["cached_turns"]["turns"], section["long_prompt"]
    waits = [turn["first_token_seconds"] for turn in turns]
    facts = [
        f"- A turn on a cached conversation of {cold['cached_tokens'] + cold['new_tokens']:,} tokens in "
        f"{section['cached_turns']['messages']} messages prefills {median(turn['new_tokens'] for turn in turns):,.0f} "
        f"tokens, and gives its first token after {_milliseconds(median(waits))} (the slowest of {len(turns)}: "
        f"{_milliseconds(max(waits))}). Uncached, the conversation takes {cold['first_token_seconds']:.2f} s.",
        f"- While a prompt of {long['prompt']['cached_tokens'] + long['prompt']['new_tokens']:,} tokens is prefilled, "
        f"in {long['prompt']['first_token_seconds']:.2f} s, {long['streams']} running streams go from "
        f"{_speed_if_any(long['tokens_per_second_before'])} to {speed(long['tokens_per_second_during'])} tok/s in all, "
        f"and wait at most {_milliseconds(long['largest_gap_seconds'])} for a token.",
    ]
    return [figures, "\n".join(facts), *sources(results, "server"), baseline.SERVER_NOTE]


def _server_row(decode: Document, direct: Document) -> list[str]:
    streams, rate = decode["streams"], decode["tokens_per_second"]
    peer = baseline.LLAMA_CPP["decode", streams, direct["depth"] if streams > 1 else 0]
    return [
        f"{streams} stream{'s' * (streams > 1)} after {decode['prompt_tokens']:,} tokens",
        _speed_if_any(rate),
        f"{rate / direct['tokens_per_second']:.1%} of {speed(direct['tokens_per_second'])}" if rate else "-",
        f"{speed(peer)} {baseline.MARK}",
        _speed_if_any(direct["limit"]),
        speed(decode["overall_tokens_per_second"]),
        _milliseconds(decode["first_token_seconds"]),
        _milliseconds(decode["largest_gap_seconds"]),
    ]


def _speed_if_any(tokens_per_second: float | None) -> str:
    return "-" if tokens_per_second is None else speed(tokens_per_second)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"


def kernels_table(results: Results) -> list[str]:
    if not (section := results.sections.get("kernels")):
        return []
    libraries, rows, notes = results.sections.get("libraries", {}), [], []
    for operation, title in TITLES.items():
        ours = section["seconds"][operation]
        if timed := libraries.get("seconds", {}).get(operation):
            library, mark = min(timed, key=timed.get), ""
            theirs = timed[library]
        elif operation in baseline.KERNELS:
            (library, theirs), mark = baseline.KERNELS[operation], f" {baseline.MARK}"
            notes = [baseline.KERNELS_NOTE]
        else:
            rows.append([title, f"{ours * 1e3:.3f}", "", "", ""])
            continue
        rows.append([title, f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}{mark}", f"{ours / theirs:.2f}x", library])
    figures = table(["One layer of the 27B", "ninfer, ms", "Library, ms", "Time ratio", "Library"], rows)
    method = (
        "Our time is what a pass saves without the kernels. It includes decoding the quantised weights, and "
        "DeltaNet's convolution. A library's is that of the fastest one installed, called back to back."
    )
    return [figures, method, *sources(results, "kernels", "libraries"), *notes]


def find_breakdown(results: Results, name: str, index: int) -> Document | None:
    return results.sections[name]["breakdowns"][index] if name in results.sections else None


def breakdown_table(results: Results, name: str, index: int) -> list[str]:
    if not (breakdown := find_breakdown(results, name, index)):
        return []

    def times(seconds: float) -> list[str]:
        return [f"{seconds * 1e3:,.3f}", f"{seconds / breakdown['seconds']:.1%}"]

    rows = [[f"`{row['name']}`", str(row["calls"]), *times(row["seconds"]), *_rate(row)] for row in breakdown["rows"]]
    rows.append(["Unexplained", "", *times(breakdown["unexplained_seconds"]), "", ""])
    rows.append(["Whole pass", "", *times(breakdown["seconds"]), "", ""])
    header = [pass_title(breakdown), "Calls", "ms", "Of pass", "Rate", "Of limit"]
    return [table(header, rows), *sources(results, name)]


def pass_title(breakdown: Document) -> str:
    what = "Decode step" if breakdown["kind"] == "decode" else f"Chunk of {breakdown['tokens']:,} tokens"
    what += f" of {breakdown['batch']} sequences" if breakdown["batch"] > 1 else ""
    return what + (f" after {breakdown['context']:,} tokens" if breakdown["context"] else "")


def _rate(row: Document) -> list[str]:
    if row["share_of_limit"] is None:
        return ["", ""]
    work, unit = (row["bytes"] / 1e9, "GB/s") if row["bound"] == "memory" else (row["flops"] / 1e12, "TFLOP/s")
    return [f"{work / row['seconds']:,.0f} {unit}", f"{row['share_of_limit']:.0%}"]


def _against_limit(rate: Document) -> list[str]:
    return [speed(rate["tokens_per_second"]), f"{rate['tokens_per_second'] / rate['limit']:.0%}"]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---|" + "---:|" * (len(header) - 1), *lines[1:]])


def sources(results: Results, *names: str) -> list[str]:
    """The commands, each with its own hardware, since sections may come from different runs."""
    lines = []
    for name in names:
        if section := results.sections.get(name):
            versions = {"PyTorch": section.get("torch"), "commit": section.get("commit")}
            facts = [section["processor"], *(f"{label} {value}" for label, value in versions.items() if value)]
            commands = section.get("commands", [f"python -m benchmarks measure --only {name}"])
            lines += [f"- `{command}` ({', '.join([*facts, section['date']])})" for command in commands]
    return ["\n".join(lines)]


MODEL_TITLES = {
    "mixture": "Qwen3.6-35B-A3B",
    "gguf": "27B as Q4_K and Q5_K",
    "ternary": "Ternary Bonsai 2 27B",
    "ternary-a8": "The same with 8-bit activations",
    "qwen3": "Qwen3-8B as Q4_K",
    "llama31": "Llama-3.1-8B as Q4_K",
    "gemma4": "Gemma 4 31B as Q4_0",
    "gemma4-moe": "Gemma 4 26B-A4B as Q4_0",
    "gpt-oss": "gpt-oss 20B as MXFP4",
    "glm47": "GLM-4.7-Flash as Q4_0",
}


def models_table(results: Results) -> list[str]:
    rows = [_model_row(name, rate) for name in MODEL_TITLES for rate in sorted(rates_of(results, name), key=case_of)]
    if not rows:
        return []
    header = ["tok/s", "ninfer", "Limit", "Of limit", "llama.cpp", "Ratio"]
    return [table(header, rows), *sources(results, *MODEL_TITLES), OTHER_MODELS_NOTE]


def _model_row(name: str, rate: Document) -> list[str]:
    ours, peer = rate["tokens_per_second"], OTHER_MODELS.get((name, rate["kind"], rate["batch"]))
    if rate["kind"] == "prefill" and rate["tokens"] != baseline.PROMPT_TOKENS:
        peer = None
    beside = [f"{speed(peer)} {MARK}", f"{ours / peer:.2f}x"] if peer else ["-", "-"]
    title = f"{MODEL_TITLES[name]}: {title_of(rate).lower()}"
    return [title, speed(ours), speed(rate["limit"]), f"{ours / rate['limit']:.0%}", *beside]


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


DRAFTER_NAMES = {"mtp": "MTP", "dflash2": "DFlash2"}


def rounds_table(results: Results) -> list[str]:
    if not (section := results.sections.get("speculation")):
        return []
    header = ["A whole round", "ms", "Plain step, ms", "Plain steps", "Accepted", "Projection, tok/s"]
    note = (
        "The round's cost is the measurement, with n-gram drafts off. Random weights accept almost nothing. The "
        "last column is not measured: it assumes the tokens a round that NInfer publishes for the real weights."
    )
    return [table(header, map(_round_row, section["rounds"])), note, *sources(results, "speculation")]


def _round_row(cost: Document) -> list[str]:
    sequences, ahead = f"{cost['batch']} sequence{'s' * (cost['batch'] > 1)}", cost["projection"]
    return [
        f"{DRAFTER_NAMES[cost['drafter']]}, {cost['drafts']} drafts, {sequences} after {cost['depth']:,} tokens",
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
