"""The first founding report as its author ran it, in headless Chromium."""

import functools

import pytest
import trio

import triolet
from tests.support.browser import CHROMIUM, open_browser
from tests.support.fake import FakeRunner, open_fake_engine
from tests.support.hosts import Probe, happens, hosted
from tests.support.tls import issue_certificate

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


async def browse(visit):
    """Playwright cannot run under Trio, so `visit(page)` has a thread."""

    def run():
        with open_browser() as browser:
            return visit(browser.new_page(ignore_https_errors=True))

    return await trio.to_thread.run_sync(run)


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
