"""The kernel configs that an engine starts with, and the autotuning of a first start."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.autotune.plan import TuningScope, plan_tuning
from ninfer_cli.engine.autotune.search import SearchRules
from ninfer_cli.engine.autotune.timing import Clock
from ninfer_cli.engine.autotune.tuner import Autotuner, as_table, is_measured, overlay
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.gpu.device import Card, Device
from ninfer_cli.gpu.profile.entry import TunedConfigs
from ninfer_cli.gpu.profile.lookup import ProfileLayer, read_profile
from ninfer_cli.ops.cuda.runtime.dispatch import DispatchTable

START_RULES = SearchRules(repeat=7)
UNSAVED = "this process's calibration"

_log = logging.getLogger("ninfer")
_unsaved: dict[tuple[Card, Path], dict[str, TunedConfigs]] = {}
"""Results that could not be saved, so that this process at least does not measure them twice."""


def startup_configs(
    options: RuntimeOptions,
    artifact: Artifact,
    pass_tokens: int,
    device: Device,
    open_device: Callable[[], Device],
    progress: Progress,
    clock: Clock = time.perf_counter,
) -> DispatchTable:
    """First tune, on a separate device, whatever the engine needs and no profile has. A failure is only logged."""
    # A profile serves runs with and without W8A8 alike, so W8A8 is timed only when its flag asks for it.
    numerics = replace(options.numerics, prefill_a8=bool(options.numerics.prefill_a8))
    try:
        tuning = plan_tuning(artifact, device, TuningScope(options.max_slots, pass_tokens, numerics, brief=True))
    except NinferError:
        return {}  # planning the whole model meets the same fault, and reports it
    profile = read_profile(device.card, options.device_profile_path)
    unsaved = ProfileLayer(UNSAVED, _unsaved.get((device.card, profile.path), {}))
    known = replace(profile, layers=(unsaved, *profile.layers)).configs(tuning.digests)
    again = options.device_profile == "calibrate"
    targets = [target for target in tuning.targets if again or not is_measured(target, known)]
    # The link to the host bounds a model that does not fit, so no config would repay the wait.
    free = device.free_bytes() * len(set(options.placement.gpus))
    if not targets or tuning.model.layer_bytes + tuning.model.other_bytes > free:
        return as_table(known)

    _log.info("calibrating the %s for this model; --device-profile off skips this", device.card.name)
    tuner = Autotuner(device.card, open_device, START_RULES, clock)
    try:
        tuner.measure(tuning, targets, known, progress)
    except Exception as error:
        _log.debug("the calibration's failure", exc_info=True)
        reason = str(error).partition("\n")[0] or type(error).__name__
        _log.warning("the calibration failed, so what it did not reach keeps its kernel configs: %s", reason)
    finally:
        _remember(tuner, profile.path)
    return as_table(overlay(tuner.configs, known))


def _remember(tuner: Autotuner, path: Path) -> None:
    if not tuner.configs:
        return
    key = tuner.card, path
    tuner.configs = overlay(tuner.configs, _unsaved.pop(key, {}))
    try:
        tuner.save(path)
    except NinferError as error:
        _unsaved[key] = tuner.configs
        _log.warning("the calibration lasts only for this process (see --device-profile-path): %s", error)
