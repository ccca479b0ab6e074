"""Tiny artifacts in NInfer's own packing, with the outputs that transformers gives for them. They are optional."""

import os
from pathlib import Path

import numpy as np
import pytest

BESIDE_CHECKOUT = Path(__file__).resolve().parents[3] / "shared" / "fixtures" / "upstream-v3"


def upstream(name):
    """(artifact path, expected arrays by key). Skips the test when the fixtures are not on this machine."""
    folder = Path(os.environ.get("NINFER_FIXTURES") or BESIDE_CHECKOUT)
    if not folder.is_dir():
        pytest.skip("the upstream-v3 fixtures are absent; NINFER_FIXTURES names their folder")
    with np.load(folder / f"{name}.expected.npz") as expected:
        return folder / f"{name}.ninfer", dict(expected)
