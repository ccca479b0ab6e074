"""The Markdown that goes between markers. A block is empty if its sections have not been measured."""

from collections.abc import Iterable, Sequence
from statistics import median

from benchmarks import baseline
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
        for name, operands in (("single", "bf16"), ("narrow", "FP8"))
        for rate in rates_of(results, name)
        if rate["kind"] == "prefill"
    ]
    return [table(["The 27B", "tok/s"], rows), *sources(results, "narrow")] if rates_of(results, "narrow") else []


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
    rows = [
        [code, *_against_limit(rate)]
        for name, code in codes.items()
        for rate in rates_of(results, name)
        if rate["kind"] == "decode" and not rate["depth"]
    ]
    header = ["Decode", "tok/s", "Of limit"]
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
    return [figures, f"{host} cores.", *sources(results, "start")]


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
        f"- The server is ready {section['ready_seconds']:.1f} s after the command, with {section['slots']} slots.",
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
