import pytest
from requirements import require


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # A GPU machine may lack it.

    path = require("chromium")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def open_page(browser):
    """Takes a path or a URL. Any error, dialog or request for another file fails the test."""
    contexts, trouble = [], []

    def opened(place, width=1300, **options):
        url = place if isinstance(place, str) else place.as_uri()
        size = {"width": width, "height": 900}
        contexts.append(browser.new_context(offline=url != place, viewport=size, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(15_000)
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.on("request", lambda r: r.url.partition("?")[0] == url or trouble.append(r.url))
        page.goto(url)
        return page

    yield opened
    for context in contexts:
        context.close()
    assert trouble == []
