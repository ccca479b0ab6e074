"""Drives the web page's chat."""

from playwright.sync_api import expect


def send(page, text):
    expect(page.get_by_role("status")).to_have_text("Ready")
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.get_by_role("article").last


def chat(page, text):
    answer = send(page, text)
    expect(answer).to_have_attribute("aria-busy", "false")
    return answer
