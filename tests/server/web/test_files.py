"""Which files the server hands out."""

import http.client
import re

import pytest

from ninfer_cli.base.errors import NinferError
from ninfer_cli.server.options import ServerOptions
from ninfer_cli.server.webui import OWN_PAGE, with_web_page


@pytest.fixture
def folder(tmp_path):
    for name in ("site/index.html", "site/app/index.html", "site/app/a.js", "site/.env", "private"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "site/link").symlink_to(tmp_path / "private")
    (tmp_path / "site/loop").symlink_to(tmp_path / "site/loop")
    return tmp_path / "site"


def test_our_page_and_all_that_it_names_need_no_key(serve):
    served = serve(api_key="secret")
    served.http.headers.pop("authorization", None)
    assert served.http.get("/stats").status_code == 401
    page = served.http.get("/")
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    assert "default-src 'none'" in page.headers["content-security-policy"]
    files = {file for file in OWN_PAGE.rglob("*") if file.is_file()}
    reference = re.compile(r'(?:href="|src="|url\("|from "|import ")([^"]+)"')
    named = {(file.parent / name).resolve() for file in files for name in reference.findall(file.read_text("utf-8"))}
    assert named | {OWN_PAGE / "index.html"} == files
    names = [file.relative_to(OWN_PAGE).as_posix() for file in named]
    for name in names:
        assert served.http.get(f"/{name}").content == (OWN_PAGE / name).read_bytes()


def test_another_folder_is_served_and_nothing_outside_it(serve, folder):
    served = serve(webui_dir=folder)
    assert [served.http.get(path).text for path in ("/", "/app/")] == ["site/index.html", "site/app/index.html"]
    script = served.http.get("/app/a.js")
    assert script.headers["content-type"].startswith("text/javascript")
    assert "content-security-policy" not in script.headers
    assert served.http.get("/health").status_code == 200
    assert served.http.post("/").status_code == 404

    outside = ("/../private", "/app/%2e%2e/%2e%2e/private", "/..%5cprivate", f"/{folder.parent}/private", "/link")
    for path in (*outside, "/.env", "/loop", "/a%00", f"/{'a' * 5000}", "/main.js"):
        connection = http.client.HTTPConnection(served.url.removeprefix("http://"))  # httpx would tidy the path.
        connection.request("GET", path)
        assert connection.getresponse().status == 404, path
        connection.close()


def test_there_may_be_no_page(serve):
    assert serve(webui=False).http.get("/").status_code == 404


@pytest.mark.parametrize("name", ["missing", "private", "."])
def test_a_folder_without_a_page_is_refused(folder, name):
    with pytest.raises(NinferError, match=r"there is no index\.html in"):
        with_web_page(None, ServerOptions(webui_dir=folder.parent / name))
