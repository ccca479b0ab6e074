"""Tiny artifacts in NInfer's own packing, with the outputs that transformers gives for them."""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).resolve().parents[1] / "fixtures"


def upstream(name):
    """(artifact path, expected arrays by key)."""
    with np.load(FOLDER / f"{name}.expected.npz") as expected:
        return FOLDER / f"{name}.ninfer", dict(expected)
