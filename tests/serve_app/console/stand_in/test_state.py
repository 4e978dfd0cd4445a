"""What the console tells when things change around it, in headless Chromium."""

import pytest
from playwright.sync_api import expect

from tests.serve_app.console.steps import converse, figure, press, reply_with

pytestmark = pytest.mark.slow


def test_a_reply_is_markdown_and_nothing_in_it_runs_or_loads(page):
    reply_with(
        page,
        "**Bold** and `code`\n\n```html\n<b>&amp;</b>\n```\n\n3. third\n4. fourth\n\n"
        "| a |\n|---|\n| 1 |\n\n![a map](http://127.0.0.1:9/x.png) [bad](javascript:alert(1))\n\n"
        "<script>document.title = 'ran'</script>",
    )
    page.goto("/index#chat")
    converse(page, "**as typed**")
    reply = page.locator(".assistant .content")
    for selector, text in {
        "strong": "Bold",
        "pre": "<b>&amp;</b>",
        "td": "1",
        "a": "a map",
    }.items():
        expect(reply.locator(selector)).to_have_text(text)
    expect(reply.locator("ol")).to_have_attribute("start", "3")
    expect(reply).to_contain_text("[bad](javascript:alert(1))")
    expect(reply).to_contain_text("<script>")
    expect(page.locator(".user .content")).to_have_text("**as typed**")
    assert (reply.locator("img, script").count(), page.title()) == (0, "Fleetserve")


def test_a_model_that_failed_to_load_is_counted_and_its_tab_says_why(page, plan):
    del plan["models"]["chat"]
    plan["failed"] = {"chat": "it has no config.json"}
    page.goto("/index")
    expect(page.locator(".summary")).to_have_text("5 models, 4 replicas, 1 failed")
    page.get_by_role("tab", name="Chat").click()
    expect(page.locator("#absent")).to_have_text(
        "“chat” could not be loaded: it has no config.json"
    )


def test_a_model_s_page_says_that_it_failed_though_another_of_its_kind_serves(page, plan):
    plan["models"]["other"] = plan["models"].pop("chat")
    plan["failed"] = {"chat": "it has no config.json"}
    page.goto("/models/chat/index")
    expect(page.get_by_role("tabpanel", name="Chat")).to_be_visible()
    expect(page.locator("#notice")).to_contain_text("“chat” could not be loaded: it has no config")


def test_no_card_stays_green_once_the_server_has_stopped(page):
    page.goto("/index")
    expect(page.locator(".status.healthy")).to_have_count(5)
    page.route("**/plan", lambda route: route.abort())
    expect(page.locator(".status")).to_have_text(["unknown"] * 5)
    page.unroute("**/plan")
    expect(page.locator(".status.healthy")).to_have_count(5)


def test_a_model_that_starts_from_zero_says_so_on_its_card_and_its_tab(page, plan):
    plan["models"]["chat"] |= {"status": "idle", "replicas": 0}
    page.goto("/index#chat")
    expect(page.locator("#notice")).to_contain_text("A request starts one")
    plan["models"]["chat"]["load"]["in_flight"] = 1
    expect(page.locator("#notice")).to_contain_text("“chat” is starting")
    expect(page.locator(".status").first).to_have_text("starting")


def test_sleepers_show_who_shares_who_is_awake_and_how_long_a_wake_takes(page, plan):
    for name in ("chat", "bot"):
        plan["models"][name] |= {"sleep_after_s": 0, "claim": {"releasable": {"ram": 1}}}
    plan["models"]["chat"] |= {"status": "asleep", "wake_s": 0.4}
    plan["models"]["chat"]["load"]["asleep"] = 1
    page.goto("/index")
    card = page.locator(".models article").first
    expect(card).to_contain_text("Takes turns with bot")
    expect(figure(card, "Awake")).to_have_text("0")
    expect(figure(card, "Wakes in")).to_have_text("400 ms")


def test_the_dashboard_link_opens_serve_and_says_where_the_token_is(page):
    page.goto("/index")
    link = page.get_by_role("link", name="Ray dashboard")
    expect(link).to_have_attribute("href", "http://127.0.0.1:8265/#/serve")
    expect(page.locator(".token")).to_contain_text("Its token")


def test_a_bout_has_a_clock_and_says_when_time_runs_out(page):
    page.route("**/query", lambda route: None)
    page.clock.install()
    page.goto("/index#arena")
    expect(page.get_by_role("timer")).to_have_text("30 s left")
    page.clock.pause_at(page.evaluate("Date.now() / 1000 + 60"))
    press(page, "Start")
    page.clock.run_for(30_500)
    expect(page.get_by_role("timer")).to_have_text("0 s left")
    expect(page.locator(".verdict")).to_have_text("Time ran out: a draw.")


def test_a_selection_outlives_an_update_and_back_stays_in_the_console(page, plan):
    page.goto("/index")
    card = page.locator(".models article").first
    card.locator("p.muted").first.select_text()
    plan["models"]["chat"]["replicas"] = 2
    expect(figure(card, "Replicas")).to_contain_text("2 of")
    assert page.evaluate("String(getSelection())") == "chat · x · cpu"
    page.get_by_role("tab", name="Chat").click()
    page.go_back()
    expect(page.get_by_role("tabpanel", name="Fleet")).to_be_visible()


def test_the_error_of_a_wrong_key_goes_when_another_is_entered(page, fleet):
    page.goto("/index#similarity")
    page.get_by_label("API key").fill("wrong")
    press(page, "Compare")
    expect(page.locator("#similarity .error")).to_contain_text("refuses this API key")
    page.get_by_label("API key").fill(fleet.keys["alice"])
    expect(page.locator("#similarity .error")).to_be_hidden()
