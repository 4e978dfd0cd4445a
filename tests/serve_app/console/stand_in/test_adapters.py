"""Adapters and routes in the model pickers, and adapters on the Fleet tab."""

import pytest
from playwright.sync_api import expect

from tests.serve_app.console.steps import converse, figure, reply_with

pytestmark = pytest.mark.slow


def card(name, parent="chat", kind="chat"):
    return {"id": name, "parent": parent, "kind": kind}


def test_hundreds_of_adapters_are_counted_listed_under_their_base_and_found(page, fleet, plan):
    plan["models"]["chat"] |= {"aliases": ["latest"], "status": "asleep"}
    fleet.cards += [card("chat", None), card("latest"), card("poems", "gpt", "gpt")]
    fleet.cards += [card(f"shop-{n}") for n in reversed(range(500))]
    plan["models"]["chat"]["adapters"] = {"served": 500, "errors": {"torn": "it has no weights"}}
    page.goto("/index")
    expect(page.locator(".models article").first).to_contain_text("“torn”: it has no weights")
    expect(figure(page.locator(".models article"), "Adapters")).to_have_text(["500"])
    page.get_by_role("tab", name="Chat").click()
    options = page.locator("#chat optgroup[label='Adapters of chat'] option")
    expect(options).to_have_text([f"shop-{n}" for n in range(500)])

    page.locator("#chat").get_by_label("Find by name").fill("P-417")
    page.keyboard.press("Enter")
    reply_with(page, "A")
    assert converse(page, "Hi")["model"] == "shop-417"
    expect(page.locator("#notice")).to_contain_text("“chat” is asleep")
    page.reload()
    expect(page.locator("#chat .model")).to_have_value("shop-417")

    page.goto("/models/poems/index")
    expect(page.locator("#generate .model")).to_have_value("poems")
    expect(page.locator("#generate .find")).to_be_hidden()


def test_a_client_with_only_an_adapter_can_chat(page, fleet, plan):
    plan["models"] = {}
    fleet.cards.append(card("shop"))
    reply_with(page, "A")
    page.goto("/index#chat")
    assert converse(page, "Hi")["model"] == "shop"


def test_a_route_is_offered_after_the_models_of_its_kind(page, fleet, plan):
    plan["routes"] = {"prod": {"kind": "chat"}, "search": {"kind": "reranker"}}
    reply_with(page, "A")
    page.goto("/models/prod/index")
    expect(page.locator("#chat .model option")).to_have_text(["chat", "prod"])
    expect(page.locator("#chat optgroup[label='Routes'] option")).to_have_text(["prod"])
    assert converse(page, "Hi")["model"] == "prod"
