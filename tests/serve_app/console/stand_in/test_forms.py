"""The tabs with a form keep what was typed and told."""

import pytest
from playwright.sync_api import expect

from serve_app.http.vectors import MAX_TEXTS
from tests.serve_app.console.steps import open_tab, press

pytestmark = pytest.mark.slow


def test_every_field_outlives_a_reload_and_a_closed_tab(page, plan):
    plan["models"] |= {f"{name}2": model for name, model in plan["models"].items()}
    plan["models"] |= {
        f"{kind}{n}": plan["models"]["gpt"] | {"kind": kind}
        for kind in ("classifier", "transcription")
        for n in (1, 2)
    }
    fields = "section:not(#chat) :is(input:not([type=file]), textarea, select)"
    page.goto("/index")
    for tab in ("Rerank", "Similarity", "Classify", "Transcribe", "Generate", "Arena"):
        page.get_by_role("tab", name=tab).click()
        expect(page.get_by_role("tabpanel", name=tab)).to_be_visible()
        for number, field in enumerate(page.locator(f"{fields}:visible").all()):
            if field.locator("option").count():
                field.select_option(index=1)
            elif field.is_enabled():
                field.fill(f"{len(tab)}{number}")

    def values(tab):
        expect(tab.locator("#arena")).to_be_visible()
        return tab.locator(fields).evaluate_all("all => all.map((field) => field.value)")

    typed = values(page)
    other = open_tab(page, "/index#arena")
    assert values(other) == typed
    other.get_by_role("tab", name="Rerank").click()
    other.get_by_label("Query").fill("Another tab's own")
    page.reload()
    assert values(page) == typed


def test_a_ranking_outlives_a_failed_request_and_a_reload(page):
    results = [{"index": 1, "score": 0.9, "margin": 2.0}]
    page.route("**/rerank", lambda route: route.fulfill(json={"results": results}), times=1)
    page.goto("/index#rerank")
    for _ in range(2):
        press(page, "Rerank")
        expect(page.locator(".results li")).to_contain_text("3.7 million")
    expect(page.locator("#rerank .error")).to_be_visible()
    page.reload()
    expect(page.locator(".results li")).to_contain_text("3.7 million")


def test_generated_texts_outlive_a_reload_in_mid_stream_and_the_next_run(page, fleet):
    page.goto("/index#generate")
    for text in (" saw a ship", " saw fog"):
        press(page, "Generate")
        fleet.next_stream().send({"token": text})
        expect(page.locator(".continuation")).to_have_text(text)
        page.reload()
        expect(page.locator(".continuation")).to_have_text(text)
    page.get_by_text("Earlier texts").click()
    expect(page.locator(".runs p")).to_contain_text("opened the door and saw a ship")
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Erase all texts")
    expect(page.locator(".output")).to_be_empty()


def test_blank_or_too_many_lines_are_told_in_the_form_s_own_words(page):
    page.goto("/index")
    for tab, action, label, text, told in (
        ("Rerank", "Rerank", "Documents", "\n \n", "“Documents” is blank"),
        ("Rerank", "Rerank", "Query", "  ", "“Query” is blank"),
        ("Similarity", "Compare", "Others", "\n \n", "“Others” is blank"),
        ("Similarity", "Compare", "Others", "a\n" * MAX_TEXTS, f"Keep at most {MAX_TEXTS - 1}."),
    ):
        page.get_by_role("tab", name=tab).click()
        panel = page.get_by_role("tabpanel", name=tab)
        panel.get_by_label(label).evaluate("(field, text) => { field.value = text; }", text)
        press(panel, action)
        expect(panel.get_by_role("alert")).to_contain_text(told)
