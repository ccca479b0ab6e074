"""A process that compiles kernels for its parent. Threads would take turns in NVRTC's front end, which has a lock."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ninfer_cli.gpu.compile.nvrtc import CompileError, compile_kernel
from ninfer_cli.gpu.device import Kernel

GREETING = b"ninfer compiler\n"
"""The replies follow this, so that whatever Python printed while it started is passed over."""


class Worker:
    """One thread asks it for cubins, and any may kill it. Its process starts with the first request."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._killed = False

    def compile(self, kernel: Kernel, capability: int, include_path: Sequence[Path], tier: int) -> bytes:
        """If the process cannot be started, or dies, the calling thread compiles the kernel itself."""
        request = (kernel, capability, include_path, tier)
        try:
            reply = self._exchange(request)
        except (OSError, EOFError, pickle.UnpicklingError):
            if self._killed:
                raise CompileError(f"compiling {kernel.name} was cancelled") from None
            return compile_kernel(*request).cubin
        if isinstance(reply, CompileError):
            raise reply
        return reply

    def kill(self) -> None:
        self._killed = True
        if self._process is not None:
            self._process.kill()

    def close(self) -> None:
        self.kill()
        if self._process is not None:
            self._process.communicate()

    def _exchange(self, request: object) -> bytes | CompileError:
        is_new = self._process is None
        self._process = process = self._process or _start()
        assert process.stdin is not None
        assert process.stdout is not None
        if self._killed or (is_new and not any(line.endswith(GREETING) for line in process.stdout)):
            process.kill()
            raise EOFError
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        reply: bytes | CompileError = pickle.load(process.stdout)
        return reply


def _start() -> subprocess.Popen[bytes]:
    """The process has a group of its own, so that Ctrl-C reaches only the parent. It ends when its input does."""
    variables = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable or "", "-P", "-m", __name__],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )


def _serve() -> None:
    with open(os.dup(sys.stdout.fileno()), "wb") as replies, suppress(EOFError):
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        replies.write(GREETING)
        while True:
            replies.flush()
            try:
                pickle.dump(compile_kernel(*pickle.load(sys.stdin.buffer)).cubin, replies)
            except CompileError as error:
                pickle.dump(error, replies)


if __name__ == "__main__":
    _serve()
