"""Prints how long the 27B's vision tower takes for a 1,024 x 1,024 image, from its patches to features on the host."""

import json
from contextlib import closing
from statistics import median
from time import perf_counter

import numpy as np

from benchmarks.harness import MODEL, Document
from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.image import CHANNELS, ImageInput
from ninfer_cli.engine.options import VisionOptions
from ninfer_cli.engine.runtime import Runtime, RuntimeOptions
from ninfer_cli.model import read_config
from ninfer_cli.model.vision import read_vision_config

BACKEND = "cuda"
SIDE_PIXELS = 1024
LAYERS = 8
"""Of the text model: enough for an overlay to borrow from."""
REPEAT = 9


def measure_vision() -> Document:
    artifact = synthetic_artifact(MODEL, layers=LAYERS, vision=True)
    config, towers = read_vision_config(artifact), []
    side = SIDE_PIXELS // config.patch_size // config.merge
    shape = (side, side, config.merge**2, CHANNELS, config.frames * config.patch_size**2)
    patches = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    image = ImageInput(side, side, patches, (0.5,) * CHANNELS, (0.5,) * CHANNELS, bytes(32))
    for residency in ("resident", "overlay"):
        vision = VisionOptions.asked(True, residency, None)
        options = RuntimeOptions.of(backend=BACKEND, device_profile="off", vision=vision)
        with closing(Runtime(artifact, options, read_config(artifact).vocab_size)) as runtime:
            assert runtime.tower is not None
            runtime.tower.warm_up()
            seconds = []
            for _ in range(REPEAT):
                began = perf_counter()
                runtime.tower.encode(image)
                seconds.append(perf_counter() - began)
        towers.append({"residency": residency, "seconds": median(seconds), "held_bytes": runtime.tower.memory.weights})
    return {"processor": runtime.description, "side_pixels": SIDE_PIXELS, "towers": towers}


if __name__ == "__main__":
    print(json.dumps(measure_vision()))
