from tests.kernels.conftest import hardware

__all__ = ["hardware"]
