"""Images and video on the web page, in Chromium."""

import numpy as np
import pytest
from playwright.sync_api import expect

from ninfer_cli.engine.options import VisionOptions
from tests.media.samples import filmed, pattern, png, saved, uri
from tests.server.web.chatting import chat, choose, click

pytestmark = pytest.mark.browser

HAND_OVER = """([how, name, type, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  document.getElementById("message").dispatchEvent(new (how === "paste" ? ClipboardEvent : DragEvent)(how, options));
}"""


def test_chosen_pasted_and_dropped_files_are_shown_and_sent(visit, serve):
    served = serve(runtime={"vision": VisionOptions()})
    page, clip = visit(served.url), filmed([pattern(64, 96, at) for at in range(10)], "webm", "libvpx", "yuv420p")
    tray = page.get_by_role("list", name="Attachments")
    choose(page, ("a.png", "image/png", png(1)), ("b.png", "image/png", png(2)), ("c.txt", "text/plain", b"c"))
    expect(page.get_by_role("alert")).to_have_text("c.txt is neither an image nor a video.")
    page.evaluate(HAND_OVER, ["paste", "d.png", "image/png", list(png(0, 8, 8))])
    page.evaluate(HAND_OVER, ["drop", "e.webm", "video/webm", list(clip)])
    page.get_by_role("button", name="Remove a.png").click()
    expect(tray.get_by_role("listitem")).to_have_count(3)
    expect(tray.get_by_role("img", name="b.png")).to_have_js_property("naturalWidth", 256)
    expect(tray.locator("video")).to_have_js_property("videoWidth", 96)

    with page.expect_request("**/chat/completions") as sent:
        expect(chat(page, "").locator(".text")).to_have_text("Hello.")
    parts = sent.value.post_data_json["messages"][0]["content"]
    assert [one["type"] for one in parts] == ["image_url", "image_url", "video_url"]
    assert parts[0]["image_url"]["url"].partition(",")[2] == uri(png(2)).partition(",")[2]
    expect(tray).to_be_hidden()
    expect(page.locator("#turns").get_by_role("img", name="b.png")).to_be_visible()
    choose(page, ("f.mkv", "", b"what no browser shows"))
    expect(tray.get_by_text("f.mkv")).to_be_visible()
    page.get_by_role("button", name="Remove f.mkv").click()
    chat(page, "And?")
    assert [prompt.count("<|image_pad|>") for prompt in served.prompts] == [128, 128]


def test_refused_files_are_explained_and_can_be_edited_out(visit, serve):
    page = visit(serve(runtime={"vision": VisionOptions()}, max_request_mib=1).url)
    half, large = (saved(np.zeros((rows, 600, 3), np.uint8), "BMP") for rows in (300, 600))
    choose(page, ("a.bmp", "image/bmp", large))
    expect(page.get_by_role("alert")).to_have_text("a.bmp would be over the server's 1 MiB.")
    choose(page, ("b.bmp", "image/bmp", half), ("c.bmp", "image/bmp", half))
    expect(chat(page, "Look").get_by_role("alert")).to_contain_text("This chat would be over the server's 1 MiB")
    choose(page, ("d.png", "image/png", b"nonsense"))
    expect(chat(page, "Look").get_by_role("alert")).to_contain_text("it is no PNG")
    click(page, "Edit")
    click(page, "Remove d.png")
    click(page.locator("#turns"), "Send")
    expect(page.locator(".question, .text")).to_have_text(["Look", "Hello."])


def test_a_server_without_vision_offers_nothing_and_says_why(visit, server):
    page = visit(server.url)
    expect(page.get_by_role("status")).to_have_text("Ready")
    expect(page.get_by_role("button", name="Attach")).to_be_hidden()
    page.evaluate(HAND_OVER, ["drop", "a.png", "image/png", [0]])
    expect(page.get_by_role("alert")).to_contain_text("--vision")


def test_a_file_that_leaves_the_disk_stays_in_its_chat(visit, serve, tmp_path):
    page, file = visit(serve(runtime={"vision": VisionOptions()}).url), tmp_path / "a.png"
    file.write_bytes(png(1))
    with page.expect_file_chooser() as chooser:
        click(page, "Attach")
    chooser.value.set_files(file)
    chat(page, "Look")
    file.unlink()
    expect(chat(page, "Again").locator(".text")).to_have_text("Hello.")
