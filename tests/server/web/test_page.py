"""The web page in Chromium, against a real server."""

import re
import threading

import pytest
from playwright.sync_api import expect

from tests.server.web.chatting import chat, click, listed, message_box, send
from tests.support.waiting import PATIENCE_SECONDS

pytestmark = pytest.mark.browser

HTML = "<script>window.ran = 1</script> <img src=http://a.invalid/b onerror='window.ran = 1'> <iframe src=/></iframe>"


def test_a_chat_folds_its_reasoning_keeps_its_history_and_starts_anew(visit, server):
    server.say("Let me *see*.\n</think>\n\n**Run** é😀:\n```sh\nls <dir>\n```")
    page = visit(server.url)
    answer = chat(page, "First")
    expect(answer.locator(".text p")).to_have_text("Run é😀:")
    expect(answer.locator("footer")).to_contain_text(re.compile(r"\d+ tokens · [\d,.]+ tok/s · first token in \d"))
    expect(answer.get_by_text("Let me see.")).to_be_hidden()
    answer.get_by_text("Thought for").press("Enter")
    expect(answer.get_by_text("Let me see.")).to_be_visible()
    answer.get_by_role("button", name="Copy").first.click()
    expect(answer.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "ls <dir>"

    chat(page, "Second")
    assert re.search(r"First.*\*\*Run\*\* é😀.*Second", server.prompts[-1], re.DOTALL)
    page.get_by_role("button", name="New chat").click()
    chat(page, "Third")
    assert "First" not in server.prompts[-1]
    expect(page.get_by_role("article")).to_have_count(1)


def test_html_stays_text_and_no_image_is_fetched(visit, server):
    server.say(f"{HTML}\n</think>\n\n{HTML}\n\n![a](http://a.invalid/c.png) [b](javascript:window.ran=1)")
    page = visit(server.url)
    answer = chat(page, HTML)
    answer.locator("summary").click()
    expect(page.locator("#turns").get_by_text(HTML, exact=True)).to_have_count(3)
    expect(page.locator("#turns").locator("script, img, iframe")).to_have_count(0)
    expect(answer.get_by_role("link").last).to_have_attribute("href", "http://a.invalid/c.png")
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize("by_key", [False, True])
def test_an_answer_shows_as_it_comes_and_stopping_frees_its_slot(visit, server, by_key):
    server.say("</think>\n\n" + "word " * 200)
    page = visit(server.url)
    with server.paused() as allow:
        answer = send(page, "Go on")
        allow(20)
        expect(answer.locator(".text")).to_contain_text("word word")
        expect(page.locator("#facts")).to_contain_text("Running1 of 4")
        page.keyboard.press("Escape") if by_key else page.get_by_role("button", name="Stop").click()
        expect(answer.locator("footer")).to_contain_text("Stopped")
        server.wait_until(lambda stats: stats["requests"]["running"] == 0)
    expect(message_box(page)).to_be_focused()


def test_a_double_click_on_send_gives_one_answer(visit, server):
    page = visit(server.url)
    message_box(page).fill("Hi")
    with server.paused():
        page.get_by_role("button", name="Send").dblclick(delay=30)
    expect(page.locator(".text")).to_have_text(["Hello."])


def test_a_restart_behind_a_hidden_tab_shows_no_speed(visit, serve):
    served = serve()
    page = visit(served.url)
    chat(page, "Hi")
    expect(page.locator("#facts")).to_contain_text("Requests1")
    page.evaluate("Object.defineProperty(document, 'hidden', { value: true, configurable: true })")
    uptime = served.stats()["uptime_seconds"]
    served.close()
    served.wait_for_exit()
    serve(port=int(served.url.rpartition(":")[2])).wait_until(lambda stats: stats["uptime_seconds"] > uptime)
    first_speed = """() => new Promise((resolve) => {
      const figure = document.querySelector("#speed strong");
      new MutationObserver(() => resolve(figure.textContent)).observe(figure, { childList: true });
      delete document.hidden;
    })"""
    assert page.evaluate(first_speed) == "0 tok/s"


def test_the_context_in_use_is_the_last_prompt_and_its_answer(visit, server):
    page = visit(server.url)
    chat(page, "Hi")
    usage = server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]}).json()
    expect(page.locator("#context")).to_have_text(f"Context: {usage['usage']['total_tokens']} of 4,096 tokens")
    click(page, "New chat")
    expect(page.locator("#context")).to_be_hidden()


