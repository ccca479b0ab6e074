"""What a batch does with an output that is already there."""

import errno
import os
import random
import stat

import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.progress import silent
from ninfer_cli.server.batch.run import open_batch
from tests.server.batch.scripted import Files, answer, request

COUNT = 6
ANSWERS = [answer(number) for number in range(COUNT)]
STORED = (
    b'{"id":"batch_req_v1_abc_6993dab9f19aba25c6f66d63","custom_id":"id-0","response":{"status_code":200,'
    b'"request_id":"req_0","body":{"choices":[{"message":{"content":"stored"}}]}},"error":null}\n'
)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    files = Files(tmp_path_factory.mktemp("whole"))
    files.write(*range(COUNT))
    files.run()
    return files.target.read_bytes().splitlines(keepends=True)


@pytest.fixture
def files(tmp_path):
    files = Files(tmp_path)
    files.write(*range(COUNT))
    return files


def assert_refused(files, words, **options):
    before = files.source.read_bytes(), files.target.read_bytes()
    with pytest.raises(NinferError, match=words):
        files.run(**options)
    assert (files.source.read_bytes(), files.target.read_bytes()) == before
    assert files.backend is None


@pytest.mark.parametrize("seed", range(8))
def test_an_output_that_was_cut_anywhere_is_completed_and_no_line_is_done_twice(files, whole, seed):
    luck = random.Random(seed)
    *kept, torn = luck.sample(range(COUNT), luck.randrange(2, COUNT + 1))
    cut = [0, 1, 19, 30, 100, -2, 5, 0][seed]
    files.target.write_bytes(b"".join(whole[number] for number in kept) + whole[torn][:cut] + b"\0" * 50 * (seed > 5))
    assert files.run().resumed == len(kept)
    assert sorted(files.asked) == sorted(set(range(COUNT)) - set(kept))
    assert files.answers() == ANSWERS
    lines = files.target.read_bytes().splitlines(keepends=True)
    assert [lines[number] for number in kept] == [whole[number] for number in kept]


def test_an_output_of_the_first_version_is_resumed(files):
    files.target.write_bytes(STORED)
    files.run()
    assert files.answers() == ["stored", *ANSWERS[1:]]


def test_a_finished_batch_loads_no_model_even_without_its_last_line_end(files, whole):
    files.target.write_bytes(b"".join(whole).rstrip())
    assert files.run().succeeded == COUNT
    assert (files.backend, files.target.read_bytes()) == (None, b"".join(whole))


def test_lines_may_be_added_and_moved(files, whole):
    files.target.write_bytes(b"".join(whole))
    files.write(9, *reversed(range(COUNT)))
    files.run()
    assert (files.asked, files.answers()) == ([9], [answer(9), *reversed(ANSWERS)])


def test_failures_are_run_again_only_when_asked(files):
    files.write(0, b"oops", request(1, temperature=9), request(2, "/nothing"))
    assert files.run().failed == files.run().failed == 3
    assert files.backend is None
    files.write(0, 1, request(2, "/nothing"))
    assert_refused(files, "add --retry-failed")
    assert files.run(retry_failed=True).failed == 1
    assert (files.asked, files.answers()) == ([1], [answer(0), answer(1), "not_found"])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda whole: b"my notes", "line 1 is not a result"),
        (lambda whole: b"{", "line 1 is not a result"),
        (lambda whole: b"\0" * 100, "line 1 is not a result"),
        (lambda whole: b'{"id":"batch_req_67e5","custom_id":"id-0","response":null,"error":null}\n', "not a result"),
        (lambda whole: whole[0] + b"my notes", "line 2 is not a result"),
        (lambda whole: whole[0] + b"\0" * 30 + b"my notes", "line 2 is"),
        (lambda whole: whole[0][:200] + b"\n" + whole[1], "line 1 is damaged"),
        (lambda whole: whole[0].rstrip() + b" my notes", "line 1 is damaged"),
        (lambda whole: whole[0] * 2, "second result for line 1"),
        (lambda whole: whole[0].replace(b"_v1_", b"_v2_"), "newer ninfer"),
        (lambda whole: whole[0].replace(b"_abc_", b"_abd_")[:-9], "another model"),
    ],
)
@pytest.mark.parametrize("retry_failed", [False, True])
def test_a_file_that_is_not_this_batchs_output_is_left_alone(files, whole, make, words, retry_failed):
    files.target.write_bytes(make(whole))
    assert_refused(files, words, retry_failed=retry_failed)


def test_the_output_of_another_input_with_the_same_ids_is_left_alone(files, whole):
    files.target.write_bytes(b"".join(whole) + whole[0][:70])
    files.write(*range(COUNT - 1), request(COUNT - 1, temperature=0))
    assert_refused(files, f"line {COUNT} answers a line that is not in the input", retry_failed=True)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_the_input_is_never_the_output(files, link):
    link(files.source, files.target)
    assert_refused(files, "the input itself")


def test_only_regular_files_are_taken(files):
    os.mkfifo(files.target)
    with pytest.raises(NinferError, match="not a regular file"):
        files.run()


def test_a_second_run_is_refused_while_the_first_has_the_output(files):
    with open_batch(files.source, files.target, silent):
        assert_refused(files, "another ninfer batch is writing")


def test_sorting_keeps_a_link_and_the_permissions(files, whole, tmp_path):
    real = tmp_path / "real.jsonl"
    real.write_bytes(b"".join(reversed(whole)))
    real.chmod(0o600)
    files.target.symlink_to(real)
    files.run()
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (b"".join(whole), 0o600)
    assert files.target.is_symlink()
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl", "real.jsonl"]


def test_a_full_disk_leaves_whole_lines_to_resume_from(files, whole, monkeypatch):
    room, pwrite = len(whole[0]) * 5 // 2, os.pwrite

    def write_what_fits(descriptor, data, offset):
        if offset >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data[: room - offset], offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", write_what_fits)
        with pytest.raises(NinferError, match="No space left on device; make room"):
            files.run()
    assert len(files.results()) == 2
    files.run()
    assert (len(files.asked), files.answers()) == (COUNT - 2, ANSWERS)


def test_an_interrupted_sort_loses_nothing(files, whole, tmp_path):
    def interrupt(stage, done, total, unit):
        if (stage, done) == ("sorting", 3):
            raise KeyboardInterrupt

    files.target.write_bytes(b"".join(reversed(whole)))
    with pytest.raises(KeyboardInterrupt):
        files.run(progress=interrupt)
    assert files.target.read_bytes() == b"".join(reversed(whole))
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"]
