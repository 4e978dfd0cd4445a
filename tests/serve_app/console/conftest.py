import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

# Without these Chromium contacts its maker's hosts.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


# Not for the session: Playwright holds an event loop, beside which no async test can start its own.
@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need `chromium` on PATH"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def page(browser, fleet):
    """Fails the test on an uncaught error, a breach of the page's policy or a foreign request."""
    context = browser.new_context(
        base_url=fleet.url,
        viewport={"width": 1200, "height": 720},
        permissions=["clipboard-read", "clipboard-write"],
    )
    faults = []
    context.set_default_timeout(60_000)
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    context.on("request", lambda sent: sent.url.startswith(fleet.url) or faults.append(sent.url))
    yield context.new_page()
    context.close()
    assert not faults
