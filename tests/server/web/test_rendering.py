"""Formulas and highlighted code on the web page, in Chromium."""

import pytest
from playwright.sync_api import expect

from tests.server.web.chatting import chat, send

pytestmark = pytest.mark.browser

CODE = 'def f(x):\n\treturn "<b>😀" # y'


def answered(visit, server, text):
    server.say(f"</think>\n\n{text}")
    return chat(visit(server.url), "Go").locator(".text")


def test_formulas_are_typeset_and_no_character_is_lost(visit, server):
    prose = r"Bare \int f\,dx, 2*3*4 = 24, $5 and $6, \(\nonsense{x}\)"
    text = answered(visit, server, f"So \\(ax^2\\) and $\\int f\\,dx$:\n$$\nx^2\n- 3x\n$$\n{prose}")
    expect(text.locator("math")).to_have_text(["ax2", "∫fdx", "x2\N{MINUS SIGN}3x"])
    expect(text.locator("math").last).to_have_attribute("display", "block")
    expect(text).to_contain_text(prose)
    base, power = (text.locator("msup > *").nth(index).bounding_box() for index in (0, 1))
    assert power["y"] + power["height"] < base["y"] + base["height"]


def test_a_table_cell_stays_whole(visit, server):
    rows = "| `a|b` | 1 |\n| `a\\|b` | 2 |\n| c<br>d | 3 |\n| $|x|$ | 4 |"
    text = answered(visit, server, f"| What | N |\n|---|---|\n{rows}")
    expect(text.locator("td:nth-child(2)")).to_have_text(["1", "2", "3", "4"])
    expect(text.locator("td:first-child")).to_have_text(["a|b", "a|b", "cd", "|x|"])
    expect(text.locator("td br")).to_have_count(1)


def test_code_is_highlighted_as_it_comes_and_copied_as_written(visit, server):
    server.say(f"</think>\n\n```python\n{CODE}\n```\n```nothing\ndef\n```")
    page = visit(server.url)
    with server.paused() as allow:
        answer = send(page, "Go")
        allow(len(server.tokenizer.encode("</think>\n\n```python\ndef f(x):\n\tre")) + 1)
        expect(answer.locator(".keyword")).to_have_text(["def"])
    expect(answer.locator(".keyword")).to_have_text(["def", "return"])
    expect(answer.locator(".comment")).to_have_text("# y")
    answer.get_by_role("button", name="Copy").first.click()
    expect(answer.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == CODE


def test_the_source_shows_until_the_server_renders_it(visit, server):
    server.say("</think>\n\n$x^2$\n```c\nint x;\n```")
    page = visit(server.url)
    page.route("**/webui/render", lambda route: route.abort())
    with page.expect_event("requestfailed", lambda request: request.url.endswith("render")):
        text = chat(page, "Go").locator(".text")
    expect(text.locator("p, pre")).to_have_text(["$x^2$", "int x;"])
    page.unroute("**/webui/render")
    expect(text.locator("math")).to_have_text("x2")


def test_only_listed_elements_and_attributes_are_built(visit, server):
    def math(tag, attributes):
        return {
            "tag": "math",
            "attributes": {},
            "children": [{"tag": tag, "attributes": attributes, "children": ["z"]}],
        }

    odd = {"href": "/a", "onclick": "a()", "id": "send", "style": "position: fixed; text-align: left"}
    trees = {"a": math("script", {}), "b": math("mi", odd)}

    def answer(route):
        route.fulfill(json={"results": [trees[item["text"]] for item in route.request.post_data_json["items"]]})

    server.say("</think>\n\n$a$ $b$")
    page = visit(server.url)
    page.route("**/webui/render", answer)
    text = chat(page, "Go").locator(".text")
    expect(text).to_have_text("$a$ z")
    assert text.locator("math").inner_html() == '<mi style="text-align: left;">z</mi>'


def test_more_formulas_than_a_request_takes_are_all_typeset(visit, server):
    text = answered(visit, server, "Hi")
    script = """async (element, source) => {
      const { MarkdownView } = await import("./markdown/blocks.js");
      new MarkdownView(element.appendChild(document.createElement("div"))).show(source);
    }"""
    code = "```python\n" + "pass # 😀😀😀😀😀😀😀😀😀😀😀😀😀😀😀\n" * 2000 + "```\n"
    text.evaluate(script, " ".join(f"$x^{{{n}}}$" for n in range(300)) + f" ${'x+' * 3000}x$\n{code}")
    expect(text.locator("math")).to_have_count(300)
    expect(text.locator(".keyword").first).to_have_text("pass")
    assert text.locator("code").text_content() == code.removeprefix("```python\n").removesuffix("\n```\n")
