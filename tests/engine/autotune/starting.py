"""Starts a runtime on a device that only keeps time."""

from ninfer_cli.base.progress import silent
from ninfer_cli.engine.autotune import startup
from ninfer_cli.engine.runtime import RuntimeOptions
from tests.engine.autotune.devices import LAUNCH_SECONDS
from tests.golden.models import CONFIGS
from tests.support.random_models import random_artifact

MODEL = random_artifact(CONFIGS["llama"])


def uneven(kernel, grid):
    """Larger blocks are slower, so that some candidates beat their defaults."""
    return LAUNCH_SECONDS * (1 + kernel.threads / 128)


def start(workshop, artifact=MODEL, progress=silent, **options):
    """The kernel configs, and whether anything was measured."""
    device = workshop.open()
    table = startup.startup_configs(
        RuntimeOptions.of(**options), artifact, 4096, device, workshop.open, progress, workshop.clock
    )
    assert workshop.held_bytes == 0
    return table, workshop.devices[-1] is not device
