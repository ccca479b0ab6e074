"""Containers, sampling in time, and what FFmpeg may not do."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ninfer_cli.media import limits
from ninfer_cli.media.clips import plan_video
from ninfer_cli.media.errors import BudgetError, MediaError
from tests.media.samples import filmed, frames_of, movie, pattern, png, recipe, site
from tests.support.waiting import eventually
from tests.text.samples import quick

H264 = "libx264", "yuv420p"


def greys(count):
    return [np.full((64, 96, 3), 8 * at, np.uint8) for at in range(count)]


def watch(data, max_tokens=16_384):
    """The times of the images, and all their frames."""
    planned = plan_video(data, recipe("video", max_tokens), limits.Budget())
    image_inputs = list(planned.decode())
    assert [image_input.tokens for image_input in image_inputs] == [planned.outline.tokens_per_image] * len(
        planned.outline.times
    )
    return planned.outline.times, np.concatenate([frames_of(image_input) for image_input in image_inputs])


def numbers(frames):
    return np.rint(frames.mean((1, 2, 3)) / 8).tolist()


@pytest.mark.parametrize(
    "kind",
    [
        ("mp4", *H264),
        ("mpegts", *H264),
        ("mov", "mjpeg", "yuvj420p"),
        ("webm", "libvpx", "yuv420p"),
        ("webm", "libvpx-vp9", "yuv420p"),
        ("avi", "mpeg4", "yuv420p"),
        ("gif", "gif", "gray"),
    ],
    ids=lambda kind: "-".join(kind[:2]),
)
def test_two_frames_a_second_come_from_any_container(kind):
    times, frames = watch(filmed(greys(30), *kind))
    assert numbers(frames) == [0, 6, 12, 17, 23, 29]
    assert times == pytest.approx([0.3, 1.45, 2.6])


@pytest.mark.parametrize(("count", "expected"), [(1, [0, 0]), (3, [0, 1, 2, 2]), (25, [0, 6, 12, 18, 24, 24])])
def test_the_last_frame_completes_its_pair(count, expected):
    assert numbers(watch(filmed(greys(count)))[1]) == expected


def test_no_thread_of_ffmpeg_outlives_a_video():
    """Each of a server's workers would keep one for every core, and a later fork would hang on them."""

    def foreign_threads():
        return {each.id for each in psutil.Process().threads()} - {each.native_id for each in threading.enumerate()}

    data, before = filmed(greys(4)), foreign_threads()
    with ThreadPoolExecutor(1) as worker:
        worker.submit(watch, data).result()
        eventually(lambda: foreign_threads() <= before)


def test_a_recording_with_pauses_is_sampled_by_time():
    times, frames = watch(filmed(greys(6), stamps=[0, 1, 2, 3, 20, 30]))
    assert numbers(frames) == [0, 3, 3, 3, 4, 5]
    assert times == pytest.approx([0.3, 1.5, 2.7])


@pytest.mark.parametrize("quarters", [1, 2, -1])
def test_a_phone_s_video_is_turned_upright(quarters):
    upright = np.zeros((64, 96, 3), np.uint8)
    upright[:32, :32] = 255
    stored = np.ascontiguousarray(np.rot90(upright, -quarters))
    frames = watch(filmed([stored] * 2, "mov", *H264, rotation=90 * quarters))[1]
    assert np.abs(frames.astype(int) - upright).mean() < 4


def test_a_small_budget_takes_fewer_frames_and_keeps_them_legible():
    times, frames = watch(filmed([np.zeros((256, 256, 3), np.uint8)] * 20, rate=1), max_tokens=64)
    assert (len(times), frames.shape) == (4, (8, 128, 128, 3))


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    stream = filmed(greys(10), "mpegts", *H264)
    (tmp_path / "secret.ts").write_bytes(stream)
    monkeypatch.chdir(tmp_path)
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    with site() as web:
        web.pages["/secret.ts"] = stream
        lists = hls.format(f"{web.url}/secret.ts"), hls.format("secret.ts"), "ffconcat version 1.0\nfile secret.ts\n"
        for data in (*map(str.encode, lists), png(), b""):
            with pytest.raises(MediaError, match="it is no whole MP4"):
                watch(data)
        assert not web.connections


@pytest.mark.parametrize(
    ("limit", "value", "complaint"),
    [
        ("MAX_FRAMES", 29, "more than 29 frames"),
        ("MAX_FRAME_PIXELS", 64 * 96 - 1, "6,143"),
        ("MAX_SECONDS", -1, "took over"),
    ],
)
def test_limits_hold_before_decoding(monkeypatch, limit, value, complaint):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises((MediaError, BudgetError), match=complaint):
        plan_video(movie(), recipe("video"), limits.Budget())


def test_frames_cannot_grow_past_the_limit_midway(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FRAME_PIXELS", 128 * 128)
    large = [np.zeros((256, 256, 3), np.uint8)] * 30
    data = filmed(greys(30) * 3, "mpegts", *H264) + filmed(large, "mpegts", *H264, stamps=range(90, 120))
    with pytest.raises(MediaError, match="damaged"):
        watch(data)


def test_a_codec_off_the_list_and_a_missing_library_are_named(monkeypatch):
    with pytest.raises(MediaError, match=r"encode it as H\.264"):
        watch(filmed(greys(2), "avi", "huffyuv", "rgb24"))
    data = movie()
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MediaError, match=r"pip install '\.\[video\]'"):
        watch(data)


SMALL = [
    filmed([pattern(32, 32, at) for at in range(6)], *kind) for kind in (("mp4", *H264), ("avi", "mpeg4", H264[1]))
]


@settings(quick, max_examples=60)
@given(
    data=st.sampled_from([0, 1]).map(SMALL.__getitem__),
    changes=st.dictionaries(st.integers(0, 9999), st.integers(0, 255), max_size=6),
    cut=st.none() | st.integers(0, 9999),
)
def test_damage_gives_frames_or_one_line(data, changes, cut):
    data = bytearray(data)
    for at, byte in changes.items():
        data[at % len(data)] = byte
    try:
        outcome = len(watch(bytes(data[:cut]), max_tokens=64)[1])
    except MediaError as error:
        outcome = str(error)
    assert outcome in (2, 4, 6, 8) or (outcome.startswith(("it", "one ")) and "\n" not in outcome)
