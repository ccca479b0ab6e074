"""The web page in front of several models, in Chromium."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.server.support.model_file import model  # noqa: F401
from tests.server.web.chatting import chat, click, listed, message_box

pytestmark = pytest.mark.browser


@pytest.fixture
def url(model, tmp_path):  # noqa: F811
    for name in ("one", "two"):
        shutil.copy(model, tmp_path / f"{name}.ninfer")
    flags = "--port 0 --backend cpu --max-context 512 --default-max-tokens 4 --kv-headroom-mib 0 --host-cache-mib 0"
    command = [sys.executable, "-m", "ninfer_cli", "serve", "--models-dir", tmp_path, *flags.split()]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3] / "src"), "XDG_CONFIG_HOME": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(re.search(r"http://[\d.:]+\d", line)[0] for line in process.stderr if "serving" in line)
        finally:
            process.terminate()


def test_the_chosen_model_loads_on_demand_and_stays_with_its_chat(visit, url):
    page = visit(url)
    picker, state = page.get_by_role("combobox", name="Model"), page.get_by_role("status")
    expect(picker.get_by_role("option")).to_have_text(["one", "two"])
    with page.expect_response("**/stats?model=two"):
        picker.select_option("two")
    expect(state).to_have_text("Not loaded")
    with page.expect_request("**/chat/completions") as sent:
        expect(chat(page, "Hi").locator("footer")).to_contain_text("4 tokens")
    assert sent.value.post_data_json["model"] == "two"
    expect(state).to_have_text("Ready")

    click(page, "New chat")
    expect(picker).to_have_value("two")
    picker.select_option("one")
    expect(state).to_have_text("Not loaded")
    message_box(page).fill("Later")
    listed(page).get_by_text("Hi").click()
    expect(picker).to_have_value("two")
    expect(state).to_have_text("Ready")
    models = page.request.get(f"{url}/v1/models").json()["data"]
    assert [one["status"]["value"] for one in models] == ["unloaded", "loaded"]
    assert page.request.post(f"{url}/webui/render", data={"items": []}).json() == {"results": []}
