"""Data URIs, paths, and the guard on URLs. Every address that a URL here leads to is a socket of the test's own."""

import base64
import gzip
import os
import shutil
import socket
import ssl
import subprocess
import threading
from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninfer_cli.media import fetch, limits, sources
from ninfer_cli.media.access import DATA_ONLY, TRUSTED, Access
from ninfer_cli.media.errors import MediaError, TooLargeError
from ninfer_cli.media.sources import read_source
from tests.media.samples import site
from tests.text.samples import quick

PUBLIC = Access(urls=True)
LISTED = Access(urls=True, networks=(ip_network("127.0.0.1"),))


@pytest.fixture
def names(monkeypatch):
    """The stub resolver's answers: for each name, a list of addresses for each look-up in turn."""
    answers = {}

    def look_up(host, *arguments, **options):
        if not answers.get(host):
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, 0)) for address in answers[host].pop(0)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return answers


@pytest.fixture
def web(names):
    with site() as server:
        server.pages["/a"] = b"picture"
        yield server


@pytest.fixture
def other(names):
    with site("127.0.0.2") as server:
        server.pages["/a"] = b"secret"
        yield server


def redirect(location):
    return lambda write: write(f"HTTP/1.0 302 Moved\r\nlocation: {location}\r\n\r\n".encode())


@quick
@given(data=st.binary(max_size=200), encode=st.sampled_from([base64.encodebytes, base64.urlsafe_b64encode]), bare=...)
def test_base64_is_read_however_it_was_written_and_sliced(data, encode, bare: bool):
    written = encode(data).decode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "_SLICE_CHARACTERS", 7)
        assert (
            read_source("DATA:image/png;a=b;base64," + (written.rstrip("=\n") if bare else written), DATA_ONLY) == data
        )


@pytest.mark.parametrize(
    "source", ["data:", "data:image/png,AAAA", "data:;base64,A", "data:;base64,AA*A", "data:;base64,é"]
)
def test_a_broken_data_uri_is_refused(source):
    with pytest.raises(MediaError, match="base64"):
        read_source(source, DATA_ONLY)


def test_only_the_machine_s_user_may_name_a_file(tmp_path, monkeypatch):
    path = tmp_path / "a b.png"
    path.write_bytes(b"picture")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in (str(path), path.as_uri(), "a b.png", "~/a b.png"):
        assert read_source(source, TRUSTED) == b"picture"
        with pytest.raises(MediaError, match="reads no files"):
            read_source(source, LISTED)
    for source in ("absent.png", ".", "", "a\0b", "file:///a%00b", "file://[", "A" * 5000):
        with pytest.raises(MediaError):
            read_source(source, TRUSTED)


def test_which_addresses_are_public():
    """Nothing is connected to here."""
    private = """0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 169.254.1.1 172.16.0.1 192.0.0.100 192.168.0.1
        240.0.0.1 255.255.255.255 :: ::1 ::10.1.2.3 ::ffff:10.1.2.3 64:ff9b::10.1.2.3 64:ff9b:1::1 2001::1 2001:db8::1
        2002:a01:203:: fc00::1 fe80::1 fe80::1%2 fec0::1 ff0e::1 198.18.0.1 224.0.1.1"""
    assert not [address for address in private.split() if PUBLIC.reaches(ip_address(address))]
    public = "11.0.0.1 172.32.0.1 2600::1 ::ffff:11.0.0.1 64:ff9b::11.0.0.1"
    assert all(PUBLIC.reaches(ip_address(address)) for address in public.split())
    listed = Access(urls=True, networks=(ip_network("10.1.0.0/16"), ip_network("fc00::/7")))
    reached = [address for address in private.split() if listed.reaches(ip_address(address))]
    assert reached == ["10.1.2.3", "::ffff:10.1.2.3", "64:ff9b::10.1.2.3", "fc00::1"]


def test_a_refused_address_gets_no_connection(web, names):
    with pytest.raises(MediaError, match="--allow-media-urls"):
        read_source(f"{web.url}/a", DATA_ONLY)
    names.update({"pictures.test": [["127.0.0.1"]], "2130706433": [["127.0.0.1"]]})
    for host in ("127.0.0.1", "[::ffff:127.0.0.1]", "pictures.test", "2130706433", "unknown.test", "a.test@127.0.0.1"):
        with pytest.raises(MediaError, match="unknown or not public"):
            read_source(f"http://{host}:{web.port}/a", PUBLIC)
    names["mixed.test"] = [["127.0.0.1", "127.0.0.2"]]
    with pytest.raises(MediaError, match="not public"):
        read_source(f"http://mixed.test:{web.port}/a", LISTED)
    assert not web.connections