def test_the_page_shows_loading_then_asks_for_the_key_then_notices_a_stop(visit, serve):
    loaded = threading.Event()

    def load_slowly(progress):
        progress("loading weights", 4 * 10**9, 16 * 10**9, "B")
        loaded.wait(PATIENCE_SECONDS)

    served = serve(api_key="secret", before_load=load_slowly)
    page = visit(served.url)
    for key, notice in (("wrong", "refused this API key"), ("secret", "Loading weights: 4.0 of 16.0 GB")):
        page.get_by_role("textbox", name="API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#notice")).to_contain_text(notice)
    expect(page.get_by_role("progressbar")).to_have_js_property("value", 0.25)
    loaded.set()
    expect(chat(page, "Hi").locator(".text")).to_have_text("Hello.")
    assert "secret" not in page.evaluate("JSON.stringify(localStorage)")

    with served.paused():
        answer = send(page, "Still there?")
        expect(page.locator("#facts")).to_contain_text("Waiting1")
        served.server.stop()
        expect(answer.get_by_role("alert")).to_contain_text("The server is stopping")
    expect(page.get_by_role("status")).to_have_text("Offline")


def test_a_refused_message_is_explained_and_the_next_takes_its_place(visit, server):
    page = visit(server.url)
    expect(chat(page, "7" * 5000).get_by_role("alert")).to_contain_text("no longer fits the model's context")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(chat(page, "Short").locator(".text")).to_have_text("Hello.")
    expect(page.locator(".question")).to_have_text(["Short"])
    click(page, "Previous version")
    expect(page.locator(".question")).to_have_text(["7" * 5000])


def test_the_plots_follow_the_server(visit, serve):
    served = serve()
    page = visit(served.url)
    expect(page.locator("#kv strong")).to_have_text("0%")
    chat(page, "7" * 1000)
    expect(chat(page, "Again").locator("footer")).to_contain_text("cached")
    counters = served.stats()["counters"]
    expect(page.locator("#hits p")).to_contain_text(f"{counters['cached_tokens']:,} of {counters['prompt_tokens']:,}")
    expect(page.locator("#kv strong")).not_to_have_text("0%")
    for shape in ("#speed .line", "#kv .faint", "#hits .bar"):
        assert page.locator(shape).evaluate("(path) => path.getBBox().height") > 0


def test_wide_answers_fit_a_phone(visit, server):
    formulas = f"${'a+' * 50}b$ $${'a+' * 50}b$$"
    server.say(f"</think>\n\n{'x' * 200}\n```\n{'y' * 200}\n```\n{'|column' * 20}\n{'|-' * 20}\n\n{formulas}")
    page = visit(server.url, viewport={"width": 340, "height": 640})
    expect(chat(page, "z" * 200).get_by_role("table")).to_be_visible()
    expect(page.locator("math")).to_have_count(2)
    for part in ("html", "#scroller"):
        assert page.locator(part).evaluate("(element) => element.scrollWidth <= element.clientWidth")
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    click(page, "New chat")
    click(page, "Chats")
    listed(page).click()
    expect(page.get_by_role("navigation")).to_be_hidden()
    expect(page.get_by_role("table")).to_be_visible()


def test_a_reader_is_carried_along_only_at_the_end(visit, server):
    server.say("</think>\n\n" + "a\n\n" * 100 + "end")
    page = visit(server.url)
    with server.paused() as allow:
        answer = send(page, "Go")
        allow(len(server.tokenizer.encode("a\n\n" * 60)))
        expect(answer.locator(".text p").nth(40)).to_be_attached()
        expect(answer.locator("footer")).to_be_in_viewport()
        page.locator("#scroller").press("Home")
        expect(page.locator(".question")).to_be_in_viewport()
    expect(answer).to_have_attribute("aria-busy", "false")
    expect(answer.get_by_text("end")).not_to_be_in_viewport()
