"""What all tabs share, in headless Chromium against the real fleet."""

import json

import pytest
from playwright.sync_api import expect

from tests.serve_app.console.steps import copy_as_curl, run_in_shell

pytestmark = pytest.mark.slow

TABS = ["Fleet", "Chat", "Rerank", "Similarity", "Classify", "Transcribe", "Generate", "Arena"]
TABS += ["Batches"]


def visit(page, tab):
    page.get_by_role("tab", name=tab).click()
    panel = page.get_by_role("tabpanel", name=tab)
    expect(panel).to_be_visible()
    return panel


def test_each_tabs_curl_command_works_in_a_shell(page):
    page.goto("/index")
    assert "chat" in json.loads(run_in_shell(copy_as_curl(visit(page, "Fleet"))))["models"]

    chat = visit(page, "Chat")
    chat.get_by_label("Message").fill(awkward := 'It\'s "$HOME" `pwd` \\n é')
    chat.get_by_label("Max tokens").fill("2")
    command = copy_as_curl(chat)
    assert run_in_shell(command).endswith("data: [DONE]\n\n")
    body = run_in_shell('curl() { for last; do :; done; printf %s "$last"; }; ' + command)
    assert json.loads(body)["messages"] == [{"role": "user", "content": awkward}]

    assert len(json.loads(run_in_shell(copy_as_curl(visit(page, "Rerank"))))["results"]) == 5
    generate = visit(page, "Generate")
    generate.get_by_label("New tokens").fill("2")
    assert run_in_shell(copy_as_curl(generate)).endswith('data: {"done": true}\n\n')
    assert json.loads(run_in_shell(copy_as_curl(visit(page, "Arena"))))["action"]


def test_without_a_clipboard_the_command_is_shown(page):
    page.add_init_script("delete Navigator.prototype.clipboard")
    page.goto("/index")
    page.get_by_role("button", name="Copy as curl").click()
    assert page.get_by_role("dialog").get_by_role("textbox").input_value().endswith("/plan'")


def test_the_api_key_is_asked_for_sent_and_kept_out_of_curl(page):
    def check_key(route):  # the shared fleet has no keys
        if route.request.headers.get("authorization") == "Bearer secret":
            return route.continue_()
        return route.fulfill(status=401, json={"detail": "send a valid API key"})

    for pattern in ("**/plan", "**/rerank"):
        page.route(pattern, check_key)
    page.goto("/index#rerank")
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    page.get_by_label("API key").fill("wrong")
    expect(page.get_by_role("alert")).to_contain_text("refuses this API key")
    page.get_by_label("API key").fill("secret")
    page.reload()
    page.get_by_role("button", name="Rerank").click()
    expect(page.locator(".results li")).to_have_count(5)
    command = copy_as_curl(visit(page, "Rerank"))
    assert "Bearer $API_KEY" in command
    assert "secret" not in command


def test_the_keyboard_alone_is_enough(page):
    page.goto("/index")
    page.keyboard.press("Tab")
    for key, tab in [
        ("ArrowLeft", TABS[-1]),
        ("Home", "Fleet"),
        *[("ArrowRight", t) for t in TABS[1:3]],
    ]:
        page.keyboard.press(key)
        expect(page.get_by_role("tab", name=tab, selected=True)).to_be_focused()
        expect(page.get_by_role("tabpanel", name=tab)).to_be_visible()
    for _ in range(4):  # the key, the model, copy as curl, the query
        page.keyboard.press("Tab")
    page.keyboard.type("Which river flows through the city?")
    page.keyboard.press("Enter")
    expect(page.locator(".results li").first).to_contain_text("Spree")


def test_every_tab_fits_a_phone(page):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto("/index")
    for tab in TABS:
        visit(page, tab)
        assert page.evaluate("document.documentElement.scrollWidth") == 340, tab


def test_colours_follow_the_system(page):
    def brightness(style):
        colour = page.evaluate(f"getComputedStyle(document.body).{style}")
        return sum(map(int, colour.removeprefix("rgb(").removesuffix(")").split(","))) / 765

    page.goto("/index")
    page.emulate_media(color_scheme="light")
    assert brightness("color") < 0.2 and brightness("backgroundColor") > 0.8
    page.emulate_media(color_scheme="dark")
    assert brightness("color") > 0.8 and brightness("backgroundColor") < 0.2


def test_it_works_under_a_prefix(page, fleet):
    def strip_prefix(route):  # as a reverse proxy would
        assert route.request.url.startswith(f"{fleet.url}/llm/")
        route.fulfill(response=route.fetch(url=route.request.url.replace("/llm/", "/", 1)))

    page.route("**/*", strip_prefix)
    page.goto("/llm/models/reranker/index")
    page.get_by_role("button", name="Rerank").click()
    expect(page.locator(".results li")).to_have_count(5)
    assert f"{fleet.url}/llm/models/reranker/rerank" in copy_as_curl(page.locator("#rerank"))
    page.unroute_all(behavior="ignoreErrors")


def test_an_unknown_model_has_no_page(fleet):
    assert fleet.http.get("/models/nobody/index").status_code == 404
    assert fleet.http.get("/").json()["name"] == "Fleetserve"
