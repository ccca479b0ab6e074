"""Images as people save them."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, features

from ninfer_cli.media.clips import plan_image
from ninfer_cli.media.errors import MediaError, TooLargeError
from ninfer_cli.media.images import decode_image, image_size
from tests.media.samples import frames_of, pattern, recipe, saved
from tests.text.samples import quick

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
FLAG = Image.fromarray(np.array([[RED] * 16 + [BLUE] * 16] * 16, np.uint8))


def halves(data):
    pixels = np.asarray(decode_image(data)).astype(int)
    assert pixels.shape == (16, 32, 3)
    return pixels[8, [4, 27]]


def split(left, right, dtype=np.uint8):
    return Image.fromarray(np.array([[left] * 16 + [right] * 16] * 16, dtype))


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *(("RGB", format) for format in ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "BMP")),
        *[("P", "PNG"), ("RGBA", "WEBP"), ("CMYK", "JPEG")],
    ],
)
def test_colours_survive(mode, format):
    if format == "AVIF" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    assert np.abs(halves(saved(FLAG.convert(mode), format)) - [RED, BLUE]).max() <= 6


@pytest.mark.parametrize(
    ("image", "format", "options", "expected"),
    [
        (split((0, 0, 0, 0), (0, 0, 255, 128)), "PNG", {}, [WHITE, (127, 127, 255)]),
        (split((0, 0), (40, 255)), "PNG", {}, [WHITE, [40] * 3]),
        (FLAG, "PNG", {"transparency": RED}, [WHITE, BLUE]),
        (split((9, 9, 9, 0), (*BLUE, 255)), "GIF", {}, [WHITE, BLUE]),
        (split((9, 9, 9, 0), (*BLUE, 255)).quantize(), "PNG", {}, [WHITE, BLUE]),
        (split(30, 200), "JPEG", {}, [[30] * 3, [200] * 3]),
        (split(False, True, bool), "PNG", {}, [[0] * 3, WHITE]),
        (split(30 * 257, 200 * 257, np.uint16), "PNG", {}, [[30] * 3, [200] * 3]),
        (split(7, 200 * 257, np.uint16), "PNG", {"transparency": 7}, [WHITE, [200] * 3]),
        (FLAG, "GIF", {"save_all": True, "append_images": [FLAG.rotate(180)]}, [RED, BLUE]),
        (FLAG, "JPEG", {"exif": b"Exif\0\0II*\0\xff\xff\xff\x7f", "subsampling": 0}, [RED, BLUE]),
    ],
)
def test_alpha_grey_depth_and_animation(image, format, options, expected):
    assert np.abs(halves(saved(image, format, **options)) - expected).max() <= 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photograph_is_turned_upright(format):
    upright = pattern(64, 96)
    stored = {2: upright[:, ::-1], 3: np.rot90(upright, 2), 6: np.rot90(upright), 8: np.rot90(upright, -1)}
    for orientation, pixels in stored.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(format, {})
        planned = plan_image(saved(pixels, format, exif=exif, **options), recipe("image", min_pixels=1))
        [image_input] = planned.decode()
        assert (image_input.rows, image_input.columns, planned.outline.tokens) == (2, 3, 6)
        assert np.abs(frames_of(image_input).astype(int) - upright).max() <= 4


@pytest.mark.parametrize("format", ["EPS", "PPM", "ICO", "TIFF"])
def test_other_formats_are_refused(format):
    with pytest.raises(MediaError, match="it is no PNG"):
        image_size(saved(FLAG, format))


@pytest.mark.parametrize(("width", "height"), [(8193, 8192), (60_000, 60_000), (201, 1)])
def test_a_size_past_the_limits_is_refused_from_the_header(width, height):
    data = saved(FLAG)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    with pytest.raises(TooLargeError):
        image_size(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@quick
@given(
    format=st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "BMP"]),
    changes=st.dictionaries(st.integers(0, 999), st.integers(0, 255), max_size=4),
    cut=st.none() | st.integers(0, 999),
)
def test_damage_gives_an_image_or_one_line(format, changes, cut):
    data = bytearray(saved(pattern(12, 12), format))
    for at, byte in changes.items():
        data[at % len(data)] = byte
    try:
        outcome = decode_image(bytes(data[:cut])).mode
    except MediaError as error:
        outcome = str(error)
    assert outcome == "RGB" or (outcome.startswith(("it ", "one ")) and "\n" not in outcome)
