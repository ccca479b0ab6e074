"""A Hugging Face Hub on the loopback interface, which can be told to misbehave."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote

from huggingface_hub import constants

COMMIT = "c0ffee" * 6 + "abcd"
REPOSITORY = "someone/tiny"
TOKEN = "hf_made_up"
LARGE = (".safetensors", ".ninfer", ".gguf")
RENAMED = "someone/before"
"""An earlier name of the repository, which redirects to it."""
PAGE_ENTRIES = 3


class MockHub(ThreadingHTTPServer):
    """Serves `files` of one repository, and lists them in pages.

    As on the Hub, every file is redirected, and large ones state a digest.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.commit = COMMIT
        self.branches = ["main"]
        self.requests = []
        """The path of every request."""
        self.api_faults = []
        """One for each coming call of the API: None, (status, headers), or the bytes of an answer."""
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


def _git_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def _entry(name, data):
    entry = {"type": "file", "oid": _git_id(data), "size": len(data), "path": name}
    if name.endswith(LARGE):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return entry


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        self.server.authorisations.add(self.headers["Authorization"])
        self.server.requests.append(self.path)
        path, _, query = self.path.partition("?")
        if path.startswith("/storage/"):
            name = unquote(path.removeprefix("/storage/"))
            return self._content(name, self.server.files.get(name))
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(resolve|revision|tree)/([^/]+)/?(.*)", path)
        repository, verb, revision, name = map(unquote, route.groups())
        if repository == RENAMED:
            return self._reply(307, {"Location": self.path.replace(RENAMED, REPOSITORY)})
        if repository.lower() != REPOSITORY:
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        if revision not in (*self.server.branches, self.server.commit):
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if verb != "resolve":
            return self._api(verb, parse_qs(query))
        if (data := self.server.files.get(name)) is None:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.server.commit})
        headers = {"Location": f"{self.server.storage_url}/storage/{quote(name)}", "X-Repo-Commit": self.server.commit}
        if name.endswith(LARGE):
            headers |= {"X-Linked-Size": len(data), "X-Linked-ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        else:
            headers["X-Linked-ETag"] = f'"{_git_id(data)}"'
        return self._reply(302, headers)

    def _api(self, verb, query):
        match self.server.api_faults.pop(0) if self.server.api_faults else None:
            case (int(status), headers):
                return self._reply(status, headers)
            case bytes(body):
                return self._reply(200, body=body)
        if verb == "revision":
            return self._reply(200, body=json.dumps({"id": REPOSITORY, "sha": self.server.commit}).encode())
        files = self.server.files
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        entries = [{"type": "directory", "oid": COMMIT, "size": 0, "path": name} for name in folders]
        recursive = query.get("recursive", [""])[0].lower() == "true"
        entries += [_entry(name, data) for name, data in files.items() if recursive or "/" not in name]
        first, headers = int(query.get("cursor", [0])[0]), {}
        if first + PAGE_ENTRIES < len(entries):
            following = f"{self.path.partition('?')[0]}?recursive={recursive}&cursor={first + PAGE_ENTRIES}"
            headers["Link"] = f'<{self.server.storage_url}{following}>; rel="next"'
        return self._reply(200, headers, json.dumps(entries[first : first + PAGE_ENTRIES]).encode())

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
        etag = hashlib.sha256(data).hexdigest() if name.endswith(LARGE) else _git_id(data)
        about = {"X-Repo-Commit": self.server.commit, "ETag": f'"{etag}"'} if self.command == "HEAD" else {}
        return self._reply(206 if headers else 200, headers | about, data[first:end], sent)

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
