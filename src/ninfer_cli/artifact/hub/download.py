"""Lists the files of a Hugging Face repository and downloads them, with resuming and checksums.

`hf_hub_download` is not used because it writes to a fresh temporary file, so a new run cannot resume an interrupted
download. The cost is that files do not come by Xet and do not enter the shared Hugging Face cache.
"""

import hashlib
import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote

import httpx
from huggingface_hub import constants, get_token, hf_hub_url

from ninfer_cli.artifact.hub.folder import partial_path
from ninfer_cli.artifact.hub.quants import SourceFile
from ninfer_cli.base.errors import NinferError
from ninfer_cli.base.files import require_disk_space
from ninfer_cli.base.json import parse_json
from ninfer_cli.base.progress import Progress
from ninfer_cli.base.validate import MalformedError, as_list, as_mapping, quoted

TIMEOUT = httpx.Timeout(120, connect=15)
PAUSES = (1.0, 2.0, 4.0)
"""The seconds to wait before each retry. An attempt that receives new bytes starts the list again."""
RATE_LIMIT_PAUSE = 60
"""Seconds to wait after a 429 that names no time."""
MAX_PAUSE = 900
"""The longest wait in seconds. The Hub counts requests in windows of five minutes, so a far longer one is an error."""
HASH_BLOCK = 8 << 20
MAX_PAGES = 100
"""A page of a listing has up to 1,000 files."""
COMMIT, SHA256 = re.compile("[0-9a-f]{40}"), re.compile("[0-9a-f]{64}")

log = logging.getLogger("ninfer")
Result = TypeVar("Result")


class _TransientError(Exception):
    """A failure that is worth a retry. `wait` is the delay that the server asks for, in seconds."""

    def __init__(self, reason: str, wait: int = 0) -> None:
        super().__init__(reason)
        self.wait = wait


def _requested_wait(response: httpx.Response) -> int:
    """Return the seconds in `Retry-After`, which may be a date, or else those until the Hub's `RateLimit` resets."""
    after = response.headers.get("retry-after", "")
    if re.fullmatch("[0-9]{1,18}", after):
        return int(after)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(after):
            return max(0, mktime_tz(date) - int(time.time()))
    if response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
        return 0
    reset = re.search(r";\s*t=([0-9]{1,18})", response.headers.get("ratelimit", ""))
    return int(reset[1]) if reset else RATE_LIMIT_PAUSE


def file_sha256(path: Path, progress: Progress, name: str | None = None) -> str:
    with path.open("rb") as file:
        return _hash(file, f"Checking {name or path.name}", progress).hexdigest()


def _hash(file: BinaryIO, phase: str, progress: Progress) -> "hashlib._Hash":
    digest, total = hashlib.sha256(), os.fstat(file.fileno()).st_size
    file.seek(0)
    if total:
        progress(phase, 0, total, "B")
    while block := file.read(HASH_BLOCK):
        digest.update(block)
        progress(phase, file.tell(), total, "B")
    return digest


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


def _token() -> str | None:
    """One that cannot be sent is refused here, as the HTTP client's own error would quote it."""
    if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
        return None
    with suppress(UnicodeDecodeError):
        if (token := get_token()) is None or (token.isascii() and token.isprintable()):
            return token
    raise NinferError("the Hugging Face token is not plain ASCII text; set HF_TOKEN anew, or run `hf auth login`")


def _listed_file(entry: object, commit: str) -> SourceFile | None:
    """Read an entry of a listing. A folder gives None."""
    match entry:
        case {"type": "file", "path": str(name), "size": int(size), "oid": str(oid)} if size >= 0:
            if not name.isprintable():
                return None
            if any(part in ("", ".", "..") or PureWindowsPath(part).name != part for part in name.split("/")):
                return None  # It would lead out of a folder, if only on Windows.
            match entry:
                case {"lfs": {"oid": str(digest)}} if SHA256.fullmatch(digest):
                    return SourceFile(name, commit, size, digest, digest)
            return SourceFile(name, commit, size, None, oid)
        case {"type": str(kind)} if kind != "file":
            return None
    raise MalformedError(f"it has the entry {quoted(entry)}")


class _Partial:
    """The bytes that have arrived so far, and their digest."""

    def __init__(self, file: BinaryIO, name: str, progress: Progress) -> None:
        self._file = file
        self.digest = _hash(file, f"Checking {name}", progress)
        self.size = file.tell()

    def append(self, data: bytes) -> None:
        self._file.write(data)
        self.digest.update(data)
        self.size += len(data)

    def clear(self) -> None:
        self._file.truncate(0)
        self.digest, self.size = hashlib.sha256(), 0


