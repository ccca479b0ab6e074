import pytest

from ninfer_cli.engine.cache.disk import backlog, staging, tier, writer
from tests.support.waiting import PATIENCE_SECONDS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """For a disk tier that does not rest, never finds a loaded machine too slow, and has small trays."""
    monkeypatch.setattr(backlog, "REST_SECONDS", 0)
    monkeypatch.setattr(writer, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(staging, "MAX_PAGES", 24)
    for name in ("RESTORE_SECONDS", "JOIN_SECONDS"):
        monkeypatch.setattr(tier, name, PATIENCE_SECONDS)
    return tmp_path / "kv"
