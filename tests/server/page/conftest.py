import contextlib

import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab, open_browser, saying, serving

# Too narrow for the engine's column, which is drawn four times a second.
SMALL = {"viewport": {"width": 820, "height": 600}}


@pytest.fixture(scope="package")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture(scope="package")
def hello():
    """The address of a server whose model says "Hello."."""
    with serving(saying("Hello.")) as address:
        yield address


@pytest.fixture
def visit(browser):
    """Opens the page. No tab may throw, break its policy or ask anything of another server."""
    faults = []

    def visit(address, *, beside=None, before=None, path="/", **device):
        def check_request(request):
            if not request.url.startswith((address.url + path, "data:", "blob:")):
                faults.append(request.url)

        context = beside.page.context if beside else browser.new_context(**SMALL | device)
        if not beside:
            stack.callback(context.close)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", check_request)
        if before:
            before(page)
        tab = Tab(page)
        page.goto(beside.page.url if beside else address.url + path)
        expect(tab.box).to_be_enabled()
        return tab

    with contextlib.ExitStack() as stack:
        yield visit
    assert not faults
