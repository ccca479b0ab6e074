"""`python -m benchmarks`."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Harness
from benchmarks.measure import GROUPS, SECTIONS, measure
from benchmarks.render import render
from ninfer_cli.base.errors import NinferError

ROOT = Path(__file__).parent.parent


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if bool(options.llama_bench) != bool(options.gguf):
        parser.error("--llama-bench and --gguf go together")
    files = {"llama": options.gguf, "copies": options.smollm2}
    names = options.only.split(",") if options.only else [name for name in SECTIONS if files.get(name, True)]
    names = [section for name in names for section in GROUPS.get(name, [name])]
    if unknown := [name for name in names if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join([*SECTIONS, *GROUPS])}")
    if "llama" in names and not options.gguf:
        parser.error("the section llama needs --llama-bench and --gguf")
    if "copies" in names and not (options.smollm2 and options.smollm2.is_file()):
        parser.error("the section copies needs --smollm2 with the path of a .ninfer file")

    failed = []
    try:
        if options.step != "render":
            with tempfile.TemporaryDirectory(prefix="ninfer-benchmarks-", dir=options.folder) as folder:
                harness = Harness(Path(folder), options.timeout, options.llama_bench, options.gguf, options.smollm2)
                failed = measure(harness, names, options.results)
        if options.step != "measure":
            render(options.results, options.page)
    except (NinferError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if failed:
        print(f"error: measure these again with --only {','.join(failed)}", file=sys.stderr)
    return int(bool(failed))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Regenerate the figures of the docs.")
    add = parser.add_argument
    add("step", nargs="?", choices=("measure", "render"), help="measure needs the GPU; by default both run")
    add("--only", metavar="NAME,...", help=f"sections to measure, in this order: {', '.join([*SECTIONS, *GROUPS])}")
    add("--results", type=Path, default=ROOT / "benchmarks/results.json", help="the file that sections merge into")
    add("--page", type=Path, default=ROOT / "docs/performance.md", help="the page with the markers")
    add("--folder", type=Path, help="where sections may put up to 38 GB of models for a while")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for each command (default: %(default)s)")
    add("--llama-bench", type=Path, metavar="PROGRAM", help="llama.cpp's benchmark")
    add("--gguf", type=Path, metavar="FILE", help="the 27B for it")
    add("--smollm2", type=Path, metavar="FILE", help="SmolLM2's real weights, for the section copies")
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
