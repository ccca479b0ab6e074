"""Reads ptxas' log, which has the frame of a kernel and of each function that was not inlined."""

import re


def registers(compiled):
    return int(re.search(r"Used (\d+) registers", compiled.log)[1])


def spill_bytes(compiled):
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", compiled.log)))
