"""Compares the models in two files."""

import numpy as np

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.families import text_weights
from ninfer_cli.artifact.families.drafters import MTP, drafter_weights
from ninfer_cli.artifact.families.vision import VISION, vision_weights


def parameters(artifact):
    config = artifact.config()
    model = text_weights(config) + (drafter_weights(MTP, {}, config) if MTP in artifact.components else [])
    model += vision_weights(artifact.config(VISION), config) if VISION in artifact.components else []
    return {weight.name: artifact.parameter(weight.name, weight.shape) for weight in model}


def assert_same_model(path, expected_path, tolerance=0):
    with Artifact.open(path) as artifact, Artifact.open(expected_path) as expected:
        assert set(artifact.components) == set(expected.components)
        assert all(artifact.config(id) == expected.config(id) for id in expected.components)
        ours = parameters(artifact)
        for name, parameter in parameters(expected).items():
            assert np.abs(ours[name].decode() - parameter.decode()).max() <= tolerance, name
