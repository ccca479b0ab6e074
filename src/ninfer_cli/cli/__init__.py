"""The entry point of every script, and the one place where failures become a line and an exit code."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ninfer_cli.base.errors import NinferError

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130
EXIT_CLOSED_PIPE = 141


class UsageError(NinferError):
    """Bad usage of a command that tells it from a failure by its exit code."""


def main() -> NoReturn:
    """Run the command that `sys.argv` names, and exit."""

    def command() -> int:
        from ninfer_cli.cli.app import dispatch  # Late, so that an early Ctrl-C is caught.

        return dispatch(Path(sys.argv[0]).stem, sys.argv[1:])

    exit_after(command)


def exit_after(command: Callable[[], int]) -> NoReturn:
    """Exit with the code that `command` returns, or with that of its failure."""
    try:
        try:
            code = command()
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except NinferError as error:
        _leave(f"error: {error}", EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILURE)
    except MemoryError:
        _leave("error: out of memory; close other programs, or use a smaller model or --max-context", EXIT_FAILURE)
    except KeyboardInterrupt:
        _leave("interrupted", EXIT_INTERRUPTED)
    except BrokenPipeError:
        _leave("stopped: the output was closed by its reader", EXIT_CLOSED_PIPE)
    except OSError as error:
        _leave(f"error: {error.filename or 'cannot write the output'}: {error.strerror or error}", EXIT_FAILURE)
    sys.exit(code)


def _leave(message: str, code: int) -> NoReturn:
    """Exit with one line. Streams that cannot be written are discarded, or Python would complain on its way out."""
    for stream, text in ((sys.stdout, ""), (sys.stderr, f"ninfer: {' '.join(message.splitlines())}\n")):
        if stream:
            try:
                stream.write(text)
                stream.flush()
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)
