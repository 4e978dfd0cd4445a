"""What earlier releases stored, storage that is damaged, full or off, and whose it is."""

import json

import pytest
from playwright.sync_api import expect

from tests.serve_app.console.steps import (
    answer_with,
    box,
    converse,
    download_chats,
    enter_key,
    expect_turns,
    open_tab,
    press,
    reply_with,
)

pytestmark = pytest.mark.slow

REPLY = {"role": "assistant", "content": "Old reply", "reasoning": "Hm", "timing": "3 tokens"}
FORMAT_1 = {
    "id": "k3x9",
    "turns": [{"role": "user", "content": "Old chat"}, REPLY | {"finished": False}],
}
SETTINGS = {"system": "Be old.", "temperature": "0.5", "top_p": "", "max_tokens": "7", "seed": ""}
FORMAT_2 = {
    "id": "p0q1",
    "turns": [
        {"id": id_} | turn for id_, turn in zip(("zz", "aa"), FORMAT_1["turns"], strict=True)
    ],
    "settings": SETTINGS | {"model": "second"},
}
FILL_STORAGE = """() => {
    let text = "";
    for (let size = 2 ** 23; size >= 1; size /= 2) {
        try { localStorage.filler = text + "x".repeat(size); text = localStorage.filler; } catch {}
    }
}"""


def open_with(page, values):
    page.goto("/console/icon.svg")
    page.evaluate("values => { Object.assign(localStorage, values); }", values)
    page.goto("/index#chat")


@pytest.mark.parametrize("old", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])
def test_a_chat_of_an_earlier_release_opens_whole_and_goes_on(page, plan, old):
    plan["models"]["second"] = plan["models"]["chat"]
    open_with(page, {"fleetserve chats": json.dumps([old])})
    press(page, "Old chat")
    expect(page.locator(".assistant :is(.reasoning, .timing)")).to_have_text(["Hm", "3 tokens"])
    reply_with(page, ", and more")
    press(page, "Continue")
    expect_turns(page, "Old chat", "Old reply, and more")
    reply_with(page, "New reply")
    sent = converse(page, "More")
    page.reload()
    expect_turns(page, "Old chat", "Old reply, and more", "More", "New reply")
    chosen = (sent["model"], sent["max_tokens"], sent["messages"][0]["content"])
    assert chosen == (("second", 7, "Be old.") if old is FORMAT_2 else ("chat", 1024, "Old chat"))


def test_old_chats_keep_their_order_and_none_goes_to_make_room_for_a_new_one(page):
    def chat(n):
        turns = [
            {"role": ("user", "assistant")[at % 2], "content": f"{n}.{at}"} for at in range(12)
        ]
        return {"id": f"c{n}", "turns": turns}

    open_with(page, {"fleetserve chats": json.dumps([chat(n) for n in range(50)])})
    reply_with(page, "A")
    converse(page, "New")
    assert [each["messages"] for each in download_chats(page)[1:]] == [
        chat(n)["turns"] for n in range(50)
    ]


def test_damaged_data_is_shown_as_it_is_and_harms_nothing_else(page):
    cut = json.dumps([FORMAT_1])[:60]
    junk = ("chat x turn 1", "chat x setting system", "generated 1", "ranking rerank")
    open_with(page, {"fleetserve chats": cut} | {f"fleetserve {name}": '{"cut' for name in junk})
    reply_with(page, "A")
    converse(page, "New")
    page.get_by_role("button", name="Damaged chat data").first.click()
    expect(page.locator(".content")).to_contain_text(cut)
    press(page, '{"cut')
    assert page.evaluate("localStorage['fleetserve chats']") == cut

    odd = [None, {"id": "a"}, {"id": "b", "turns": [None, {"content": 7}], "settings": 3}, FORMAT_1]
    open_with(page, {"fleetserve chats": json.dumps(odd)})
    press(page, "Old chat")
    expect_turns(page, "Old chat", "Old reply")


def test_full_storage_is_told_and_loses_nothing_and_erasing_makes_room(page):
    large = {"id": "large", "turns": [{"role": "user", "content": "Large" + " " * 5000}]}
    open_with(page, {"fleetserve chats": json.dumps([large, FORMAT_2])})
    page.evaluate(FILL_STORAGE)
    questions = []
    page.on("dialog", lambda dialog: (questions.append(dialog.type), dialog.accept()))
    reply_with(page, "New reply")
    press(page, "Old chat")
    converse(page, "More")
    expect(page.locator("#unsaved")).to_be_visible()
    page.reload()
    expect_turns(page, *(turns := ("Old chat", "Old reply", "More", "New reply")))
    assert questions == ["beforeunload"]

    press(page, "Delete Large")
    press(page, "Erase now")
    expect(page.locator("#unsaved")).to_be_hidden()
    other = open_tab(page)
    press(other, "Old chat")
    expect_turns(other, *turns)


def test_with_storage_turned_off_the_console_works_and_says_so(page, fleet):
    page.add_init_script("""for (const name of ["localStorage", "sessionStorage"]) {
        Object.defineProperty(window, name, { get() { throw new DOMException("off"); } });
    }""")
    fleet.needs_key = True
    reply_with(page, "A")
    page.goto("/index#chat")
    enter_key(page, fleet.keys["alice"])
    converse(page, "one")
    expect(page.locator("#unsaved")).to_be_visible()
    assert [turn["content"] for turn in download_chats(page)[0]["messages"]] == ["one", "A"]


def test_a_client_sees_only_what_it_stored_and_gets_it_back(page, fleet):
    fleet.needs_key = True
    reply_with(page, "Alice's reply")
    answer_with(page, "**/generate/stream", {"token": "Alice's story"}, {"done": True})
    open_with(page, {"fleetserve chats": json.dumps([FORMAT_1])})
    enter_key(page, fleet.keys["alice"])
    converse(page, "Alice's message")
    box(page).fill("Alice's draft")
    page.get_by_label("System prompt").fill("Alice's prompt")
    page.get_by_role("tab", name="Generate").click()
    page.locator("#generate").get_by_label("Prompt").fill("Alice's opening")
    press(page, "Generate")
    expect(page.locator(".continuation")).to_have_text("Alice's story")
    page.get_by_role("tab", name="Chat").click()

    def everything():
        return page.evaluate("""document.body.textContent
            + [...document.querySelectorAll("textarea")].map((field) => field.value)""")

    enter_key(page, "")
    expect(page.locator("#chat")).to_be_hidden()
    assert "Alice" not in everything() and "vectors" not in everything()
    enter_key(page, fleet.keys["bob"])
    expect(page.locator(".history li:visible")).to_have_text(["Old chat×"])
    assert "Alice" not in everything()
    enter_key(page, fleet.keys["alice"])
    expect_turns(page, "Alice's message", "Alice's reply")
    for kept in ("draft", "prompt", "opening", "story"):
        assert f"Alice's {kept}" in everything()


def test_naming_a_key_or_turning_keys_off_hides_no_chat(page, plan):
    plan["client"] = {"name": "", "admin": True}
    reply_with(page, "A")
    page.goto("/index#chat")
    converse(page, "one")
    for client, count in (
        ({"name": "bob", "admin": False}, 0),
        ({"name": "ops", "admin": True}, 1),
        (None, 1),
    ):
        plan["client"] = client
        page.reload()
        expect(box(page)).to_be_visible()
        expect(page.locator(".history li")).to_have_count(count)
