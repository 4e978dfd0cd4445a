"""The console and /docs against a real fleet that has keys, and a model that cannot load."""

import pytest
from playwright.sync_api import expect

from serve_app.config import DEFAULT_KEYS_ENV
from tests.serve_app.console.steps import enter_key, figure, press
from tests.support.fleet import running_fleet

pytestmark = pytest.mark.slow

ADMIN_KEY, GAMES_KEY = "sk-4f1d9c0b7a", "sk-83e5a27c6d"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    models = {
        "sumobot": {"kind": "action", "source": "builtin:sumobot"},
        "broken": {"kind": "chat", "source": str(tmp_path_factory.mktemp("empty"))},
    }
    clients = {"ops": {"admin": True}, "games": {"models": ["sumobot"]}}
    env = {DEFAULT_KEYS_ENV: f"ops: {ADMIN_KEY}\ngames: {GAMES_KEY}"}
    with running_fleet(models, env=env, clients=clients) as running:
        yield running


def test_a_client_sees_only_its_own_even_after_an_admin_used_the_page(page):
    page.goto("/index")
    enter_key(page, ADMIN_KEY)
    expect(page.locator(".models h3")).to_have_text(["sumobot", "broken"])
    expect(page.get_by_role("link", name="Ray dashboard")).to_be_visible()
    enter_key(page, GAMES_KEY)
    expect(page.locator(".models h3")).to_have_text(["sumobot"])
    expect(figure(page, "Your requests")).to_have_text("0")
    expect(page.locator(".dashboard:visible, .for-admins:visible")).to_have_count(0)
    assert "broken" not in page.content()
    page.get_by_role("tab", name="Arena").click()
    press(page, "Start")
    expect(page.locator(".blue .answer")).not_to_be_empty()


def test_a_failed_model_s_page_is_the_console_and_says_why_to_those_who_may_know(page):
    page.goto("/models/broken/index")
    expect(page.locator("#connection")).to_contain_text("needs an API key")
    enter_key(page, ADMIN_KEY)
    expect(page.locator("#absent")).to_contain_text("“broken” could not be loaded")
    enter_key(page, GAMES_KEY)
    expect(page.locator("#notice")).to_contain_text("may not use")
    assert "could not be loaded" not in page.content()


def test_the_docs_page_sends_the_key_to_the_root_route(page):
    page.goto("/docs")
    press(page, "Authorize")
    page.get_by_label("auth-bearer-value").fill(GAMES_KEY)
    page.get_by_role("button", name="Apply credentials").first.click()
    page.get_by_role("button", name="Close").first.click()
    page.locator("[data-path='/']").click()
    press(page, "Try it out")
    press(page, "Execute")
    answer = page.locator(".live-responses-table tbody")
    expect(answer.locator(".response-col_status")).to_have_text("200")
    expect(answer).to_contain_text("sumobot")
