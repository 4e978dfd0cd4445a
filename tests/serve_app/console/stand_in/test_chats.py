"""A chat loses nothing over reloads, browser tabs and slips."""

import pytest
from playwright.sync_api import expect

from tests.serve_app.console.steps import (
    COMPLETIONS,
    answer_with,
    box,
    button,
    chunk,
    converse,
    expect_turns,
    open_tab,
    press,
    reply_with,
    say,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _on_the_chat_tab(page, plan):
    page.goto("/index#chat")


def contents(sent):
    return [message["content"] for message in sent["messages"]]


def test_a_message_outlives_a_reload_or_a_closed_tab_before_the_first_token(page, fleet):
    say(page, "Do not lose me")
    fleet.next_stream()
    page.reload()
    expect_turns(page, "Do not lose me", "")
    press(page, "Continue")
    fleet.next_stream()
    other = open_tab(page)
    page.close()
    press(other, "Do not lose me")
    press(other, "Continue")
    fleet.next_stream().finish("Kept")
    expect_turns(other, "Do not lose me", "Kept")


def test_a_reply_goes_on_while_a_new_chat_is_open(page, fleet):
    say(page, "First")
    first = fleet.next_stream()
    press(page, "New chat")
    say(page, "Second")
    fleet.next_stream().finish("Two")
    first.finish("One")
    expect_turns(page, "Second", "Two")
    press(page, "First")
    expect_turns(page, "First", "One")


def test_a_reload_in_mid_stream_keeps_every_word_that_was_shown(page, fleet):
    say(page, "Count")
    fleet.next_stream().send(chunk(content="1 "), chunk(content="2"))
    expect_turns(page, "Count", "1 2")
    page.reload()
    with page.expect_request(COMPLETIONS) as sent:
        press(page, "Continue")
    assert contents(sent.value.post_data_json) == ["Count", "1 2"]
    fleet.next_stream().finish(" 3")
    expect_turns(page, "Count", "1 2 3")


def test_settings_are_kept_as_they_are_typed_and_shared_by_tabs(page):
    reply_with(page, "Aye.")
    page.get_by_label("System prompt").fill("Be a pirate.")
    page.reload()
    converse(page, "Hello")
    other = open_tab(page)
    press(other, "Hello")
    page.get_by_label("System prompt").fill("Be a judge.")
    other.locator("#chat").get_by_label("Temperature").fill("0.25")
    page.reload()
    expect(other.get_by_label("System prompt")).to_have_value("Be a judge.")
    for tab in (other, page):
        sent = converse(tab, "Go on")
        assert (contents(sent)[:3], sent["temperature"]) == (["Be a judge.", "Hello", "Aye."], 0.25)


def test_two_browser_tabs_lose_no_turn_of_one_chat(page):
    reply_with(page, "A")
    converse(page, "one")
    other = open_tab(page)
    press(other, "one")
    converse(other, "two")
    expect_turns(page, "one", "A", "two", "A")
    assert len(converse(page, "three")["messages"]) == 5
    expect_turns(other, "one", "A", "two", "A", "three", "A")


def test_a_second_tab_watches_a_reply_and_cannot_replace_it(page, fleet):
    say(page, "Count")
    (stream := fleet.next_stream()).send(chunk(content="1"))
    other = open_tab(page)
    press(other, "Count")
    expect(other.locator(".remark")).to_contain_text("Another browser tab")
    expect(button(other, "Continue")).to_be_hidden()
    box(other).fill("Too early")
    box(other).press("Enter")
    stream.finish(" 2")
    expect_turns(other, "Count", "1 2")
    expect(box(other)).to_have_value("Too early")


def test_a_tab_that_seemed_dead_and_the_tab_that_went_on_both_keep_their_reply(page, fleet):
    say(page, "Count")
    (first := fleet.next_stream()).send(chunk(content="1"))
    other = open_tab(page)
    press(other, "Count")
    expect_turns(other, "Count", "1")
    other.evaluate("() => { const now = Date.now; Date.now = () => now() + 60_000; }")
    press(other, "Continue")
    fleet.next_stream().finish(" two")
    first.finish(" 2")
    for tab in (other, page):
        expect_turns(tab, "Count", "1 2", "1 two")
    expect(page.locator(".turns")).to_have_attribute("aria-busy", "false")
    assert contents(say(page, "More")) == ["Count", "1 two", "More"]


def test_reasoning_stays_when_its_reply_starts_again(page, fleet):
    say(page, "Think")
    fleet.next_stream().send(chunk(reasoning_content="Half a thought"))
    expect(page.locator(".assistant .reasoning")).to_have_text("Half a thought")
    page.keyboard.press("Escape")
    press(page, "Continue")
    fleet.next_stream().finish("Done")
    expect_turns(page, "Think", "", "Done")
    expect(page.locator(".assistant .reasoning").first).to_have_text("Half a thought")


def test_a_chat_that_is_deleted_in_one_tab_goes_on_whole_in_another(page):
    reply_with(page, "A")
    converse(page, "one")
    other = open_tab(page)
    press(other, "Delete one")
    expect(page.locator(".remark")).to_contain_text("deleted in another")
    assert contents(converse(page, "two")) == ["one", "A", "two"]
    press(other, "one")
    expect_turns(other, "one", "A", "two", "A")


def test_a_deletion_can_be_undone_until_it_is_erased(page):
    reply_with(page, "A")
    for text in ("one", "two"):
        converse(page, text)
        press(page, "New chat")
    button(page, "Delete two").dblclick()
    expect(page.locator(".history li")).to_have_text(["one×"])
    page.reload()
    page.get_by_text("Deleted in the last 7 days").click()
    press(page, "Undo deleting two")
    expect_turns(page, "two", "A")

    press(page, "Delete two")
    press(page, "Erase now")  # and the question is dismissed
    expect(page.locator(".bin li")).to_have_count(1)
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Erase now")
    assert '"two"' not in page.evaluate("Object.values(localStorage).join()")
    press(page, "Delete one")
    page.clock.set_system_time(page.evaluate("Date.now() / 1000") + 8 * 24 * 3600)
    page.reload()
    expect(box(page)).to_be_visible()
    assert '"one"' not in page.evaluate("Object.values(localStorage).join()")


def test_each_chat_and_each_tab_keeps_its_own_draft(page):
    reply_with(page, "A")
    converse(page, "one")
    box(page).fill("Mine")
    other = open_tab(page)
    press(other, "one")
    expect(box(other)).to_have_value("Mine")
    box(other).fill("Theirs")
    for tab, text in ((page, "Mine"), (other, "Theirs")):
        tab.reload()
        expect(box(tab)).to_have_value(text)
    converse(other, "Sent")
    press(page, "New chat")
    box(page).fill("Never sent")
    page.close()
    press(other, "Never sent")
    expect(box(other)).to_have_value("Never sent")
    press(other, "one")
    expect(box(other)).to_have_value("Mine")


def test_editing_an_old_copy_of_a_draft_does_not_replace_the_newer_one(page):
    reply_with(page, "A")
    converse(page, "one")
    box(page).fill("Begun")
    other = open_tab(page)
    press(other, "one")
    expect(box(other)).to_have_value("Begun")
    box(page).fill("Begun and finished")
    page.close()
    other.wait_for_function("() => Object.values(localStorage).join().includes('finished')")
    converse(other, "Something else")
    other.reload()
    expect(box(other)).to_have_value("Begun and finished")


def test_a_system_prompt_with_no_message_yet_is_in_the_history(page):
    page.get_by_label("System prompt").fill("Be a pirate.")
    other = open_tab(page)
    press(other, "Be a pirate.")
    expect(other.get_by_label("System prompt")).to_have_value("Be a pirate.")


def test_a_refused_message_goes_back_before_what_was_typed_since(page, fleet):
    say(page, "First")
    box(page).fill("Second")
    fleet.next_stream().send({"error": {"message": "too long"}})
    expect(page.locator("#chat .error")).to_have_text("too long")
    page.reload()
    expect(box(page)).to_have_value("First\n\nSecond")
    expect_turns(page)


def test_a_failed_continue_keeps_the_reply(page):
    answer_with(page, COMPLETIONS, chunk(content="Half"), chunk("length"), "[DONE]")
    converse(page, "Hello")
    answer_with(page, COMPLETIONS, {"error": "the engine failed"})
    press(page, "Continue")
    expect(page.locator("#chat .error")).to_have_text("the engine failed")
    expect_turns(page, "Hello", "Half")


def test_chats_can_be_read_when_the_fleet_has_no_chat_model(page, plan):
    reply_with(page, "A")
    converse(page, "one")
    del plan["models"]["chat"]
    page.reload()
    expect(page.locator("#absent")).to_contain_text("no model of the kind")
    expect(page.locator(".assistant")).to_be_visible()
