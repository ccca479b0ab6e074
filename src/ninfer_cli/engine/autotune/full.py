"""The autotuning that `ninfer calibrate` runs: every bucket, and the usual KV formats."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import Progress
from ninfer_cli.engine.autotune.plan import TuningScope, plan_tuning
from ninfer_cli.engine.autotune.slicing import LEADING_LAYERS
from ninfer_cli.engine.autotune.tuner import Autotuner, is_measured
from ninfer_cli.gpu.device import Device
from ninfer_cli.gpu.profile.lookup import Profile

WHOLE_SCOPE = TuningScope()
USUAL_KV_DTYPES = ("bf16", "int8", "rk4v4")
"""Each format adds several seconds, so any other is left to `--device-profile calibrate`."""
FAMILIES = {
    "ternary": ("ternary/",),
    "groupwise": ("project/", "swiglu/", "experts/"),
    "attention": ("attention/",),
    "linear-attention": ("delta/",),
}
"""The prefixes of the keys that each of NInfer's switches stands for."""


def official_models() -> list[Artifact]:
    """Random weights in the shapes of the official 27Bs, which differ only in their heads."""
    return [synthetic_artifact(name, layers=LEADING_LAYERS) for name in ("qwen38-27b", "qwen36-27b")]


def key_filter(only: str, skipped_families: Sequence[str]) -> Callable[[str], bool]:
    skipped = tuple(prefix for family in skipped_families for prefix in FAMILIES[family])
    return lambda key: key.startswith(only) and not key.startswith(skipped)


def calibrate_models(
    tuner: Autotuner,
    device: Device,
    artifacts: Sequence[Artifact],
    profile: Profile,
    is_selected: Callable[[str], bool],
    progress: Progress,
    scope: TuningScope = WHOLE_SCOPE,
) -> None:
    """An operation that several models or KV formats share is tuned once. Nothing is allocated on `device`."""
    for kv_dtype in USUAL_KV_DTYPES:
        numerics = replace(scope.numerics, kv_dtype=kv_dtype)
        for artifact in artifacts:
            try:
                tuning = plan_tuning(artifact, device, replace(scope, numerics=numerics))
            except NinferError:
                if kv_dtype == USUAL_KV_DTYPES[0]:
                    raise
                continue  # the model's heads cannot be held in this format
            selected = (target for target in tuning.targets if is_selected(target.key))
            if targets := [target for target in selected if not is_measured(target, tuner.configs)]:
                measured = {target.key for target in targets} | tuner.configs.keys()
                others = {key: digest for key, digest in tuning.digests.items() if key not in measured}
                tuner.measure(tuning, targets, profile.configs(others), progress)
