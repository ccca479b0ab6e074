"""Drives the web page's chat."""

from playwright.sync_api import expect

from tests.support.waiting import PATIENCE_SECONDS

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


def message_box(page):
    return page.get_by_role("textbox", name="Message")


def click(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def listed(page):
    return page.get_by_role("navigation", name="Chats").get_by_role("link")


def send(page, text):
    message_box(page).fill(text)
    expect(page.locator("#send")).to_be_enabled()
    page.keyboard.press("Enter")
    expect(message_box(page)).to_have_value("")
    return page.get_by_role("article").last


def chat(page, text):
    answer = send(page, text)
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer


def choose(page, *files):
    with page.expect_file_chooser() as chooser:
        click(page, "Attach")
    chooser.value.set_files([{"name": name, "mimeType": kind, "buffer": data} for name, kind, data in files])


def another_tab(page):
    """A second tab of the same browser, at the page's address without a chat."""
    tab = page.context.new_page()
    tab.goto(page.url.partition("#")[0])
    return tab
