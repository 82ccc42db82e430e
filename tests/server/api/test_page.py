"""The page, and the first founding report as its author ran it, in headless Chromium."""

import contextlib
import functools
import shutil

import pytest
import trio
from playwright.sync_api import expect, sync_playwright

import triolet
from tests.support.fake import FakeRunner, babble, open_fake_engine, script
from tests.support.hosts import Probe, happens, hosted
from tests.support.server import open_fake_server
from tests.support.tls import issue_certificate

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--no-proxy-server", "--disable-component-update"]
MARKUP = "<img src=x onerror=alert(1)><b>bold</b> "

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


async def browse(visit):
    """Playwright cannot run under Trio, so `visit(page)` has a thread."""

    def run():
        with (
            sync_playwright() as playwright,
            contextlib.closing(
                playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
            ) as browser,
        ):
            expect.set_options(timeout=30_000)
            return visit(browser.new_page(ignore_https_errors=True))

    return await trio.to_thread.run_sync(run)


async def test_the_page_asks_for_the_key_chats_and_stop_returns_the_blocks():
    def model(prompt, generated, key):
        return (script(MARKUP) if len(generated) < len(MARKUP) else babble)(prompt, generated)

    def visit(page):
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.address.url)
        for key, model in (("wrong", ""), ("sesame", "fake")):
            page.get_by_label("API key").fill(key)
            with page.expect_response("**/v1/models"):
                page.get_by_text("Use key").click()
            expect(page.locator("#model")).to_have_text(model)
        expect(page.locator("#unlock")).to_be_hidden()
        for turn in ("1", "2"):
            page.get_by_label("Message").fill("Hello")
            page.keyboard.press("Enter")
            expect(page.locator(".assistant").last).to_contain_text(MARKUP)
            expect(page.locator("#decode")).to_have_text("1")
            expect(page.locator("#held")).not_to_have_text("0")
            expect(page.locator("#rate")).not_to_have_text("0")
            page.get_by_role("button", name="Stop").click()
            expect(page.locator("#held")).to_have_text("0")
            expect(page.locator("#ended-disconnected")).to_have_text(turn)
        assert page.locator("#log img, #log b").count() == 0
        assert not errors
        assert all(request.url.startswith(server.address.url) for request in requests)
        *_, last = (request.post_data_json for request in requests if request.method == "POST")
        assert [message["role"] for message in last["messages"]] == ["user", "assistant", "user"]

    runner = FakeRunner(model, step_seconds=0.02)
    async with open_fake_server(runner, api_key="sesame", metric_prefix="vllm:") as server:
        await browse(visit)


ABORT_ROUNDS = """async (url) => {
  const body = JSON.stringify({messages: [{role: "user", content: "Hi"}], stream: true});
  const options = {method: "POST", body, headers: {"content-type": "application/json"}};
  let chunks = 0;
  for (let round = 0; round < 100; round++) {
    await Promise.all(Array.from({length: 10}, async () => {
      const stopper = new AbortController();
      const response = await fetch(url, {...options, signal: stopper.signal});
      const {value} = await response.body.getReader().read();
      chunks += new TextDecoder().decode(value).startsWith("data: {");
      stopper.abort();
    }));
  }
  return chunks;
}"""


@pytest.mark.parametrize("protocol", ["http/1.1", "h2"])
async def test_100_rounds_of_10_aborted_fetches_from_another_origin(protocol, tmp_path):
    def visit(page):
        page.goto(f"{other.address.url}/elsewhere")
        chunks = page.evaluate(ABORT_ROUNDS, f"{address.url}/v1/chat/completions")
        page.goto(f"{address.url}/health")
        return chunks, page.evaluate("performance.getEntries()[0].nextHopProtocol")

    certificate = issue_certificate(tmp_path)
    tls = {"ssl_certfile": certificate.certfile, "ssl_keyfile": certificate.keyfile}
    async with (
        hosted(Probe()) as other,
        open_fake_engine(FakeRunner(step_seconds=0.005)) as engine,
        trio.open_nursery() as nursery,
    ):
        options = {"allowed_origins": other.address.url} | (tls if protocol == "h2" else {})
        address = await nursery.start(functools.partial(triolet.serve, engine, port=0, **options))
        assert await browse(visit) == (1000, protocol)
        assert await happens(lambda: engine.statistics().kv_blocks_used == 0)
        assert engine.statistics().generated_tokens < 1000 * 200
        assert (await engine.complete("a", triolet.Sampling(max_tokens=2))).text
        nursery.cancel_scope.cancel()
