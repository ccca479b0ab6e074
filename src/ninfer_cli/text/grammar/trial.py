"""Compiles a client's grammar or patterns in a process of its own first.

llguidance limits the work of a mask, but not all of its compiler's: a long chain of rules overflows its stack, and
some regular expressions take it minutes. This file is also that process's script, so it imports nothing of ours.
"""

import json
import os
import subprocess
import sys
import threading
import time
from functools import lru_cache

MAX_SECONDS = 1
"""The processor time that compiling may take."""
HARMLESS_CHARACTERS = 512
"""Grammars this short need no trial."""
_STACK_BYTES = 4 << 20
"""Half of what a thread has on Linux."""


def compiles_safely(*grammars: str) -> bool:
    """Whether llguidance comes to an end with these grammars in its Lark, be that end an error."""
    return sum(map(len, grammars)) <= HARMLESS_CHARACTERS or _survives(json.dumps(grammars))


@lru_cache(maxsize=32)
def _survives(grammars: str) -> bool:
    command = [sys.executable, "-P", __file__]
    return subprocess.run(command, input=grammars.encode(), capture_output=True, check=False).returncode == 0


def _compile_input() -> None:
    from llguidance import LLMatcher, LLTokenizer

    def compile_all() -> None:
        for grammar in json.load(sys.stdin):
            LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()

    threading.stack_size(_STACK_BYTES)
    compiler = threading.Thread(target=compile_all)
    deadline = time.process_time() + MAX_SECONDS
    compiler.start()
    while compiler.is_alive() and time.process_time() < deadline:
        compiler.join(0.05)
    os._exit(compiler.is_alive())


if __name__ == "__main__":
    _compile_input()
