"""Made-up images and videos, a frontend that reads them, and a web server that holds them."""

import base64
import io
import json
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
from PIL import Image

from ninfer_cli.engine.options import RuntimeOptions, VisionOptions
from ninfer_cli.engine.request.frontend import Frontend
from ninfer_cli.media.preprocessor import FILES, PatchGeometry, read_preprocessor
from tests.support.tiny_model import tiny_model

GEOMETRY = PatchGeometry(patch_size=16, frames=2, merge=2)
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


def recipe(kind, max_tokens=16_384, **file):
    return read_preprocessor({FILES[kind]: json.dumps(file).encode()}.get, kind, GEOMETRY, max_tokens)


def frontend(max_merged=16_384, template=None):
    return Frontend.of(tiny_model(vision=True), template, RuntimeOptions(vision=VisionOptions(max_merged=max_merged)))


def pattern(height, width, seed=0):
    """Every pixel differs from its neighbours, by arithmetic that no library's version can change."""
    y, x, channel = np.ogrid[:height, :width, :3]
    return ((x * (3 + channel) + y * (7 - channel) + x * y // 5 + seed * 41) % 256).astype(np.uint8)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


@cache
def png(seed=0, height=256, width=256):
    """By default of 64 tokens."""
    return saved(pattern(height, width, seed), compress_level=1)


def filmed(frames, container="matroska", codec="ffv1", pixels="bgr0", *, rate=10, rotation=0, stamps=None):
    """Lossless by default. `stamps` are in frames."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate)
        (stream.height, stream.width, _), stream.pix_fmt = frames[0].shape, pixels
        if rotation:
            stream.set_display_rotation(rotation)
        for stamp, array in zip(stamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(array, format="rgb24")
            frame.pts, frame.time_base = stamp, Fraction(1, rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


@cache
def movie():
    """Three seconds, which become three images of 6 tokens."""
    return filmed([pattern(64, 96, at) for at in range(30)])


def uri(data):
    return "data:application/octet-stream;base64," + base64.b64encode(data).decode()


def part(data, kind="image"):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": uri(data) if isinstance(data, bytes) else data}}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": [text(one) if isinstance(one, str) else one for one in parts]}


def frames_of(image_input):
    """[frames, height, width, channels], put together a patch at a time."""
    frames = np.zeros((2, image_input.rows * 32, image_input.columns * 32, 3), np.uint8)
    for row, column, patch in np.ndindex(image_input.patches.shape[:3]):
        top, left = row * 32 + patch // 2 * 16, column * 32 + patch % 2 * 16
        tile = image_input.patches[row, column, patch].reshape(3, 2, 16, 16)
        frames[:, top : top + 16, left : left + 16] = np.moveaxis(tile, 0, -1)
    return frames


class Site(ThreadingHTTPServer):
    """`pages` holds, by path, a body or a function that writes the whole answer."""

    def __init__(self, address):
        super().__init__((address, 0), _Handler)
        self.pages, self.requests, self.connections = {}, [], 0
        self.port = self.server_address[1]
        self.url = f"http://{address}:{self.port}"

    def server_bind(self):
        """The inherited one looks the address up by name."""
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def verify_request(self, request, client_address):
        self.connections += 1
        return True


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.headers)
        page = self.server.pages.get(self.path)
        with suppress(OSError):
            if callable(page):
                page(self.wfile.write)
            else:
                self.wfile.write(b"HTTP/1.0 404 No\r\n\r\n" if page is None else b"HTTP/1.0 200 OK\r\n\r\n" + page)

    def log_message(self, *arguments):
        pass


@contextmanager
def site(address="127.0.0.1", tls=None):
    with Site(address) as server:
        if tls is not None:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
