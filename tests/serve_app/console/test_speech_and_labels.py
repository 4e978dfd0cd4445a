"""The Transcribe and Classify tabs in headless Chromium, against the real fleet."""

import json

import pytest
from playwright.sync_api import expect

from tests.serve_app.console.steps import copy_as_curl, give_file, press, run_in_shell
from tests.support.speech import SPOKEN, SPOKEN_WORDS

pytestmark = pytest.mark.slow


def test_a_picked_or_dropped_file_is_transcribed_and_the_text_is_kept(page, tmp_path):
    page.goto("/models/whisper/index")
    panel = page.get_by_role("tabpanel", name="Transcribe")
    press(panel, "Transcribe")
    expect(panel.get_by_role("alert")).to_contain_text("Pick a recording")
    (file := tmp_path / "Jo's note; take,2.ogg").write_bytes(SPOKEN.read_bytes())
    panel.get_by_label("Recording").set_input_files(file)
    panel.get_by_label("Language code").fill("en")
    press(panel, "Transcribe")
    expect(panel.locator(".transcript")).to_contain_text(SPOKEN_WORDS)
    expect(panel.locator("time").first).to_have_text("0:00")
    assert SPOKEN_WORDS in json.loads(run_in_shell(copy_as_curl(panel), tmp_path))["text"]

    page.reload()
    expect(panel.locator(".transcript")).to_contain_text(SPOKEN_WORDS)
    give_file(page, "drop", "notes.mp3", b"no sound")
    press(panel, "Transcribe")
    expect(panel.get_by_role("alert")).to_contain_text("400: file")
    with page.expect_download() as download:
        press(panel, "Download")
    assert SPOKEN_WORDS in download.value.path().read_text()

    give_file(page, "drop", "dropped", SPOKEN.read_bytes())
    panel.get_by_label("Write it").select_option("In English")
    press(panel, "Transcribe")
    expect(panel.locator(".timing")).to_contain_text("dropped · english")


def test_a_text_gets_every_label_and_a_long_one_is_cut_only_on_request(page):
    page.goto("/models/classifier/index")
    panel = page.get_by_role("tabpanel", name="Classify")
    press(panel, "Classify")
    expect(panel.locator(".results .text")).to_have_text(["POSITIVE", "NEGATIVE"])
    panel.get_by_role("textbox", name="Text").fill("A dreadful film. " * 200)
    press(panel, "Classify")
    expect(panel.get_by_role("alert")).to_contain_text("512")
    panel.get_by_label("too long").select_option("cut")
    press(panel, "Classify")
    expect(panel.locator(".results .text")).to_have_text(["NEGATIVE", "POSITIVE"])
