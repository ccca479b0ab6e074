"""Forward passes, written once against `Ops`."""

from ninfer_cli.model.families import build_model, family_of, read_config

__all__ = ["build_model", "family_of", "read_config"]
