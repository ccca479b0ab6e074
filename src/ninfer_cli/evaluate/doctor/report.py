"""The report of `ninfer doctor`: plain text, to be pasted into a bug."""

from collections.abc import Iterator, Mapping

import numpy as np

from ninfer_cli.base.table import format_table
from ninfer_cli.evaluate.doctor.run import ABSURD_PERPLEXITY, Findings
from ninfer_cli.gpu.device import Kernel


def headed(lines: Mapping[str, str]) -> str:
    return "\n".join(f"{heading:<10}{text}" for heading, text in lines.items())


def findings_text(findings: Findings) -> str:
    state = f"ABSURD, a working model scores under {ABSURD_PERPLEXITY}" if findings.absurd else "ok"
    passage = f"perplexity {findings.perplexity:,.2f} over {findings.scored_tokens} tokens: {state}"
    summary = {"ran on": findings.processor, "kernels": _coverage(findings), "passage": passage}
    parts = ["\n".join(_table(findings)), headed({**summary, "result": _verdict(findings)})]
    return "\n\n".join(filter(None, parts))


def _coverage(findings: Findings) -> str:
    if not findings.checks:
        return "not checked, as there is no usable GPU"
    kernels = {kernel for check in findings.checks for launched in check.kernels for kernel in launched}
    widths = ", ".join(map(str, sorted({width for check in findings.checks for width in check.widths})))
    return f"{len(kernels)} compared with the reference, in passes of {widths} tokens"


def _table(findings: Findings) -> Iterator[str]:
    if not findings.checks:
        return
    rows = [[" " * len("MISMATCH"), "operation", "  error", "limit", "kernels"]]
    for check in findings.checks:
        state = "MISMATCH" if check in findings.mismatches else "ok"
        names = dict.fromkeys(getattr(kernel, "name", str(kernel)) for launched in check.kernels for kernel in launched)
        rows.append([state, check.name, f"{np.max(check.errors):.4f}", f"{check.tolerance:.2f}", ", ".join(names)])
    yield from format_table(rows, left=(0, 1, 4))
    # A NaN spoils every operation after it, so the first mismatch is the one to look at.
    for check in findings.mismatches[:1]:
        yield ""
        for width, error, kernels in zip(check.widths, check.errors, check.kernels, strict=True):
            if not error <= check.tolerance:
                yield f"{check.name} is off by {error:.4f} in a pass of {width}:"
                yield from (f"  {_specialisation(kernel)}" for kernel in kernels)


def _specialisation(kernel: Kernel | str) -> str:
    if isinstance(kernel, str):
        return kernel
    parameters = (("THREADS", kernel.threads), *kernel.parameters)
    return " ".join([kernel.name, *(f"{name}={value}" for name, value in parameters)])


def _verdict(findings: Findings) -> str:
    if findings.mismatches:
        return "FAILED: the GPU does not agree with the reference; please report it with all of this text"
    if findings.absurd:
        return "FAILED: the model does not predict plain English; download or convert it again, or report this text"
    return "passed"
