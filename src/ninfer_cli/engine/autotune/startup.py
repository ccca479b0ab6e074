"""The kernel configs that an engine starts with, and the autotuning of a first start."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.autotune.first import first_tuning
from ninfer_cli.engine.autotune.plan import TuningScope, plan_tuning
from ninfer_cli.engine.autotune.search import SearchRules
from ninfer_cli.engine.autotune.timing import Clock
from ninfer_cli.engine.autotune.tuner import Autotuner, as_table, overlay
from ninfer_cli.engine.options import RuntimeOptions
from ninfer_cli.gpu.device import Card, Device
from ninfer_cli.gpu.profile.entry import TunedConfigs
from ninfer_cli.gpu.profile.lookup import ProfileLayer, read_profile
from ninfer_cli.ops.cuda.gemm.configs.small_m import MAX_SMALL_M
from ninfer_cli.ops.cuda.runtime.dispatch import DispatchTable

START_RULES = SearchRules(repeat=7)
GEMM_PREFIXES = ("project/", "swiglu/")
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
    """Return the profile's configs, after tuning on a separate device what is due. A failure is only logged.

    With `--device-profile calibrate` that is all that the engine can meet. Otherwise see `first_tuning`.
    """
    # A profile serves runs with and without W8A8 alike, so W8A8 is timed only when its flag asks for it.
    numerics = replace(options.numerics, prefill_a8=bool(options.numerics.prefill_a8))
    try:
        tuning = plan_tuning(artifact, device, TuningScope(options.max_slots, pass_tokens, numerics, brief=True))
    except NinferError:
        return {}  # planning the whole model meets the same fault, and reports it
    profile = read_profile(device.card, options.device_profile_path)
    unsaved = ProfileLayer(UNSAVED, _unsaved.get((device.card, profile.path), {}))
    profile = replace(profile, layers=(unsaved, *profile.layers))
    known = profile.configs(tuning.digests)
    stale = {key: tuned for key, tuned in profile.latest().items() if key in tuning.digests and key not in known}
    kept = _decode_rows(stale)

    # The link to the host bounds a model that does not fit, so no config would repay the wait.
    free = device.free_bytes() * len(set(options.placement.gpus))
    if tuning.model.layer_bytes + tuning.model.other_bytes > free:
        return {**kept, **as_table(known)}
    whole = options.device_profile == "calibrate"
    tuning = tuning if whole else first_tuning(artifact, device, tuning, known, stale)
    if not tuning.targets:
        return {**kept, **as_table(known)}

    what = "this model" if whole else "decoding; 'ninfer calibrate MODEL' does the rest"
    _log.info("calibrating the %s for %s", device.card.name, what)
    tuner = Autotuner(device.card, open_device, START_RULES, clock)
    try:
        tuner.measure(tuning, tuning.targets, known, progress)
    except Exception as error:
        _log.debug("the calibration's failure", exc_info=True)
        reason = str(error).partition("\n")[0] or type(error).__name__
        _log.warning("the calibration failed, so what it did not reach keeps its kernel configs: %s", reason)
    finally:
        _remember(tuner, profile.path)
    return {**kept, **as_table(overlay(tuner.configs, known))}


def _decode_rows(stale: Mapping[str, TunedConfigs]) -> DispatchTable:
    """A stale GEMM keeps its choices for decoding, wherever they are still candidates. A card has timed those."""
    gemms = {key: tuned.rows for key, tuned in stale.items() if key.startswith(GEMM_PREFIXES)}
    return {key: [row for row in rows if row[0] <= MAX_SMALL_M] for key, rows in gemms.items()}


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
