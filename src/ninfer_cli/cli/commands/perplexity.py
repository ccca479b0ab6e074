"""`ninfer perplexity`, which is also `ninfer-perplexity`."""

from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Annotated

import typer

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import replacing
from ninfer_cli.cli.flags import common
from ninfer_cli.cli.flags.common import flag_groups
from ninfer_cli.cli.flags.runtime import CONTEXT_FLAGS, VISION_DETAILS, RuntimeFlags, kv_dtype_option
from ninfer_cli.cli.terminal.console import progress_bars
from ninfer_cli.cli.terminal.help import Heading

WINDOWS = Heading("Windows")
EXAMPLES = """
ninfer perplexity smollm2-135m --text book.txt
ninfer perplexity model-q4.gguf --against model-q8.gguf --text book.txt
"""


@flag_groups(without=("speculation", *CONTEXT_FLAGS, "cuda_graph", "kv_dtype", "vision", *VISION_DETAILS))
def command(
    model: common.Model,
    text: Annotated[Path | None, common.path_option("--text", "FILE", "One text to score; - for stdin.")] = None,
    corpus: Annotated[Path | None, common.path_option("--corpus", "MANIFEST", "A corpus's manifest.")] = None,
    quick: Annotated[bool, typer.Option("--quick/--no-quick", help="Only the corpus's quick documents.")] = False,
    context: Annotated[int, typer.Option(metavar="N", help="Tokens in a window."), WINDOWS] = 4096,
    stride: Annotated[
        int, typer.Option(metavar="N", help="New tokens in each later window; below --context."), WINDOWS
    ] = 2048,
    disjoint: Annotated[
        bool,
        typer.Option("--disjoint/--no-disjoint", help="Back-to-back windows; a partial last one is dropped."),
        WINDOWS,
    ] = False,
    kv_dtype: Annotated[
        str | None, kv_dtype_option("--kv-dtype", "int8 by default, if the model's heads allow it.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A baseline, for KL divergence and top-token agreement.")
    ] = None,
    against_kv_dtype: Annotated[
        str | None, kv_dtype_option("--against-kv-dtype", "The baseline's KV format, if not the model's.")
    ] = None,
    output: Annotated[
        Path | None, common.path_option("--output", "DIR", "A new or empty folder for report.json.")
    ] = None,
    json: Annotated[
        bool, common.switch("json", "Print the report instead of a table. Only --output then saves it.")
    ] = False,
    runtime_flags: RuntimeFlags = RuntimeFlags(),
    config: common.Config = None,
    log_level: common.LogLevel = "info",
) -> None:
    """Measure perplexity on a text or a corpus, and what a quantisation costs against another build."""
    from ninfer_cli.artifact.artifact import Artifact
    from ninfer_cli.cli.terminal.fetching import model_file
    from ninfer_cli.cli.terminal.piped_text import piped_bytes
    from ninfer_cli.engine.options import served_kv_dtype
    from ninfer_cli.evaluate.perplexity.corpus import (
        MAX_TEXT_BYTES,
        PIPED,
        STDIN,
        piped_corpus,
        read_corpus,
        read_custom,
    )
    from ninfer_cli.evaluate.perplexity.output import check_unused, report_path
    from ninfer_cli.evaluate.perplexity.report import as_json, as_text
    from ninfer_cli.evaluate.perplexity.run import choose_subjects, prepare, run_perplexity
    from ninfer_cli.evaluate.perplexity.windows import Windowing
    from ninfer_cli.gpu.driver import driver_starting

    began = perf_counter()
    windowing = Windowing(context, stride, disjoint)
    options = runtime_flags.chosen(default_spec="none")
    options = options.updated(prefill_a8=bool(options.numerics.prefill_a8))  # Neither file nor card may turn it on.
    if against_kv_dtype and against is None:
        raise NinferError("--against-kv-dtype needs --against MODEL, which may be the same model")
    kv_dtype, against_kv_dtype = (name and served_kv_dtype(name) for name in (kv_dtype, against_kv_dtype))
    if output:
        check_unused(output)
    if corpus is not None:
        texts = read_corpus(corpus, quick)
    elif text == STDIN:
        texts = piped_corpus(piped_bytes(PIPED, MAX_TEXT_BYTES))
    elif text is not None:
        texts = read_custom(text)
    else:
        raise NinferError("give either --text FILE or --corpus MANIFEST")
    read_seconds = perf_counter() - began

    with progress_bars() as progress, ExitStack() as opened:
        artifact = opened.enter_context(Artifact.open(model_file(model, options, progress)))
        baseline = (
            None if against is None else opened.enter_context(Artifact.open(model_file(against, options, progress)))
        )
        resolved = perf_counter()
        with driver_starting(options.placement.backend):
            task = prepare(*choose_subjects(artifact, kv_dtype, baseline, against_kv_dtype), texts, windowing)
            read_seconds += perf_counter() - resolved
        path = None if json and output is None else opened.enter_context(report_path(task, output))
        result = run_perplexity(task, options, progress)
        report = as_json(result, read_seconds, perf_counter() - began)
        try:
            if path:
                with replacing(path) as file:
                    file.write(report.encode())
        except NinferError:
            print(report.rstrip() if json else as_text(result, None))  # The figures may have taken hours.
            raise
    print(report.rstrip() if json else as_text(result, str(path)))
