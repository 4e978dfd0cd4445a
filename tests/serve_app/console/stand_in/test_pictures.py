"""Pictures in the Chat tab: how they get in, what is sent, and what is kept."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.serve_app.console.steps import (
    COMPLETIONS,
    box,
    converse,
    copy_as_curl,
    download_chats,
    give_file,
    open_tab,
    press,
    reply_with,
    run_in_shell,
)
from tests.support.fleet import wait_for
from tests.support.pictures import data_url, plain, saved

pytestmark = pytest.mark.slow

RED, BLUE = plain("red"), plain("blue")
COUNT_STORED = """() => new Promise((resolve) => {
    indexedDB.open("fleetserve").onsuccess = ({ target }) => {
        const counting = target.result.transaction("pictures").objectStore("pictures").count();
        counting.onsuccess = () => resolve(counting.result);
    };
})"""


def part(data):
    return {"type": "image_url", "image_url": {"url": data_url(data)}}


def pick(page, name, data, media_type):
    with page.expect_file_chooser() as chooser:
        press(page, "Add picture")
    chooser.value.set_files({"name": name, "mimeType": media_type, "buffer": data})


@pytest.fixture(autouse=True)
def chat(page, plan):
    reply_with(page, "A")
    page.goto("/index#chat")
    expect(box(page)).to_be_focused()


def test_pictures_are_sent_in_order_shown_kept_and_erased_with_their_chat(page):
    give_file(page, "paste", "red.png", RED, "image/png")
    give_file(page, "drop", "unwanted.png", RED, "image/png")
    pick(page, "<b>blue.png", BLUE, "image/png")
    press(page, "Remove unwanted.png")
    expect(page.locator(".attached canvas")).to_have_count(2)
    page.reload()
    asked = [part(RED), part(BLUE), {"type": "text", "text": "Which?"}]
    assert converse(page, "Which?")["messages"] == [{"role": "user", "content": asked}]
    expect(page.locator(".attached")).to_be_hidden()

    other = open_tab(page)
    press(other, "Which?")
    shown = other.locator(".turn.user").get_by_role("img", name="<b>blue.png")
    corner = "(canvas) => [...canvas.getContext('2d').getImageData(0, 0, 1, 1).data]"
    assert shown.evaluate(corner) == [0, 0, 255, 255]
    give_file(other, "paste", "red.png", RED, "image/png")
    contents = [each["content"] for each in converse(other, "")["messages"]]
    assert contents == [asked, "A", [part(RED)]]
    assert download_chats(other)[0]["messages"][0]["content"] == asked

    other.on("dialog", lambda dialog: dialog.accept())
    assert other.evaluate(COUNT_STORED) == 3
    press(other, "Delete Which?")
    press(other, "Erase now")
    wait_for(lambda: other.evaluate(COUNT_STORED) == 0)


def test_a_large_photo_is_sent_upright_and_smaller_and_stays_out_of_local_storage(page):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8))
    pick(page, "photo.jpg", saved(noise.resize((5200, 3900)), "JPEG", exif=exif), "image/jpeg")
    url = converse(page, "Look")["messages"][0]["content"][0]["image_url"]["url"]
    sent = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    assert (sent.size, sent.getexif().get(0x0112)) == ((3122, 4163), None)
    assert page.evaluate("JSON.stringify(localStorage).length") < 2000

    body = json.loads(run_in_shell("curl() { cat; }\n" + copy_as_curl(page.locator("#chat"))))
    assert body["messages"][0]["content"][0]["image_url"]["url"] == url


def test_a_refused_picture_says_why_and_goes_back_to_the_box(page):
    give_file(page, "drop", "holiday.heic", b"\0\0\0\x18ftypheic", "image/heic")
    expect(page.locator("#chat .error")).to_contain_text("“holiday.heic” is no picture that")
    refusal = {"status": 400, "json": {"error": {"message": "it cannot see"}}}
    page.route(COMPLETIONS, lambda route: route.fulfill(**refusal), times=1)
    give_file(page, "paste", "red.png", RED, "image/png")
    converse(page, "Look")
    expect(page.locator("#chat .error")).to_contain_text("it cannot see")
    expect(box(page)).to_have_value("Look")
    assert converse(page, "Again")["messages"][0]["content"][0] == part(RED)


def test_without_room_a_picture_is_still_sent_and_its_loss_is_told(page):
    page.evaluate("() => { IDBObjectStore.prototype.put = () => { throw new Error('full'); }; }")
    give_file(page, "paste", "red.png", RED, "image/png")
    assert converse(page, "Look")["messages"][0]["content"][0] == part(RED)
    expect(page.locator("#unsaved")).to_be_visible()
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    expect(page.locator(".turn.user")).to_contain_text("“red.png” is no longer stored")
    assert converse(page, "More")["messages"][0]["content"] == "Look"
