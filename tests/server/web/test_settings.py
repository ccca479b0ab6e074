"""The web page's settings, its key and its choice of model, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.server.web.chatting import another_tab, chat, click

pytestmark = pytest.mark.browser

SAMPLING = {
    "Temperature": ("temperature", 0),
    "Top-p": ("top_p", 0.9),
    "Top-k": ("top_k", 7),
    "Min-p": ("min_p", 0.05),
    "Presence penalty": ("presence_penalty", -0.5),
    "Frequency penalty": ("frequency_penalty", 0.25),
    "Repeat penalty": ("repeat_penalty", 1.1),
    "Seed": ("seed", 42),
    "Max tokens": ("max_tokens", 99),
}


def request_of(page):
    with page.expect_request("**/chat/completions") as sent:
        expect(chat(page, "Hi").locator(".text")).not_to_be_empty()
    return sent.value.post_data_json


def test_settings_are_sent_only_when_set_and_outlive_a_reload(visit, server):
    page = visit(server.url)
    assert not request_of(page).keys() & dict(SAMPLING.values()).keys()
    expect(page.get_by_role("combobox", name="Model")).to_be_hidden()
    click(page, "Settings")
    expect(page.get_by_label("Top-k")).to_have_attribute("placeholder", re.compile(r"^\d+$"))
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Thinking").select_option("Off")
    for label, (_, value) in SAMPLING.items():
        page.get_by_label(label).fill(str(value))
    click(page, "Save")
    page.reload()
    assert request_of(page).items() >= set(SAMPLING.values())
    assert re.search(r"system\nBe brief\..*</think>\n\n$", server.prompts[-1], re.DOTALL)


def test_settings_from_an_earlier_release_and_from_two_tabs_are_all_kept(visit, server):
    first = visit(server.url)
    first.evaluate("""localStorage.ninfer = '{"version":1,"system":"","temperature":"","thinking":"off"}'""")
    first.reload()
    second = another_tab(first)
    for page, label, value in ((first, "System prompt", "Be brief."), (second, "Temperature", "0.5")):
        click(page, "Settings")
        page.get_by_label(label).fill(value)
    for page in (first, second):
        click(page, "Save")
    for page in (first, second, another_tab(first)):
        body = request_of(page)
        assert (body["messages"][0]["content"], body["temperature"]) == ("Be brief.", 0.5)
        assert body["enable_thinking"] is False


def test_a_wrong_key_is_refused_beside_its_field_until_the_server_takes_it(visit, serve):
    served = serve(api_key="old")
    page = visit(served.url)
    page.get_by_role("textbox", name="API key").fill("new")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("refused")
    served.close()
    served.wait_for_exit()
    serve(api_key="new", port=int(served.url.rpartition(":")[2])).say("</think>\n\n$x$")
    expect(page.get_by_role("status")).to_have_text("Ready")
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(chat(page, "Hi").locator("math")).to_be_visible()
