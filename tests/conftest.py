import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.backends import EMULATOR, GPU, REFERENCE  # noqa: E402


@pytest.fixture(params=[REFERENCE, EMULATOR, pytest.param(GPU, marks=pytest.mark.gpu)], ids=lambda kind: kind.name)
def backend(request):
    """Each `BackendKind` in turn."""
    return request.param
