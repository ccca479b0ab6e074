"""Reads frames from a video in memory. FFmpeg gets no way to open anything else."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from PIL import Image

from ninfer_cli.media import limits
from ninfer_cli.media.errors import MediaError, TooLargeError

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video import VideoFrame, VideoStream

CONTAINERS = ("mov", "matroska", "avi", "mpegts", "gif")
"""These are FFmpeg's names, in which "mov" is MP4 too, and "matroska" WebM. None is a playlist."""
DECODERS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mpeg2video", "mjpeg", "prores", "ffv1", "gif")
_THREADS = 4
_USUAL_RATE = 24
_MAX_MISSING_FRAMES = 16
"""A video that was cut between key frames has a few packets that give no frame."""


@dataclass(frozen=True)
class VideoInfo:
    width: int
    height: int
    """The sides are as stored, before rotation."""
    frames: int
    rate: float
    times: Sequence[float] | None
    """When each frame is shown, unless that follows from the rate."""


def probe_video(data: bytes, budget: limits.Budget) -> VideoInfo:
    """Count and time the frames from the packets, without decoding. Headers may lack the count or get it wrong."""
    with _opened(data) as (container, stream):
        width, height = stream.codec_context.width, stream.codec_context.height
        if not width * height:
            raise MediaError(f"its frames are damaged or have over {limits.MAX_FRAME_PIXELS:,} pixels; encode it again")
        limits.check_size(width, height, limits.MAX_FRAME_PIXELS)
        stamps = []
        for packet in container.demux(stream):
            budget.check_time()
            if packet.size and not packet.is_discard:
                stamps.append(packet.pts)
            if len(stamps) > limits.MAX_FRAMES:
                raise TooLargeError(f"it has more than {limits.MAX_FRAMES:,} frames; shorten it")
        if not stamps:
            raise MediaError("it has no frames; encode it again")
        rate = float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
        known = sorted(stamp for stamp in stamps if stamp is not None)
        times = [float((stamp - known[0]) * (stream.time_base or 0)) for stamp in known]
        uneven = len(known) == len(stamps) and any(abs(time * rate - at) > 1 for at, time in enumerate(times))
        return VideoInfo(width, height, len(stamps), rate, times if uneven and times[-1] else None)


def decode_frames(data: bytes, indices: Sequence[int], budget: limits.Budget) -> Iterator[Image.Image]:
    """The frames at these rising indices, upright and one at a time."""
    wanted, last = Counter(indices), None
    with _opened(data) as (container, stream):
        stream.codec_context.options = {"max_pixels": str(limits.MAX_FRAME_PIXELS)}
        stream.codec_context.thread_count = _THREADS
        stream.thread_type = "AUTO"
        for at, frame in enumerate(container.decode(stream)):
            budget.check_time()
            last = at, frame
            if at in wanted:
                yield from [_upright(frame)] * wanted.pop(at)
            if not wanted:
                return
        if last is None or indices[-1] - last[0] > _MAX_MISSING_FRAMES:
            raise MediaError("it is damaged or cut short; encode it again")
        yield from [_upright(last[1])] * wanted.total()


def _upright(frame: "VideoFrame") -> Image.Image:
    from av.video.reformatter import VideoReformatter

    # The frame's own methods would leave a converter, with a thread for each core, in the calling thread.
    image = Image.fromarray(VideoReformatter().reformat(frame, format="rgb24").to_ndarray())
    return image.rotate(90 * round(frame.rotation / 90), expand=True)


@contextmanager
def _opened(data: bytes) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    try:
        import av
    except ImportError:
        raise MediaError("video needs PyAV; in ninfer's checkout run: pip install '.[video]'") from None
    options = {
        "format_whitelist": ",".join(CONTAINERS),
        "codec_whitelist": ",".join(DECODERS),
        "protocol_whitelist": "none",
        "max_pixels": str(limits.MAX_FRAME_PIXELS),
    }
    try:
        container = av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise MediaError("it is no whole MP4, MOV, WebM, MKV, AVI, MPEG-TS or GIF; save it as one of those") from None
    with container:
        moving = (one for one in container.streams.video if not one.disposition & av.stream.Disposition.attached_pic)
        stream = next(moving, None)
        if stream is None or stream.codec_context is None or stream.codec_context.name not in DECODERS:
            raise MediaError("it has no video in a codec that is read here; encode it as H.264")
        try:
            yield container, stream
        except (av.FFmpegError, OSError, ValueError, IndexError):
            raise MediaError("it is damaged or cut short; encode it again") from None
