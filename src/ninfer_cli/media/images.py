"""Decodes images as people save them, to what a viewer would show."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ninfer_cli.media import limits
from ninfer_cli.media.errors import MediaError, TooLargeError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "BMP")
"""Pillow reads many more, but one by running Ghostscript, and TIFF with a library that writes to stderr."""


def image_size(data: bytes) -> tuple[int, int]:
    """Read (width, height) from the header. EXIF rotation may later swap them."""
    with _opened(data) as image:
        return image.size


def decode_image(data: bytes) -> Image.Image:
    """Decode to upright RGB, with white behind what is transparent. An animation gives its first frame."""
    with _opened(data) as image:
        image.load()
        with suppress(Exception):  # Viewers pass over damaged EXIF too.
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):
            return _eight_bits(image).convert("RGB")
        if not image.has_transparency_data:
            return image.convert("RGB")
        layer, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        page.paste(layer, mask=layer)
        return page


def _eight_bits(grey: Image.Image) -> Image.Image:
    """Scale 16-bit grey to 8 bits. Pillow's own conversion clips at 255."""
    values = np.asarray(grey)
    levels = (values >> 8).astype(np.uint8)
    if "transparency" in grey.info:
        levels[values == grey.info["transparency"]] = 255
    return Image.fromarray(levels)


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
        raise MediaError("it is no PNG, JPEG, WebP, GIF, AVIF or BMP; save it as one of those") from None
    except Exception:  # Pillow's readers raise whatever their parsing runs into.
        raise MediaError("it is damaged or cut short; save it again") from None
