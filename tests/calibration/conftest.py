import logging

import pytest

from ninfer_cli.gpu.profile import lookup as profile


@pytest.fixture(autouse=True)
def shipped(tmp_path, monkeypatch):
    """Keeps every test from the user's profile and the package's. It gives the folder that stands for the latter."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("NINFER_DEVICE_PROFILES", raising=False)
    monkeypatch.setattr(profile, "SHIPPED_FOLDER", tmp_path / "shipped")
    return tmp_path / "shipped"


@pytest.fixture
def warnings(caplog):
    """A function that returns the warnings logged since it was last called."""
    caplog.set_level(logging.INFO, "ninfer")

    def take():
        messages = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
        caplog.clear()
        return messages

    return take
