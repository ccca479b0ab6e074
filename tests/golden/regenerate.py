"""Rewrites the golden logits. With torch and transformers installed: `python -m tests.golden.regenerate`."""

import numpy as np

from tests.golden.models import CONFIGS, FOLDER, MROPE_POSITIONS, TOKEN_IDS, seeded_artifact
from tests.support.transformers_oracle import Oracle


def main():
    for name in CONFIGS:
        oracle = Oracle(seeded_artifact(name))
        arrays = {"logits": oracle.logits(TOKEN_IDS)}
        if name == "qwen35":
            arrays["mrope_logits"] = oracle.logits(TOKEN_IDS[: MROPE_POSITIONS.shape[1]], positions=MROPE_POSITIONS)
        np.savez(FOLDER / f"{name}.npz", **arrays)
        print(f"{name}: logits with a standard deviation of {arrays['logits'].std():.2f}")


if __name__ == "__main__":
    main()
