"""The vision tower at its real size, against transformers in fp32 on the same weights."""

import numpy as np
import pytest

from ninfer_cli.artifact.synthetic import synthetic_artifact
from ninfer_cli.base.image import PlacedImage
from ninfer_cli.engine.options import VisionOptions
from tests.golden.scenes import noise
from tests.support.backends import GPU, rms

pytestmark = pytest.mark.gpu

MAX_RMS_ERROR = 0.03
"""A share of the features' RMS, as for the text model's logits."""


def test_features_agree_with_transformers():
    torch = pytest.importorskip("torch")
    compare(GPU, synthetic_artifact("qwen38-27b", layers=4, vision=True), "cuda", [(32, 32), (9, 7)])
    torch.cuda.empty_cache()


def compare(kind, artifact, device, grids):
    from tests.support.transformers_vision import VisionOracle

    images, found = [noise(*grid, patch_size=16) for grid in grids], {}
    most = max(64, *(image.tokens for image in images))
    for overlay in (False, True):
        with kind.runtime(artifact, max_context=2 * most, vision=VisionOptions(overlay, most)) as runtime:
            assert (runtime.tower.memory.weights == 0) == overlay
            found[overlay] = [runtime.tower.encode(each) for each in images], runtime.logits([1, 2, 3])
    np.testing.assert_equal(found[True], found[False])

    oracle = VisionOracle(artifact, device)
    for image, features in zip(images, found[False][0], strict=True):
        expected = oracle.features([PlacedImage(0, image)])
        errors = rms(features - expected, axis=-1) / rms(expected)
        print(f"{image.tokens} tokens: RMS error {rms(errors):.2%}, and {errors.max():.2%} in the worst token")
        assert rms(errors) <= MAX_RMS_ERROR
        assert errors.max() <= 2 * MAX_RMS_ERROR
