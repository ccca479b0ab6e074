"""A Hugging Face Hub on the loopback interface, which can be told to misbehave."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT = "c0ffee" * 6 + "abcd"
REPOSITORY = "someone/tiny"
TOKEN = "hf_made_up"
LARGE = (".safetensors", ".ninfer")


class MockHub(ThreadingHTTPServer):
    """Serves `files` of one repository. As on the Hub, every file is redirected, and large ones state a digest."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.storage_url = self.url
        self.faults = []
        """One for each coming GET of content: a status, (status, headers), ("cut", bytes to send), "flip" or
        "ignore range"."""
        self.downloads = []
        """(file, first byte) of each GET of content."""
        self.sent_bytes = 0
        self.authorisations = set()

    def handle_error(self, request, client_address):
        """Clients hang up in mid-transfer on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        self.server.authorisations.add(self.headers["Authorization"])
        folder, _, name = self.path.rpartition("/")
        data = self.server.files.get(name)
        if folder == "/storage":
            self._content(name, data)
        elif not folder.startswith(f"/{REPOSITORY}/"):
            self._reply(401)
        elif data is None or folder.rpartition("/")[2] not in ("main", COMMIT):
            self._reply(404)
        else:
            headers = {"Location": f"{self.server.storage_url}/storage/{name}", "X-Repo-Commit": COMMIT}
            if name.endswith(LARGE):
                headers |= {"X-Linked-Size": len(data), "X-Linked-ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
            self._reply(302, headers)

    def _content(self, name, data):
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        first, end = int(first), int(last) + 1 if last else len(data)
        fault = None
        if self.command == "GET":
            self.server.downloads.append((name, first))
            fault = self.server.faults.pop(0) if self.server.faults else None
        sent = None
        match fault:
            case int(status):
                return self._reply(status)
            case (int(status), headers):
                return self._reply(status, headers)
            case ("cut", count):
                sent = count
            case "flip":
                data = data[:-1] + bytes([data[-1] ^ 1])
            case "ignore range":
                first, end, last = 0, len(data), ""
        headers = {"Content-Range": f"bytes {first}-{end - 1}/{len(data)}"} if first or last else {}
        self.server.sent_bytes += end - first
        return self._reply(206 if headers else 200, headers, data[first:end], sent)

    def _reply(self, status, headers=None, body=b"", sent=None):
        self.send_response(status)
        for key, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])


@contextmanager
def running():
    """A `MockHub` that answers until the block ends."""
    with MockHub() as hub:
        thread = threading.Thread(target=hub.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()


@contextmanager
def as_the_hub(monkeypatch, folder):
    """Run a `MockHub`, point ninfer at it, and keep models and caches under `folder`."""
    with running() as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "NINFER_MODEL_DIR": str(folder / "models")}
        for name, value in {**settings, "NO_PROXY": "*", "no_proxy": "*"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("ninfer_cli.artifact.hub.download.PAUSES", (0, 0))
        yield hub
