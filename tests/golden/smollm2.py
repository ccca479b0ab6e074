"""SmolLM2, the one model with real weights that tests use."""

import os
import subprocess
import sys
from pathlib import Path

import ninfer_cli

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "<|im_start|>user\nHow does a lock on a canal work?<|im_end|>\n<|im_start|>assistant\n"
    "A lock lifts or lowers a boat between two stretches of water that lie at different heights. It is a chamber with "
    "a pair of gates at each end. A boat going uphill enters through the lower gates, which close behind it. The "
    "keeper then opens the sluices at the upper end, and water flows in until the level inside matches the canal "
    "above. Only then can the upper gates be moved, because a difference of even a few centimetres presses them shut "
    "with a force of several tonnes. No pump is needed: gravity does all the work, though each passage sends one "
    "chamber of water downhill. In Python, the volume is `length * width * rise`, so a lock of 22 by 2.1 metres with a "
    "rise of 3 metres uses about 139 cubic metres.<|im_end|>\n"
)


def converted(recipe, folder):
    """The path of the model in this recipe: `NINFER_TEST_SMOLLM2_<RECIPE>`, or else a conversion from the Hub."""
    if ready := os.environ.get(f"NINFER_TEST_SMOLLM2_{recipe.upper()}"):
        return Path(ready)
    path = folder / f"smollm2-{recipe}.ninfer"
    command = [sys.executable, "-m", "ninfer_cli", "convert", REPOSITORY, path, "--recipe", recipe]
    subprocess.run(command, check=True, cwd=Path(ninfer_cli.__file__).parent.parent)
    return path
