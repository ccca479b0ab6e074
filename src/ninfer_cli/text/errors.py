"""Refusals that a server tells apart."""

from ninfer_cli.base.errors import NinferError


class GrammarError(NinferError):
    """A JSON schema or a tool choice cannot be enforced."""
