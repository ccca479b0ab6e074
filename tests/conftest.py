import importlib
import logging
import os
import pkgutil
import signal

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Tiny matrices lose by threads, and tests run side by side.

# A runner in the background ignores SIGINT. Children inherit that, but not a handler. Resetting it with `preexec_fn`
# would run Python in the fork of a process with threads, which can hang.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *arguments: None)

# Every property test is seeded, and none depends on the clock.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.support")

import ninfer_cli  # noqa: E402
from tests.support.backends import EMULATOR, GPU, REFERENCE  # noqa: E402

pytest_plugins = ["tests.support.shared_fixtures"]

NOT_TO_IMPORT = (".__main__", ".replicas.heartbeat_queue", ".replicas.actor")
"""The first runs the command, and the others import Ray."""


@pytest.fixture(scope="session", autouse=True)
def _import_the_package():
    """The package imports much of itself late. A module first imported under a test's patch would keep the patch."""
    for module in pkgutil.walk_packages(ninfer_cli.__path__, "ninfer_cli."):
        if not module.name.endswith(NOT_TO_IMPORT):
            importlib.import_module(module.name)


@pytest.fixture(params=[REFERENCE, EMULATOR, pytest.param(GPU, marks=pytest.mark.gpu)], ids=lambda kind: kind.name)
def backend(request):
    """Each `BackendKind` in turn."""
    return request.param


@pytest.fixture(autouse=True)
def _forget_logging():
    """A command that runs in this process points the log at stderr, where servers' threads would go on writing."""
    yield
    log = logging.getLogger("ninfer")
    log.handlers = []
    log.setLevel(logging.NOTSET)