class Repository:
    """A model repository on the Hub, or at `HF_ENDPOINT`. It uses the token that `hf auth login` or `HF_TOKEN` gave."""

    def __init__(self, id: str) -> None:
        if constants.HF_HUB_OFFLINE:
            raise NinferError(f"cannot fetch {id} while HF_HUB_OFFLINE is set; unset it, or name a local model")
        self.id = id
        # Compression would hide a file's size and spoil ranges. httpx drops the token at a redirect to another host.
        headers = {"Accept-Encoding": "identity", "User-Agent": "ninfer"}
        if token := _token():
            headers["Authorization"] = f"Bearer {token}"
        try:
            self._client = httpx.Client(headers=headers, timeout=TIMEOUT)
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise NinferError(f"cannot connect: {error}; check the proxy, certificate and token settings") from None

    def close(self) -> None:
        self._client.close()

    def files(self, revision: str) -> list[SourceFile]:
        """List every file at the commit that a branch, tag or commit names now."""
        base = f"{_endpoint() or constants.ENDPOINT}/api/models/{self.id}"
        try:
            about, _ = self._page(f"{base}/revision/{quote(revision, safe='')}", revision)
            commit = as_mapping(about, "its description").get("sha")
            if not isinstance(commit, str) or not COMMIT.fullmatch(commit):
                raise MalformedError("it names no commit")
            files: list[SourceFile] = []
            query: str | None = "recursive=true"
            for _ in range(MAX_PAGES):
                entries, query = self._page(f"{base}/tree/{commit}?{query}", revision)
                listed = (_listed_file(entry, commit) for entry in as_list(entries, "a page", may_be_empty=True))
                files += filter(None, listed)
                if query is None:
                    return files
            raise MalformedError(f"it has more pages than the limit of {MAX_PAGES}")
        except MalformedError as error:
            raise NinferError(f"cannot list {self.id}: {error}; check HF_ENDPOINT and proxies") from None

    def describe(self, name: str, revision: str) -> SourceFile | None:
        """A file as the Hub describes it, or None if there is no such file at that revision."""
        headers = self._with_retries(name, lambda: self._head(name, revision))
        if headers is None:
            return None
        commit = headers.get("x-repo-commit", "")
        size = headers.get("x-linked-size") or headers.get("content-length", "")
        if not COMMIT.fullmatch(commit) or not re.fullmatch("[0-9]{1,18}", size):
            raise NinferError(
                f"the server gave no commit or size for {name} of {self.id}; check HF_ENDPOINT and proxies"
            )
        digest = re.fullmatch('"?([0-9a-f]{64})"?', headers.get("x-linked-etag", ""))
        return SourceFile(name, commit, int(size), digest[1] if digest else None)

    def read(self, remote: SourceFile, offset: int, size: int) -> bytes:
        """Fetch a range of a file. No digest covers it."""
        return self._with_retries(remote.name, lambda: self._read(remote, offset, size)) if size else b""

    def download(self, remote: SourceFile, path: Path, progress: Progress) -> None:
        """Fetch a file, which gets the name `path` only once checked. The next call resumes an interrupted one."""
        unfinished = partial_path(path, remote.etag if SHA256.fullmatch(remote.etag) else remote.commit)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            held = unfinished.stat().st_size if unfinished.exists() else 0
            require_disk_space(path.parent, remote.size - held, path.name)
            with unfinished.open("a+b") as file:
                partial = _Partial(file, remote.name, progress)
                if partial.size > remote.size:
                    partial.clear()
                progress(f"Downloading {remote.name}", partial.size, remote.size, "B")
                if partial.size < remote.size:
                    self._with_retries(
                        remote.name, lambda: self._receive(remote, partial, progress), lambda: partial.size
                    )
                file.flush()
                os.fsync(file.fileno())
            if remote.sha256 not in (None, found := partial.digest.hexdigest()):
                unfinished.unlink()
                raise NinferError(
                    f"{remote.name} arrived with the SHA-256 {found} instead of {remote.sha256} and was deleted; "
                    "run the command again"
                )
            unfinished.replace(path)
        except OSError as error:
            raise NinferError(
                f"cannot write {path}: {error.strerror}; put that right and run again to resume"
            ) from None

    def _url(self, name: str, revision: str) -> str:
        return hf_hub_url(self.id, name, revision=revision, endpoint=_endpoint())

    def _page(self, url: str, revision: str) -> tuple[Any, str | None]:
        """Return an answer of the API, and the query of the next page. A mirror's link may name another host."""

        def attempt() -> httpx.Response:
            response = self._client.get(url, follow_redirects=True)
            if response.status_code == HTTPStatus.NOT_FOUND:
                if response.headers.get("x-error-code") == "RevisionNotFound":
                    raise NinferError(f"{self.id} has no revision {quoted(revision)}; check the name")
                raise NinferError(f"{self.id} is neither a path here nor a repository on the Hub; check the name")
            self._check(response, "the list of files")
            return response

        response = self._with_retries("the list of files", attempt)
        following = response.links.get("next", {}).get("url")
        return parse_json(response.content, "the answer"), following and following.partition("?")[2]

    def _with_retries(
        self, name: str, attempt: Callable[[], Result], position: Callable[[], int] = lambda: 0
    ) -> Result:
        pauses, furthest = iter(PAUSES), position()
        while True:
            try:
                return attempt()
            except (httpx.UnsupportedProtocol, httpx.InvalidURL) as error:
                raise NinferError(f"cannot fetch {name} of {self.id}: {error}; check HF_ENDPOINT") from None
            except (httpx.HTTPError, _TransientError) as error:
                if position() > furthest:
                    pauses, furthest = iter(PAUSES), position()
                wait = error.wait if isinstance(error, _TransientError) else 0
                if (pause := next(pauses, None)) is None or wait > MAX_PAUSE:
                    remedy = (
                        f"wait {wait:,} s or set HF_TOKEN for a higher rate limit," if wait else "check the connection"
                    )
                    raise NinferError(
                        f"cannot fetch {name} of {self.id}: {str(error) or type(error).__name__}; "
                        f"{remedy} and run the command again to resume"
                    ) from None
                if wait:
                    log.info("the Hub is busy (%s); waiting %d s before the next attempt", error, wait)
                time.sleep(wait + pause)

    def _head(self, name: str, revision: str) -> httpx.Headers | None:
        """Collect the headers of HEAD requests, following redirects until a size is known."""
        headers = httpx.Headers()
        request = self._client.build_request("HEAD", self._url(name, revision))
        for _ in range(self._client.max_redirects):
            response = self._client.send(request)
            if response.status_code == HTTPStatus.NOT_FOUND:
                return None
            if response.next_request is None:
                self._check(response, name)
            headers.pop("content-length", None)
            headers.update(response.headers)
            if response.next_request is None or "x-linked-size" in headers:
                return headers
            request = response.next_request
        raise _TransientError("too many redirects")

    def _read(self, remote: SourceFile, offset: int, size: int) -> bytes:
        url, wanted, data = self._url(remote.name, remote.commit), f"{offset}-{offset + size - 1}", bytearray()
        with self._client.stream("GET", url, headers={"Range": f"bytes={wanted}"}, follow_redirects=True) as response:
            self._check(response, remote.name)
            if response.headers.get("content-range") != f"bytes {wanted}/{remote.size}":
                raise NinferError(
                    f"the server gives no ranges of a {remote.name} of {remote.size:,} bytes; "
                    "check HF_ENDPOINT and proxies, or download the whole file"
                )
            for piece in response.iter_bytes():
                data += piece
                if len(data) >= size:
                    return bytes(data[:size])
        raise _TransientError("the connection ended early")

    def _receive(self, remote: SourceFile, partial: _Partial, progress: Progress) -> None:
        headers = {"Range": f"bytes={partial.size}-"} if partial.size else {}
        url = self._url(remote.name, remote.commit)
        wrong_size = NinferError(
            f"the server's {remote.name} does not have {remote.size:,} bytes; check HF_ENDPOINT and proxies"
        )
        with self._client.stream("GET", url, headers=headers, follow_redirects=True) as response:
            self._check(response, remote.name)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                if response.headers.get("content-length", str(remote.size)) != str(remote.size):
                    raise wrong_size
                partial.clear()
            elif not re.fullmatch(
                rf"bytes {partial.size}-\d+/{remote.size}", response.headers.get("content-range", "")
            ):
                raise wrong_size
            for data in response.iter_bytes():
                if partial.size + len(data) > remote.size:
                    partial.clear()
                    raise wrong_size
                partial.append(data)
                progress(f"Downloading {remote.name}", partial.size, remote.size, "B")
        if partial.size < remote.size:
            raise _TransientError("the connection ended early")

    def _check(self, response: httpx.Response, name: str) -> None:
        status = f"HTTP {response.status_code}"
        if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            fix = "unset HF_HUB_DISABLE_IMPLICIT_TOKEN" if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else "set HF_TOKEN"
            raise NinferError(
                f"the Hub refuses {self.id} ({status}): it is absent, private or gated; check the name, or {fix}"
            )
        if response.is_server_error or response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            raise _TransientError(status, _requested_wait(response))
        if not response.is_success:
            raise NinferError(f"cannot fetch {name} of {self.id}: {status}; check HF_ENDPOINT and proxies")
