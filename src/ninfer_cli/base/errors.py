"""The errors that users see."""


class NinferError(Exception):
    """A problem that the user can fix. The message is one line that names the cause and the way out."""


class GpuError(NinferError):
    """The GPU has failed, and nothing more will run on it in this process."""


class NoGpuError(NinferError):
    """There is no GPU that the CUDA backend can use."""


def check_range(name: str, value: int | None, least: int, most: int | None = None) -> None:
    if value is not None and (not isinstance(value, int) or value < least or (most is not None and value > most)):
        wanted = f"from {least} up" if most is None else f"from {least} to {most:,}"
        raise NinferError(f"{name} must be a whole number {wanted}, not {value!r}")
