"""A model file for tests that start `ninfer serve`."""

import pytest

from ninfer_cli.artifact.convert.recipes import RECIPES
from ninfer_cli.artifact.convert.run import convert
from ninfer_cli.artifact.hub.sources import checkpoint_files
from ninfer_cli.base.progress import silent
from tests.support.checkpoints import LLAMA, write_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, LLAMA | {"max_position_embeddings": 65_536})
    with checkpoint_files(str(folder), None, folder, silent) as files:
        convert(files, folder / "tiny.ninfer", RECIPES["bf16"])
    return folder / "tiny.ninfer"
