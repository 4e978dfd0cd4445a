"""What the Chat tab shows can be read and reached, on a phone too."""

import pytest
from playwright.sync_api import expect

from tests.serve_app.console.steps import box, button, converse, open_tab, press, reply_with

pytestmark = pytest.mark.slow

PHONE = {"width": 360, "height": 640}


def test_a_long_chat_opens_at_its_end_with_the_focus_in_the_box(page):
    reply_with(page, "Line\n\n" * 100 + "The end")
    page.goto("/index#chat")
    converse(page, "one")
    page.reload()
    expect(page.get_by_text("The end")).to_be_in_viewport()
    expect(box(page)).to_be_focused()

    page.locator(".turns").hover()
    page.mouse.wheel(0, -10_000)
    expect(page.locator(".user")).to_be_in_viewport()
    other = open_tab(page)
    press(other, "one")
    converse(other, "two")
    expect(page.locator(".turn")).to_have_count(4)
    expect(page.locator(".user").first).to_be_in_viewport()


def test_a_list_s_numbers_fit_and_a_wide_table_scrolls_with_its_words_whole(page):
    words = ["Internationalisation"] * 6
    table = f"|{'|'.join(words)}|\n{'|-' * 6}|"
    reply_with(page, f"9. a\n10. b\n\n{table}\n\n999. c\n1000. d\n\n| a |\n|-|\n| one | extra |")
    page.set_viewport_size(PHONE)
    page.goto("/index#chat")
    converse(page, "Show")
    spare_px = """(list) => {
        const pen = document.createElement("canvas").getContext("2d");
        const { fontSize, fontFamily, paddingLeft } = getComputedStyle(list);
        pen.font = `${fontSize} ${fontFamily}`;
        return parseFloat(paddingLeft) - pen.measureText(`${list.start + 1}. `).width;
    }"""
    assert [each.evaluate(spare_px) >= 0 for each in page.locator(".content ol").all()] == [
        True
    ] * 2
    assert page.locator("th").first.bounding_box()["height"] < 40  # one line
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.locator("th").last.scroll_into_view_if_needed()
    expect(page.locator("th").last).to_be_in_viewport(ratio=0.9)
    expect(page.locator(".assistant")).to_contain_text("extra")


@pytest.mark.parametrize("size", [PHONE, {"width": 1200, "height": 600}], ids=["phone", "laptop"])
def test_send_stays_on_the_screen_under_banners(page, plan, size):
    plan["models"]["chat"]["status"] = "failed"
    plan["failed"] = {"chat": "a long cause " * 200}
    page.set_viewport_size(size)
    page.goto("/index#chat")
    expect(page.locator("#notice")).to_be_visible()
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    page.route("**/plan", lambda route: route.abort())
    expect(page.locator("#connection")).to_be_visible()
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    press(page, "New chat")  # what lies below can be reached
