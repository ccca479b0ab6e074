"""Refusals of images and video."""

from ninfer_cli.base.errors import NinferError


class MediaError(NinferError):
    """One image or video cannot be used."""

    where: str | None = None
    """The position of the image or video in the messages, once that is known."""


class TooLargeError(MediaError):
    """One image or video is past a limit."""


class BudgetError(NinferError):
    """A prompt's images and video together are past a limit."""


class MediaBusyError(NinferError):
    """Other prompts' images take all the memory that images may have."""
