"""The fixtures that tests in several folders use."""

import logging
import os
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from ninfer_cli.artifact.writer import write_artifact
from ninfer_cli.engine.cache.disk import backlog, staging, tier, writer
from ninfer_cli.gpu.cuda_device import CudaDevice
from ninfer_cli.gpu.profile import lookup as profile
from tests.emulator import EmulatedDevice
from tests.golden.models import CONFIGS, MOE_CONFIG
from tests.ops.cuda.support.devices import WatchedDevice, card
from tests.server.support.served import Served
from tests.support.random_models import random_artifact
from tests.support.terminal import Terminal
from tests.support.waiting import PATIENCE_SECONDS


@pytest.fixture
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


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """For a disk tier that does not rest, never finds a loaded machine too slow, and has small trays."""
    monkeypatch.setattr(backlog, "DELAY_SECONDS", 0)
    monkeypatch.setattr(writer, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(staging, "MAX_PAGES", 24)
    for name in ("RESTORE_SECONDS", "JOIN_SECONDS"):
        monkeypatch.setattr(tier, name, PATIENCE_SECONDS)
    return tmp_path / "kv"


class Hardware:
    """Opens devices of one kind, which are closed when the test ends."""

    def __init__(self, real, stack):
        self.real = real
        self._stack = stack

    def open(self, sm_count=None, shared_kib=None, capability=80):
        """A real GPU poses as the card that is asked for, as far as its own shared memory allows. It keeps its tier."""
        if self.real:
            device = CudaDevice(0)
            own = device.card
            posed = replace(
                own,
                sm_count=sm_count or own.sm_count,
                block_shared_bytes=min(shared_kib << 10, own.block_shared_bytes)
                if shared_kib
                else own.block_shared_bytes,
            )
            watched = WatchedDevice(device, posed, lazy=False)
        else:
            device = EmulatedDevice(card(sm_count or 4, shared_kib or 99, capability))
            watched = WatchedDevice(device, device.card, lazy=True)
        return self._stack.enter_context(closing(watched))


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def hardware(request):
    with ExitStack() as stack:
        yield Hardware(request.param == "gpu", stack)


SIZES = {"vocab_size": 512, "max_position_embeddings": 262_144, "num_key_value_heads": 1, "tie_word_embeddings": False}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with tiny models that have the names and the components of the official ones."""
    folder = tmp_path_factory.mktemp("models")
    for name, config, drafters in (
        ("qwen3_8_27b", CONFIGS["qwen35"], ("mtp", "dflash2")),
        ("qwen3_6_35b_a3b", MOE_CONFIG, ("mtp", "dflash")),
    ):
        write_artifact(random_artifact(config | SIZES, drafters=drafters, vision=True), folder / f"{name}.ninfer")
    write_artifact(random_artifact(CONFIGS["qwen35"] | SIZES, drafters=("dflash2",)), folder / "blind.ninfer")
    return folder


@pytest.fixture
def own_surroundings(monkeypatch, tmp_path, models):
    for name in [name for name in os.environ if name.startswith("NINFER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NINFER_MODEL_DIR", str(models))
    for name in ("XDG_CACHE_HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _shared_server():
    with closing(Served()) as served:
        yield served


@pytest.fixture
def server(_shared_server):
    """A `Served` that tests share, and with it the prefix cache and the counters."""
    _shared_server.say("Hm.\n</think>\n\nHello.")
    return _shared_server


@pytest.fixture
def serve():
    """Makes a `Served` for this test alone."""
    with ExitStack() as started:
        yield lambda **options: started.enter_context(closing(Served(**options)))


@pytest.fixture
def own_settings(request, monkeypatch, tmp_path):
    """Tests without a GPU choose their own tiers, and keep out of the user's caches."""
    if request.node.get_closest_marker("gpu"):
        return
    for variable in ("NINFER_TIER", "NINFER_PDL", "NINFER_DEVICE_PROFILES"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("NINFER_KERNEL_CACHE", str(tmp_path / "kernels"))


@pytest.fixture
def ninfer(monkeypatch, capsys):
    return Terminal(monkeypatch, capsys)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A file with a tokenizer, random weights, and shapes that the kernels take."""
    path = tmp_path_factory.mktemp("tiers") / "model.ninfer"
    write_artifact(random_artifact({**CONFIGS["qwen35"], "vocab_size": 512}), path)
    return path
