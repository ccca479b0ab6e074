"""Files in NInfer's own packing."""

from math import prod

import numpy as np
import pytest

from ninfer_cli.artifact.container import Artifact
from tests.support.fixtures import upstream

NAMES = ["tiny-dense", "tiny-moe", "tiny-sharded", "tiny-nvfp4"]


def stored_shape(artifact, name):
    binding = artifact.directory.bindings[name]
    if isinstance(binding, str):
        return artifact.directory.tensors[binding].shape
    return (sum(span.end - span.begin for span in binding),)


@pytest.mark.parametrize("name", NAMES)
def test_every_binding_has_its_checksum(name):
    path, expected = upstream(name)
    with Artifact.open(path) as artifact:
        assert set(artifact.directory.bindings) == set(expected["binding_names"])
        for binding, checksum in zip(expected["binding_names"], expected["binding_checksums"], strict=True):
            shape = stored_shape(artifact, binding)
            values = artifact.parameter(binding, shape).decode().astype(np.float64).ravel()
            assert values @ (1 + np.arange(prod(shape)) % 251) == pytest.approx(checksum, rel=1e-9, abs=1e-9), binding
