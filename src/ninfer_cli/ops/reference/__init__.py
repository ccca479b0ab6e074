"""The fp32 NumPy backend: the oracle for every kernel, and the fallback without a GPU."""

from ninfer_cli.ops.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
