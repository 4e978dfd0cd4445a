"""What a person does in the console, and answers that a test gives in the fleet's place."""

import json
import os
import subprocess

from playwright.sync_api import expect

COMPLETIONS = "**/v1/chat/completions"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(page, name):
    button(page, name).click()


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").press("Enter")


def box(page):
    return page.get_by_role("textbox", name="Message")


def say(page, text):
    """Returns the body of the request."""
    box(page).fill(text)
    with page.expect_request(COMPLETIONS) as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def converse(page, text):
    sent = say(page, text)
    expect(page.locator(".turns")).to_have_attribute("aria-busy", "false")
    return sent


def expect_turns(page, *texts):
    expect(page.locator(".turn .content")).to_have_text(list(texts))


def open_tab(page, path="/index#chat"):
    """Another tab of the same browser."""
    other = page.context.new_page()
    other.goto(path)
    return other


def give_file(page, how, name, data, media_type=""):
    """`how` is "paste" or "drop"."""
    script = """([how, name, bytes, type]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], name, { type }));
        const options = { bubbles: true, clipboardData: transfer, dataTransfer: transfer };
        const Kind = how === "paste" ? ClipboardEvent : DragEvent;
        document.activeElement.dispatchEvent(new Kind(how, options));
    }"""
    page.evaluate(script, [how, name, list(data), media_type])


def download_chats(page):
    with page.expect_download() as download:
        press(page, "Download")
    return json.loads(download.value.path().read_text("utf-8"))


def copy_as_curl(panel):
    press(panel, "Copy as curl")
    expect(button(panel, "Copied")).to_be_visible()
    return panel.evaluate("() => navigator.clipboard.readText()")


def run_in_shell(command, folder=None):
    env = {"PATH": os.environ["PATH"]}  # no proxy
    options = {"env": env, "cwd": folder, "text": True, "timeout": 120}
    return subprocess.check_output(["sh"], input=command, **options)


def figure(card, label):
    return card.locator(f"dt:text-is('{label}') + dd")


def event(frame):
    return f"data: {frame if frame == '[DONE]' else json.dumps(frame)}\n\n"


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def answer_with(page, pattern, *frames):
    """In every tab of the browser."""
    page.context.route(pattern, lambda route: route.fulfill(body="".join(map(event, frames))))


def reply_with(page, text):
    answer_with(page, COMPLETIONS, chunk(content=text), chunk("stop"), "[DONE]")
