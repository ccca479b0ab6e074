from contextlib import ExitStack, closing

import pytest

from tests.server.support import Served


@pytest.fixture(scope="session")
def _shared_server():
    with closing(Served()) as served:
        yield served


@pytest.fixture
def server(_shared_server):
    """A `Served` that tests share, and with it the prefix cache and the counters."""
    _shared_server.say("Hm.\n</think>\n\nHello.")
    return _shared_server


@pytest.fixture
def serve():
    """Makes a `Served` for this test alone."""
    with ExitStack() as started:
        yield lambda **options: started.enter_context(closing(Served(**options)))
