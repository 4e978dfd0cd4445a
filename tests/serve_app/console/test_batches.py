"""The Batches tab, in headless Chromium against the real fleet."""

import pytest
from playwright.sync_api import expect

from tests.serve_app.console.steps import give_file, press
from tests.support.batches import by_id, chat, jsonl

pytestmark = pytest.mark.slow


def start(page, name, content):
    give_file(page, "drop", name, content)
    press(page, "Start batch")
    row = page.locator(".batch-list li").first
    expect(row.get_by_role("heading")).to_have_text(name)
    return row


def test_a_batch_is_started_followed_cancelled_and_downloaded(page):
    page.goto("/index#batches")
    expect(page.get_by_role("tabpanel", name="Batches")).to_be_visible()
    row = start(page, "bad.jsonl", b"\n<img src=x>\n")
    expect(row).to_contain_text("Line 2: invalid JSON")

    row = start(page, "long.jsonl", jsonl([chat(max_tokens=1500, ignore_eos=True)] * 2))
    expect(row).to_contain_text("0 of 2 answered")
    page.once("dialog", lambda dialog: dialog.accept())
    press(row, "Cancel")
    expect(row.locator(".status")).to_have_text("cancelled")

    row = start(page, "<b>x</b>.jsonl", jsonl([{"input": "It rains."}, {}], "/v1/embeddings"))
    expect(row).to_contain_text("1 of 2 answered · 1 failed")
    expect(row.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "2")
    for label, custom_id in {"Answers": "0", "Errors": "1"}.items():
        with page.expect_download() as download:
            press(row, label)
        assert by_id(download.value.path().read_bytes()).keys() == {custom_id}
