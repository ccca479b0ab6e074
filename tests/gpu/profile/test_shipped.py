"""The profile in the package."""

import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.engine.autotune.plan import TuningScope, plan_tuning
from ninfer_cli.engine.autotune.tuner import is_measured
from ninfer_cli.gpu.profile import lookup as profile
from ninfer_cli.gpu.profile.lookup import SHIPPED_FOLDER, read_profile
from tests.ops.cuda.support.devices import H100, DryDevice

pytestmark = pytest.mark.usefixtures("shipped")


def test_an_h100_starts_the_27b_without_calibrating(monkeypatch):
    """After a change to the candidates, make the profile again as docs/calibration.md says."""
    monkeypatch.setattr(profile, "SHIPPED_FOLDER", SHIPPED_FOLDER)
    tuning = plan_tuning(synthetic_artifact("qwen38-27b", layers=4), DryDevice(H100), TuningScope())
    routes = read_profile(H100, None).configs(tuning.digests)
    assert tuning.targets
    assert [(target.key, target.bucket) for target in tuning.targets if not is_measured(target, routes)] == []
