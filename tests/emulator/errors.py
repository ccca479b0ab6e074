"""The emulator's error."""


class EmulatorError(Exception):
    """A mistake in a kernel or its launcher. It is no `NinferError`, so that nothing takes it for a user's."""
