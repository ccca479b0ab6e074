"""Checks a numeric setting."""

from ninfer_cli.base.errors import NinferError


def check_range(name: str, value: int | None, least: int, most: int | None = None) -> None:
    if value is not None and (not isinstance(value, int) or value < least or (most is not None and value > most)):
        wanted = f"from {least} up" if most is None else f"from {least} to {most:,}"
        raise NinferError(f"{name} must be a whole number {wanted}, not {value!r}")
