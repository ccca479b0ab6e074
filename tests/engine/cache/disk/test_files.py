"""The disk tier's folder and files: damage, a full disk, the budget, privacy, other servers, and the format."""

import errno
import os
import random
import shutil
import stat
import struct
import threading
import zlib

import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.engine.cache.disk import folder as folders
from ninfer_cli.engine.cache.disk import readers
from ninfer_cli.engine.cache.disk.formats import DamagedError, DiskAddress, Record
from tests.engine.cache.disk.entries import CHAT, stored
from tests.engine.cache.disk.runtimes import PAGE_BYTES, ask, files, held_up, settle, toy_on_disk
from tests.engine.cache.prompts import OPENER, text

KEY, FIRST, SECOND = "0123456789abcdef" * 2, "a1" * 16, "b2" * 16
VERSION_1 = bytes.fromhex(
    f"4e494e4b56450001 {KEY} 02000000 01000000 07000000 feffffff{FIRST} 03000000 78563412 {SECOND} 00000000 ffffffff"
)


def sealed(body):
    return body + struct.pack("<I", zlib.crc32(body))


def reused(folder, *prompts, **options):
    """Each by a runtime of its own, on a copy of the folder."""
    found = []
    for prompt in prompts:
        copy = shutil.copytree(folder, folder.with_name("copy"))
        with toy_on_disk(copy, **options) as runtime:
            found.append(ask(runtime, prompt + OPENER, limit=1).reused)
        shutil.rmtree(copy)
    return found


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "first byte": lambda path: flip(path, 0),
    "version": lambda path: flip(path, 7),
    "middle": lambda path: flip(path, path.stat().st_size // 2),
    "last byte": lambda path: flip(path, -1),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path: os.truncate(path, 0),
    "gone": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("victim", range(3), ids=["kv", "snapshot", "record"])
def test_a_damaged_file_costs_one_miss_and_is_replaced(folder, damage, victim):
    stored(folder, CHAT)
    before = files(folder)
    DAMAGE[damage](before[victim])
    with toy_on_disk(folder) as runtime:
        assert ask(runtime, CHAT + OPENER, breakpoints=[700]).reused == 0
        assert runtime.occupancy().pages_running == 0
    assert not set(before) & set(files(folder))
    assert reused(folder, CHAT) == [700]


def test_an_earlier_turn_serves_when_the_latest_is_damaged(folder, caplog):
    stored(folder, CHAT)
    earlier, longer = set(files(folder)), CHAT + text(300, 1)
    stored(folder, longer)
    flip(next(path for path in files(folder, ".pages") if path not in earlier), 99)
    assert reused(folder, longer) == [700]
    assert [record.levelname for record in caplog.records if "damaged" in record.message] == ["WARNING"]


def test_a_shortage_of_file_handles_costs_a_miss_and_no_file(folder, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    stored(folder, CHAT)
    before = set(files(folder))
    monkeypatch.setattr(readers, "open", refuse, raising=False)
    with toy_on_disk(folder) as runtime:
        assert ask(runtime, CHAT + OPENER).reused == 0
    assert before < set(files(folder))


def test_the_folder_may_be_deleted_under_a_server(folder):
    stored(folder, CHAT)
    with toy_on_disk(folder) as runtime:
        ask(runtime, CHAT + text(300, 1), limit=1)
        settle(runtime)
        shutil.rmtree(folder)
        ask(runtime, CHAT + text(600, 1), limit=1)
    assert reused(folder, CHAT + text(600, 1)) == [1300]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("whole_files", range(3))
def test_a_disk_that_fills_during_a_write_costs_that_entry_and_one_warning(folder, monkeypatch, caplog, whole_files):
    stored(folder, CHAT)
    before, create, made = set(files(folder)), folders.Folder.create, []

    def filling(self, name):
        file = create(self, name)
        made.append(name)
        if len(made) > whole_files:
            with open("/dev/full", "wb") as full:
                os.dup2(full.fileno(), file.fileno())
        return file

    with toy_on_disk(folder) as runtime:
        with monkeypatch.context() as patch:
            patch.setattr(folders.Folder, "create", filling)
            for seed in (1, 2):
                ask(runtime, text(700, seed), limit=1)
                assert settle(runtime).disk_failures == seed
        assert set(files(folder)) == before
        ask(runtime, text(700, 3), limit=1)
    assert caplog.text.count(os.strerror(errno.ENOSPC)) == 1
    assert reused(folder, CHAT, text(700, 1), text(700, 3)) == [700, 0, 700]


@pytest.mark.parametrize(("spare_pages", "expected"), [(5, [0, 700]), (-5, [700, 0])])
def test_a_nearly_full_disk_evicts_only_if_that_helps(folder, monkeypatch, spare_pages, expected):
    stored(folder, CHAT)
    usage = shutil.disk_usage(folder)._replace(total=1 << 40, free=folders.SPARE_BYTES + spare_pages * PAGE_BYTES)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: usage)
        stored(folder, text(700, 1))
    assert reused(folder, CHAT, text(700, 1)) == expected


def test_the_least_recently_used_goes_whichever_key_it_has(folder):
    chats, other = [text(700, seed) for seed in range(4)], {"gdn_state_fp16": True}
    stored(folder, chats[0], pages=48)
    stored(folder, chats[1], pages=48, **other)
    stored(folder, chats[2], pages=48)
    with toy_on_disk(folder, pages=48) as runtime:
        assert ask(runtime, [*chats[0], 5], limit=1).reused == 700
        ask(runtime, chats[3], limit=1)
        assert settle(runtime).disk_bytes == sum(path.stat().st_size for path in files(folder)) <= 48 * PAGE_BYTES
    assert reused(folder, chats[0], chats[2], chats[3]) + reused(folder, chats[1], **other) == [700, 700, 700, 0]
    assert len(list(folder.glob("ninfer-kv1-*"))) == 1


def test_a_turn_outlives_the_entry_whose_pages_it_shares(folder):
    turns = [text(700, 0) + text(300 * count, 1) for count in range(3)]
    stored(folder, *turns, pages=25)
    assert reused(folder, *turns) == [0, 0, 1300]


def test_a_smaller_budget_holds_from_the_start_and_an_entry_past_it_evicts_nothing(folder, caplog):
    stored(folder, text(700, 1), CHAT)
    stored(folder, text(2000, 2), pages=15)
    assert reused(folder, text(700, 1), CHAT) == [0, 700]
    assert "larger than --disk-kv-gib" in caplog.text


def test_only_our_own_files_are_ever_deleted(folder, tmp_path):
    stored(folder, CHAT)
    [namespace], later = folder.glob("ninfer-kv1-*"), folder / f"ninfer-kv2-{KEY}"
    outside = tmp_path / "outside"
    for each in (later, outside, folder / "photos"):
        each.mkdir(0o700)
    theirs = [folder / f"{KEY}.pages", namespace / "notes.entry", folder / f"photos/{KEY}.tmp", outside / f"{KEY}.tmp"]
    rubbish, newer = [namespace / f"{KEY}.tmp", namespace / f"{KEY}.pages"], later / f"{KEY}.entry"
    for path in (*theirs, *rubbish, newer):
        path.write_bytes(b"something")
    links = [folder / f"ninfer-kv1-{KEY}", namespace / f"{FIRST}.tmp"]
    for link, target in zip(links, (outside, theirs[-1]), strict=True):
        link.symlink_to(target)
    stored(folder)
    assert [path.exists() for path in (*rubbish, newer)] == [False, False, True]
    stored(folder, pages=1e-4)
    assert not newer.exists()
    assert set(namespace.iterdir()) == {theirs[1], links[1]}
    assert all(path.exists() for path in (*theirs, *links))


def test_everything_is_private_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        stored(folder, CHAT)
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (folder, *folder.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_folder_that_is_not_private_is_refused(folder, monkeypatch):
    def refused(path, complaint, advice=""):
        with pytest.raises(NinferError, match=f"{complaint}; {advice}give --disk-kv-path"):
            toy_on_disk(path)

    folder.mkdir()
    (folder / "file").touch()
    refused(folder / "file", "it is not a folder")
    refused(folder / "file/below", "not a directory")
    for mode in (0o770, 0o1707):
        folder.chmod(mode)
        refused(folder, "others can write to it", "run chmod 700 on it, or ")
    folder.chmod(0o700)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    refused(folder, "it belongs to another user")


def test_a_second_server_leaves_a_write_alone_and_then_finds_its_entry(folder, monkeypatch):
    with toy_on_disk(folder) as first:
        with held_up(monkeypatch, "write_page") as writing:
            ask(first, CHAT, limit=1)
            settle(first, writing.is_set)
            second = toy_on_disk(folder)
        with second as second:
            settle(first)
            settle(second, lambda: second.occupancy().disk_entries)
            assert ask(second, CHAT + OPENER).reused == 700


def test_servers_that_write_at_once_lose_nothing(folder):
    def serve(seed):
        stored(folder, CHAT, *(CHAT + text(300, 10 * seed + index) for index in range(3)))

    threads = [threading.Thread(target=serve, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(files(folder, ".entry")) == 1 + 9
    chats = [CHAT + text(300, 10 * seed + index) for seed in range(3) for index in range(3)]
    with toy_on_disk(folder) as runtime:
        assert [ask(runtime, chat + OPENER, limit=1).reused for chat in chats] == [1000] * 9


def test_a_record_of_version_1_is_read_and_written_as_documented():
    record = Record.parse("name", sealed(VERSION_1), KEY)
    addresses = [DiskAddress(f"{FIRST}.pages", 3, 0x12345678), DiskAddress(f"{SECOND}.pages", 0, 0xFFFFFFFF)]
    assert (record.tokens.tolist(), record.snapshot_pages, record.addresses()) == ([7, -2], 1, addresses)
    assert Record.of(record.key, addresses).encode(KEY) == sealed(VERSION_1)


def test_a_changed_record_is_refused_or_still_names_only_blocks():
    chance, whole, accepted = random.Random(0), sealed(VERSION_1), 0
    twice = sealed(VERSION_1[:-24] + VERSION_1[-48:-24])
    for data in (twice, *(whole[:end] for end in range(len(whole))), whole + b"\0"):
        with pytest.raises(DamagedError):
            Record.parse("name", data, KEY)
    for _ in range(500):
        at, noise = chance.randrange(len(VERSION_1)), chance.choice([b"../", b"\xff" * 4, b"\0" * 4, b"\x80"])
        body = VERSION_1[:at] + noise + VERSION_1[at + len(noise) :]
        try:
            record = Record.parse("name", sealed(body), KEY)
        except DamagedError:
            continue
        accepted += 1
        assert (record.encode(KEY), len(record.addresses())) == (sealed(body), 2)
        assert all(folders.FILE_NAME.fullmatch(block) for block in record.blocks)
    assert 0 < accepted < 500
