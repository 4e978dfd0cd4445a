"""The plot of usage on the Fleet tab."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

PERIOD = {"since": "2024-02-01", "until": "2024-03-01"}


def row(day, client, model, tokens):
    counts = {"requests": 1, "prompt_tokens": tokens, "completion_tokens": 0, "audio_seconds": 0}
    return {"day": day, "client": client, "model": model, **counts}


def test_bars_are_split_by_model_or_client_and_names_stay_text(page):
    days = [row("2024-02-29", "<b>ann</b>", "chat", 300), row("2024-02-29", None, "bot", 100)]
    days += [row("2024-02-01", "bob", f"small-{n}", 10) for n in range(10)]
    page.route("**/usage", lambda route: route.fulfill(json=PERIOD | {"days": days, "clients": {}}))
    page.goto("/index")
    bars, legend = page.locator(".usage .day"), page.locator(".usage .legend li")
    expect(bars).to_have_count(30)
    expect(bars.nth(28)).to_have_attribute("title", "2024-02-29: 400 tokens\nchat: 300\nbot: 100")
    heights = [each.bounding_box()["height"] for each in bars.nth(28).locator("span").all()]
    assert heights[0] == pytest.approx(3 * heights[1], abs=1)
    expect(legend.last).to_have_text("Others 50")
    assert len({each.get_attribute("class") for each in legend.all()}) == legend.count()
    page.get_by_label("Split the bars").select_option("client")
    expect(legend).to_have_text(["<b>ann</b> 300", "No name 100", "bob 100"])
    page.get_by_label("What to plot").select_option("audio seconds")
    expect(page.locator(".usage .plot:empty")).to_have_attribute(
        "data-empty", "No audio seconds yet."
    )


def test_a_fleet_without_a_store_says_so(page):
    page.route("**/usage", lambda route: route.fulfill(json=PERIOD | {"days": None}))
    page.goto("/index")
    words = "This fleet has no store to keep its usage."
    expect(page.locator(".usage .plot")).to_have_attribute("data-empty", words)
    expect(page.get_by_label("Split the bars")).to_be_hidden()
