"""The chats that the browser keeps, and the versions of their turns, in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from ninfer_cli.cli.terminal.chat.transcript import Transcript
from ninfer_cli.engine.options import VisionOptions
from tests.media.samples import png, uri
from tests.server.web.chatting import another_tab, chat, choose, click, listed, message_box, send
from tests.support.waiting import eventually

pytestmark = pytest.mark.browser

FILL_THE_DISK = """() => {
  const put = IDBObjectStore.prototype.put;
  window.freeTheDisk = () => void (IDBObjectStore.prototype.put = put);
  IDBObjectStore.prototype.put = () => { throw new DOMException("", "QuotaExceededError"); };
}"""
STORE_VERSION_1 = """() => new Promise((resolve) => {
  const opening = indexedDB.open("ninfer", 1);
  opening.onupgradeneeded = () => {
    const create = (name) => opening.result.createObjectStore(name);
    const [summaries, chats, files] = ["summaries", "chats", "files"].map(create);
    const answer = { text: "Old answer", reasoning: "Why", ending: "length", error: "", model: "m", timings: null };
    const turn = { parent: null, text: "Old question", files: [{ id: "f", name: "a.mkv", kind: "video" }], answer };
    const draft = { text: "Old draft", files: [] };
    summaries.put({ id: "c", revision: 3, title: "Old question", updated: 1 }, "c");
    chats.put({ version: 1, model: "m", system: "", turns: [turn], leaf: 0, draft }, "c");
    files.put(new Blob(["x"]), ["c", "f"]);
  };
  opening.onsuccess = resolve;
})"""


def kept(page):
    expect(page.get_by_role("navigation", name="Chats")).to_have_attribute("aria-busy", "false")


def reload(page):
    kept(page)
    page.reload()


def shows(page, *texts):
    expect(page.locator(".question, .text")).to_have_text(list(texts))


def test_chats_outlive_a_reload_with_their_images_and_drafts_until_deleted(visit, serve):
    served = serve(runtime={"vision": VisionOptions()})
    page = visit(served.url)
    choose(page, ("a.png", "image/png", png(1)))
    chat(page, "First")
    message_box(page).fill("Half a thought")
    choose(page, ("b.png", "image/png", png(2)))
    click(page, "New chat")
    expect(message_box(page)).to_have_value("")
    chat(page, "Second")
    reload(page)
    shows(page, "Second", "Hello.")
    expect(listed(page)).to_have_text(["Second", "First"])

    listed(page).last.click()
    expect(message_box(page)).to_have_value("Half a thought")
    for name in ("a.png", "b.png"):
        expect(page.get_by_role("img", name=name)).to_have_js_property("naturalWidth", 256)
    page.get_by_text("Thought for").click()
    expect(page.get_by_text("Hm.")).to_be_visible()
    with page.expect_download() as download:
        click(page, "Export First")
    exported = json.loads(download.value.path().read_text("utf-8"))
    assert (download.value.suggested_filename, exported["schema_version"]) == ("First.json", 1)
    question, answer, draft = Transcript.read(download.value.path()).messages
    assert draft["content"][1]["text"] == "Half a thought"
    assert question["content"][0]["image_url"]["url"].partition(",")[2] == uri(png(1)).partition(",")[2]
    assert (question["content"][1]["text"], answer["content"]) == ("First", "Hello.")
    assert answer["reasoning_content"].strip() == "Hm."
    chat(page, "More")
    assert served.prompts[-1].count("<|image_pad|>") == 128

    for choice, left in (("Cancel", ["First", "Second"]), ("Delete", ["Second"])):
        click(page, "Delete First")
        click(page.get_by_role("dialog"), choice)
        expect(listed(page)).to_have_text(left)
    shows(page)
    reload(page)
    expect(listed(page)).to_have_text(["Second"])
    count_files = """() => new Promise((resolve) => (indexedDB.open("ninfer").onsuccess = ({ target }) => {
      const counting = target.result.transaction("files").objectStore("files").count();
      counting.onsuccess = () => resolve(counting.result);
    }))"""
    assert page.evaluate(count_files) == 0


def test_regenerating_and_editing_keep_the_earlier_versions(visit, server):
    server.say(*(f"</think>\n\n{text}" for text in ("One", "Two", "Three", "Four", "Five")))
    page = visit(server.url)
    chat(page, "Alpha")
    chat(page, "Beta")
    click(page.get_by_role("article").last, "Regenerate")
    shows(page, "Alpha", "One", "Beta", "Three")
    assert server.prompts[2] == server.prompts[1]

    click(page.locator("#turns > section").first, "Edit")
    page.get_by_label("Question").fill("Gamma")
    page.keyboard.press("Enter")
    shows(page, "Gamma", "Four")
    assert not re.search("Alpha|Beta", server.prompts[-1])
    expect(page.get_by_role("article")).to_have_attribute("aria-busy", "false")
    reload(page)
    click(page, "Previous version")
    shows(page, "Alpha", "One", "Beta", "Three")
    click(page.get_by_role("article").last, "Previous version")
    chat(page, "Delta")
    assert re.search("Alpha.*One.*Beta.*Two.*Delta", server.prompts[-1], re.DOTALL)


def test_a_question_that_is_stopped_while_the_model_thinks_stays(visit, server):
    server.say("hm " * 200, "</think>\n\nDone")
    page = visit(server.url)
    with server.paused() as allow:
        answer = send(page, "The question")
        allow(10)
        expect(answer.get_by_text("Thinking")).to_be_visible()
        message_box(page).fill("In short")
        page.keyboard.press("Escape")
        expect(answer.locator("footer")).to_contain_text("Stopped")
    expect(message_box(page)).to_have_value("In short")
    chat(page, "In short")
    shows(page, "The question", "", "In short", "Done")
    assert "The question\n\nIn short" in server.prompts[-1]


def test_an_answer_goes_on_behind_another_chat_and_a_reload_keeps_what_had_come(visit, server):
    server.say("</think>\n\n" + "word " * 30 + "end")
    page = visit(server.url)
    with server.paused() as allow:
        answer = send(page, "Long")
        allow(20)
        expect(answer.locator(".text")).to_contain_text("word")
        click(page, "New chat")
        shows(page)
    listed(page).click()
    expect(answer.locator(".text")).to_contain_text("end")
    with server.paused() as allow:
        click(page, "Regenerate")
        allow(20)
        expect(answer).to_contain_text("2 / 2")
        expect(answer.locator(".text")).to_contain_text("word")
        reload(page)
        expect(answer.locator("footer")).to_contain_text("Unfinished")
        expect(answer.locator(".text")).to_contain_text("word")


def test_two_tabs_follow_each_other_and_erase_nothing(visit, server):
    first = visit(server.url)
    second = another_tab(first)
    chat(first, "Shared")
    message_box(second).fill("A draft")
    expect(listed(first)).to_have_text(["A draft", "Shared"])
    listed(second).get_by_text("Shared").click()
    shows(second, "Shared", "Hello.")
    chat(second, "Then")
    shows(first, "Shared", "Hello.", "Then", "Hello.")

    with server.paused():
        send(first, "Left")
        expect(second.locator(".question").last).to_have_text("Left")
        send(second, "Right")
        kept(second)
    for page, last in ((first, "Left"), (second, "Right")):
        expect(page.get_by_role("article").last).to_have_attribute("aria-busy", "false")
        expect(listed(page)).to_have_count(3)
        reload(page)
        expect(page.locator(".question").last).to_have_text(last)
        expect(page.locator(".text").last).to_have_text("Hello.")


def test_a_failure_to_store_is_shown_until_storing_works(visit, server):
    page = visit(server.url)
    page.evaluate(FILL_THE_DISK)
    chat(page, "First")
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    click(page, "New chat")
    expect(listed(page)).to_have_text(["First"])
    page.evaluate("freeTheDisk()")
    chat(page, "Second")
    expect(page.get_by_role("alert")).to_be_hidden()
    reload(page)
    expect(listed(page)).to_have_text(["Second", "First"])


def test_a_browser_that_forbids_storage_still_chats(visit, server):
    page = visit(server.url)
    page.add_init_script("""for (const name of ["indexedDB", "localStorage", "sessionStorage"])
      Object.defineProperty(window, name, { get() { throw new DOMException("Denied.", "SecurityError"); } });""")
    page.reload()
    expect(chat(page, "Hi").locator(".text")).to_have_text("Hello.")
    expect(page.get_by_role("alert")).to_contain_text("Chats are not being saved")
    click(page, "Settings")
    page.get_by_label("Temperature").fill("0")
    click(page, "Save")
    expect(page.get_by_role("alert").filter(has_text="Settings are not being saved")).to_be_visible()


def test_the_first_stored_format_opens(visit, server):
    page = visit(server.url, path="/icon.svg")
    page.evaluate(STORE_VERSION_1)
    page.goto(f"{server.url}/#c")
    shows(page, "Old question", "Old answer")
    expect(message_box(page)).to_have_value("Old draft")
    expect(page.locator("#turns")).to_contain_text(re.compile("a.mkv.*Cut off"))


def test_what_is_typed_before_the_scripts_arrive_is_kept(visit, server):
    page, held = visit(server.url, path="/icon.svg"), []
    page.route("**/main.js", lambda route: held.append(route))
    page.goto(server.url, wait_until="commit")
    message_box(page).fill("Early")
    eventually(lambda: held, between=lambda: page.wait_for_timeout(10))[0].continue_()
    expect(listed(page)).to_have_text(["Early"])
    expect(message_box(page)).to_have_value("Early")