def test_the_address_that_was_checked_is_the_one_used(web, names):
    names["pictures.test"] = [["127.0.0.1"], ["127.0.0.2"]]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.2", web.port))
        assert read_source(f"http://pictures.test:{web.port}/a", LISTED) == b"picture"
        assert names["pictures.test"] == [["127.0.0.2"]]
        assert web.requests[0]["host"] == f"pictures.test:{web.port}"

        names["pictures.test"] = [["127.0.0.2", "127.0.0.1"]]
        both = Access(urls=True, networks=(ip_network("127.0.0.0/30"),))
        assert read_source(f"http://pictures.test:{web.port}/a", both) == b"picture"


def test_each_redirect_is_checked(web, other, tmp_path):
    targets = {"near": "a", "far": f"{other.url}/a", "loop": "loop", "file": tmp_path.as_uri(), "bad": "//a:b"}
    web.pages |= {f"/{name}": redirect(target) for name, target in targets.items()}
    assert read_source(f"{web.url}/near", LISTED) == b"picture"
    for name, complaint in {"far": "not public", "loop": "more than 5", "file": "malformed", "bad": "URL"}.items():
        with pytest.raises(MediaError, match=complaint):
            read_source(f"{web.url}/{name}", LISTED)
    assert not other.connections
    assert read_source(f"{web.url}/far", TRUSTED) == b"secret"


def test_only_the_machine_s_user_goes_through_its_proxy(web, other, monkeypatch):
    monkeypatch.setenv("http_proxy", other.url)
    other.pages[f"{web.url}/a"] = b"proxied"
    assert read_source(f"{web.url}/a", LISTED) == b"picture"
    assert not other.connections
    assert read_source(f"{web.url}/a", TRUSTED) == b"proxied"


def test_size_is_limited_however_it_comes(web, monkeypatch):
    def endless(write):
        write(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            write(bytes(1 << 16))

    monkeypatch.setattr(limits, "FETCH_BYTES", 1 << 20)
    web.pages |= {
        "/endless": endless,
        "/declared": lambda write: write(b"HTTP/1.0 200 OK\r\ncontent-length: 2000000\r\n\r\n"),
        "/packed": lambda write: write(b"HTTP/1.0 200 OK\r\ncontent-encoding: gzip\r\n\r\n" + gzip.compress(bytes(9))),
        "/noise": lambda write: write(b"220 a secret banner\r\n\r\n"),
    }
    for path in ("endless", "declared"):
        with pytest.raises(TooLargeError, match="more than 1 MiB"):
            read_source(f"{web.url}/{path}", LISTED)
    for path, complaint in {"packed": "compressed", "absent": "status 404", "noise": r"failed \(\w+\);"}.items():
        with pytest.raises(MediaError, match=complaint):
            read_source(f"{web.url}/{path}", LISTED)


def test_a_server_that_never_finishes_is_cut_off(web, monkeypatch):
    def drip(write):
        write(b"HTTP/1.0 200 OK\r\nslow: ")
        while not over.wait(0.01):
            write(b"x")

    over, web.pages["/drip"] = threading.Event(), drip
    monkeypatch.setattr(limits, "FETCH_SECONDS", 0.2)
    try:
        with pytest.raises(MediaError, match=r"more than 0\.2 s"):
            read_source(f"{web.url}/drip", LISTED)
    finally:
        over.set()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_checks_the_name_though_the_address_is_pinned(names, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=pictures.test"
    command += " -addext subjectAltName=DNS:pictures.test -addext keyUsage=digitalSignature,keyCertSign"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setattr(fetch, "_tls", lambda: ssl.create_default_context(cafile=certificate))
    names.update({"pictures.test": [["127.0.0.1"]], "another.test": [["127.0.0.1"]]})
    with site(tls=tls) as web:
        web.pages["/a"] = b"picture"
        assert read_source(f"https://pictures.test:{web.port}/a", LISTED) == b"picture"
        with pytest.raises(MediaError, match="ConnectError"):
            read_source(f"https://another.test:{web.port}/a", LISTED)


@quick
@given(st.text("a1.:/@[]%-é\\ \n\0", max_size=12))
def test_any_url_gets_one_line_while_nothing_is_reachable(rest):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fetch, "resolve", lambda host: [])
        patch.setattr(Access, "reaches", lambda *arguments: False)
        with pytest.raises(MediaError, match=r"\A[^\n]*(malformed|not public)[^\n]*\Z"):
            read_source(f"http://{rest}", PUBLIC)
