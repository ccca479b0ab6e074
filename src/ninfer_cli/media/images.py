"""Decodes images as people save them, to what a viewer would show."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ninfer_cli.media import limits
from ninfer_cli.media.errors import MediaError, TooLargeError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
"""Pillow reads many more, one of them by running Ghostscript."""


def image_size(data: bytes) -> tuple[int, int]:
    """From the header alone, so the sides may be swapped."""
    with _opened(data) as image:
        return image.size


def decode_image(data: bytes) -> Image.Image:
    """Upright RGB, with white behind what is transparent. Of an animation, the first frame."""
    with _opened(data) as image:
        image.load()
        with suppress(Exception):  # Viewers pass over damaged EXIF too.
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return _eight_bits(image).convert("RGB")
        if not image.has_transparency_data:
            return image.convert("RGB")
        layer, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        page.paste(layer, mask=layer)
        return page


def _eight_bits(grey: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255. Types of 32 bits have no agreed white, so their range is stretched."""
    values = np.nan_to_num(np.array(grey, np.float32), copy=False, posinf=0, neginf=0)
    black, white = (0.0, 65535.0) if grey.mode.startswith("I;16") else (float(values.min()), float(values.max()))
    if "transparency" in grey.info:
        values[values == grey.info["transparency"]] = white
    values -= black
    values *= 255 / (white - black or 1)
    return Image.fromarray(values.round().astype(np.uint8))


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    Image.init()
    try:
        with Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            limits.check_size(*image.size, limits.MAX_IMAGE_PIXELS)
            yield image
    except MediaError:
        raise
    except Image.DecompressionBombError:
        raise TooLargeError(f"it has more than {limits.MAX_IMAGE_PIXELS:,} pixels; scale it down") from None
    except UnidentifiedImageError:
        raise MediaError("it is no PNG, JPEG, WebP, GIF, AVIF, BMP or TIFF; save it as one of those") from None
    except Exception:  # Pillow's readers raise whatever their parsing runs into.
        raise MediaError("it is damaged or cut short; save it again") from None
