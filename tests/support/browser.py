"""Headless Chromium, and a server on a thread of its own: Playwright cannot run under Trio."""

import contextlib
import shutil
import threading
from concurrent.futures import Future

import pytest
import trio
from playwright.sync_api import expect, sync_playwright

from tests.support.fake import FakeRunner, open_fake_engine, script
from tests.support.hosts import hosted
from triolet.server.api.app import App
from triolet.server.api.options import ApiOptions

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--no-proxy-server", "--disable-component-update"]
# A window's address bar and a spare renderer would each cost a process for every test. This flag
# replaces Playwright's own, so its later lines repeat what matters of that.
FLAGS += [
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess,"
    "AimEnabled,AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,HttpsUpgrades,"
    "MediaRouter,NetworkTimeServiceQuerying,OptimizationHints,PaintHolding,PreconnectToSearch"
]
LAPTOP = {"viewport": {"width": 1280, "height": 720}}
PHONE = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}


@contextlib.contextmanager
def open_browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        with contextlib.closing(browser):
            yield browser


def saying(reply, *, name="fake", tokenizer=None, **sizes):
    """The opening of an engine whose model always says `reply`, or is `reply`."""
    model = reply if callable(reply) else script(reply)
    return open_fake_engine(FakeRunner(model, **sizes), tokenizer=tokenizer, served_model_name=name)


def serving(*openings, port=0, **options):
    """Gives the address. Leaving the block drops every connection, with no draining."""

    @contextlib.asynccontextmanager
    async def open_server():
        async with contextlib.AsyncExitStack() as stack:
            engines = [await stack.enter_async_context(opening) for opening in openings]
            app = App(engines, ApiOptions(**options))
            async with hosted(app, listen={"port": port}) as hosting:
                yield hosting.address

    return on_a_thread(open_server())


@contextlib.contextmanager
def on_a_thread(block):
    """Holds an async block open under Trio, and gives its value."""
    started, ended = Future(), Future()

    async def run():
        async with block as value:
            stop, token = trio.Event(), trio.lowlevel.current_trio_token()
            started.set_result((value, lambda: token.run_sync_soon(stop.set)))
            await stop.wait()

    def run_thread():
        try:
            ended.set_result(trio.run(run))
        except BaseException as error:
            (ended if started.done() else started).set_exception(error)

    thread = threading.Thread(target=run_thread)
    thread.start()
    value, stop = started.result()
    try:
        yield value
    finally:
        stop()
        thread.join()
    ended.result()


class Tab:
    """The page in one tab, with the bodies of the chat requests that it has sent."""

    def __init__(self, page):
        self.page, self.sent = page, []
        self.box = page.get_by_label("Message", exact=True)
        self.questions = page.locator(".user .content")
        self.replies = page.locator(".assistant > .content")
        self.titles = page.locator("#list a")
        self.notices = page.locator("#notices")
        page.on("request", self._note)

    def _note(self, request):
        if request.url.endswith("/chat/completions"):
            self.sent.append(request.post_data_json)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    @contextlib.contextmanager
    def answered(self):
        """Leaving the block waits for the reply that was asked for in it."""
        with self.page.expect_response("**/chat/completions"):
            yield
        expect(self.page.locator("#send")).to_be_visible()

    def send(self, text):
        self.box.fill(text)
        self.box.press("Control+Enter")

    def ask(self, text):
        with self.answered():
            self.send(text)

    def last_sent(self):
        return [message["content"] for message in self.sent[-1]["messages"]]

    def reload(self):
        self.stored()
        self.page.reload()
        expect(self.box).to_be_enabled()

    def stored(self, *added):
        """The records in IndexedDB, after the page's own writes and then those of `added`."""
        return self.page.evaluate(_STORED, list(added))


_STORED = """async (added) => {
  const store = await import("./page/store.js");
  while (store.unwrittenChats().length > store.failures.size) {
    await new Promise((resolve) => store.events.addEventListener("change", resolve, {once: true}));
  }
  const done = (request) => new Promise((resolve) => request.onsuccess = resolve);
  const database = (await done(indexedDB.open("triolet"))).target.result;
  const transaction = database.transaction("chats", "readwrite");
  for (const record of added) transaction.objectStore("chats").put(record);
  const all = transaction.objectStore("chats").getAll();
  await new Promise((resolve) => transaction.oncomplete = resolve);
  database.close();
  return all.result;
}"""
