"""Rewrites golden logits. With torch and transformers installed: `python -m tests.golden.regenerate [NAME...]`."""

import sys

import numpy as np

from tests.golden.models import CONFIGS, FOLDER, MOE, MROPE_POSITIONS, TOKEN_IDS, seeded_artifact
from tests.support.transformers_oracle import Oracle

CLEAR_MARGIN = 0.04


def main(names):
    for name in names:
        oracle = Oracle(seeded_artifact(name, drafters=["mtp"] if name == MOE else []))
        arrays = {"logits": oracle.logits(TOKEN_IDS)}
        if name == "qwen35":
            arrays["mrope_logits"] = oracle.logits(TOKEN_IDS[: MROPE_POSITIONS.shape[1]], positions=MROPE_POSITIONS)
        if name == MOE:
            assert oracle.margins().min() >= CLEAR_MARGIN, "choose other ROUTER_SEEDS"
            arrays["mtp_logits"] = oracle.mtp_logits(TOKEN_IDS)
            assert oracle.margins().min() >= CLEAR_MARGIN, "choose other ROUTER_SEEDS"
        np.savez(FOLDER / f"{name}.npz", **arrays)
        print(f"{name}: logits with a standard deviation of {arrays['logits'].std():.2f}")


if __name__ == "__main__":
    main(sys.argv[1:] or [*CONFIGS, MOE])
