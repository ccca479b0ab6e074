"""Writing a split model over an older one."""

import os
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from ninfer_cli.artifact.artifact import Artifact
from ninfer_cli.artifact.writer import write_artifact
from tests.artifact.tools import CONFIG, decode_all
from tests.support.random_models import random_artifact

NAME = "model.ninfer"
LIMITS = [(100_000, 100_000), (60_000, 150_000), (100_000, None), (None, 100_000)]


def write(path, name, limit):
    model = random_artifact(CONFIG)
    write_artifact(
        Artifact(path, replace(model.directory, metadata={"name": name}), model.store), path, file_limit=limit
    )


def opened(path):
    """The name of the model, all of which must be readable, and its files."""
    with Artifact.open(path) as artifact:
        decode_all(artifact)
        return artifact.name, {name or path.name for name, _ in artifact.store.placement.files}


def after_each_change(patch, action):
    def watch(change):
        def watched(*arguments, **options):
            change(*arguments, **options)
            action()

        return watched

    for name in ("replace", "unlink"):
        patch.setattr(Path, name, watch(getattr(Path, name)))


@pytest.mark.parametrize(("old", "new"), LIMITS)
def test_a_kill_at_any_moment_leaves_a_whole_model_and_the_next_write_tidies_up(tmp_path, old, new):
    folder, moments = tmp_path / "live", []
    write(folder / NAME, "old", old)
    with pytest.MonkeyPatch.context() as patch:
        after_each_change(patch, lambda: moments.append(shutil.copytree(folder, tmp_path / str(len(moments)))))
        write(folder / NAME, "new", new)
    assert opened(folder / NAME) == ("new", set(os.listdir(folder)))
    for moment in moments:
        assert opened(moment / NAME)[0] in ("old", "new")
        write(moment / NAME, "next", 200_000)
        assert opened(moment / NAME) == ("next", set(os.listdir(moment)))


@pytest.mark.parametrize("last", range(4))
def test_ctrl_c_among_the_renames_leaves_one_model_and_nothing_else(tmp_path, last):
    def interrupt():
        if next(changes) == last:
            raise KeyboardInterrupt

    changes = count()
    write(tmp_path / NAME, "old", 100_000)
    with pytest.MonkeyPatch.context() as patch:
        after_each_change(patch, interrupt)
        with pytest.raises(KeyboardInterrupt):
            write(tmp_path / NAME, "new", 100_000)
    assert opened(tmp_path / NAME)[1] == set(os.listdir(tmp_path))


def test_a_renamed_model_keeps_its_parts_until_it_is_replaced_itself(tmp_path):
    write(tmp_path / NAME, "old", 100_000)
    kept = (tmp_path / NAME).rename(tmp_path / "kept.ninfer")
    write(tmp_path / NAME, "new", 100_000)
    assert opened(kept)[0] == "old"
    write(kept, "newest", None)
    assert opened(tmp_path / NAME) == ("new", set(os.listdir(tmp_path)) - {kept.name})


def test_files_that_only_look_like_its_parts_stay(tmp_path):
    write(tmp_path / "other.ninfer", "other", 100_000)
    (tmp_path / "other.ninfer").unlink()
    (tmp_path / f"{NAME}.part-0001").write_text("notes")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    write(tmp_path / NAME, "new", 100_000)
    assert opened(tmp_path / NAME)[0] == "new"
    assert {path: path.read_bytes() for path in before} == before
