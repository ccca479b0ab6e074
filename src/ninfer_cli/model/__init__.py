"""Forward passes, written once against `Ops`."""

from ninfer_cli.model.architectures import build_model, read_config

__all__ = ["build_model", "read_config"]
