"""The one error type that users see."""


class NinferError(Exception):
    """Something a user can put right. The message is one line that names the cause and the way out."""


class GpuError(NinferError):
    """The GPU has failed, and nothing more will run on it in this process."""


class NoGpuError(NinferError):
    """There is no GPU that the CUDA backend can use."""
