import shutil

import pytest

from placement.report import page
from placement.report.timings import Timings

NO_BACKGROUND_TRAFFIC = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        try:
            chromium = playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=NO_BACKGROUND_TRAFFIC, timeout=0
            )
        except api.Error as error:
            pytest.skip(f"no Chromium: {error}")
        yield chromium
        chromium.close()


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report offline. The test fails if the page asks for anything else, or raises an error."""
    contexts, trouble = [], []

    def open_report(timeline, timed=None, width=1240, touch=False):
        contexts.append(context := browser.new_context(offline=True, has_touch=touch))
        context.set_default_timeout(600_000)
        (path := tmp_path / "report.html").write_text(page.render(timeline, timed or Timings()), "utf-8")
        tab = context.new_page()
        tab.set_viewport_size({"width": width, "height": 720})
        tab.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        tab.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        tab.on("pageerror", lambda error: trouble.append(error))
        tab.goto(path.as_uri())
        assert not trouble
        tab.wait_for_selector("body[data-ready]")
        return tab

    yield open_report
    for context in contexts:
        context.close()
    assert not trouble
