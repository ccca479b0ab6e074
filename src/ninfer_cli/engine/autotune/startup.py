"""The routes that an engine starts with, and the calibration of a first start."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.autotune.plan import Scope, survey_model
from ninfer_cli.engine.autotune.search import Rules
from ninfer_cli.engine.autotune.timing import Clock
from ninfer_cli.engine.autotune.tuner import Calibration, as_table, is_measured, overlay
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.gpu.device import Card, Device
from ninfer_cli.gpu.profile.entry import Route
from ninfer_cli.gpu.profile.lookup import Layer, Profile, read_profile
from ninfer_cli.ops.cuda.runtime.dispatch import Table

START_RULES = Rules(repeat=7)
UNSAVED = "this process's calibration"

_log = logging.getLogger("ninfer")
_unsaved: dict[tuple[Card, Path], dict[str, Route]] = {}
"""What could not be written, so that a process at least does not measure it twice."""


def starting_routes(
    options: RuntimeOptions,
    artifact: Artifact,
    pass_tokens: int,
    device: Device,
    open_device: Callable[[], Device],
    progress: Progress,
    clock: Clock = time.perf_counter,
) -> Table:
    """Whatever the engine can meet and no profile has is measured first, on a device of its own. That never fails."""
    try:
        survey = survey_model(artifact, device, Scope(options.max_slots, pass_tokens, options.kv_dtype, brief=True))
    except NinferError:
        return {}  # planning the whole model meets the same fault, and reports it
    profile = _profile(device.card, options.device_profile_path)
    known = profile.routes(survey.digests)
    again = options.device_profile == "calibrate"
    targets = [target for target in survey.targets if again or not is_measured(target, known)]
    # A model that cannot fit is about to be refused, and should not be made to wait for that.
    free = device.free_bytes() * len(set(options.devices) or [options.device])
    if not targets or survey.model.layer_bytes + survey.model.other_bytes > free:
        return as_table(known)

    _log.info("calibrating the %s for this model; --device-profile off skips this", device.card.name)
    calibration = Calibration(device.card, open_device, START_RULES, clock)
    try:
        calibration.measure(survey, targets, known, progress)
    except Exception as error:
        _log.debug("the calibration's failure", exc_info=True)
        reason = str(error).partition("\n")[0] or type(error).__name__
        _log.warning("the calibration failed, so what it did not reach keeps its routes: %s", reason)
    finally:
        _remember(calibration, profile.path)
    return as_table(overlay(calibration.routes, known))


def _profile(card: Card, named: Path | None) -> Profile:
    profile = read_profile(card, named)
    unsaved = Layer(UNSAVED, _unsaved.get((card, profile.path), {}))
    return Profile(profile.hardware_class, profile.path, (unsaved, *profile.layers))


def _remember(calibration: Calibration, path: Path) -> None:
    if not calibration.routes:
        return
    key = calibration.card, path
    calibration.routes = overlay(calibration.routes, _unsaved.pop(key, {}))
    try:
        calibration.save(path)
    except NinferError as error:
        _unsaved[key] = calibration.routes
        _log.warning("the calibration lasts only for this process (see --device-profile-path): %s", error)
