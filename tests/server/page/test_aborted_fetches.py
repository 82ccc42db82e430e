"""The first founding report as its author ran it, in headless Chromium."""

import contextlib
import functools

import pytest
import trio

import triolet
from tests.support.browser import on_a_thread
from tests.support.fake import FakeRunner, open_fake_engine
from tests.support.hosts import Probe, happens, hosted
from tests.support.tls import issue_certificate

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


@contextlib.asynccontextmanager
async def two_origins(**tls):
    """Another site and Triolet, which must hold nothing and still answer when the block ends."""
    async with (
        hosted(Probe()) as other,
        open_fake_engine(FakeRunner(step_seconds=0.005)) as engine,
        trio.open_nursery() as nursery,
    ):
        options = {"port": 0, "allowed_origins": other.address.url} | tls
        address = await nursery.start(functools.partial(triolet.serve, engine, **options))
        yield other.address, address
        assert await happens(lambda: engine.statistics().kv_blocks_used == 0)
        assert engine.statistics().generated_tokens < 1000 * 200
        assert (await engine.complete("a", triolet.Sampling(max_tokens=2))).text
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("protocol", ["http/1.1", "h2"])
def test_100_rounds_of_10_aborted_fetches_from_another_origin(browser, protocol, tmp_path):
    certificate = issue_certificate(tmp_path)
    tls = {"ssl_certfile": certificate.certfile, "ssl_keyfile": certificate.keyfile}
    with (
        contextlib.closing(browser.new_page(ignore_https_errors=True)) as page,
        on_a_thread(two_origins(**(tls if protocol == "h2" else {}))) as (other, address),
    ):
        page.goto(f"{other.url}/elsewhere")
        assert page.evaluate(ABORT_ROUNDS, f"{address.url}/v1/chat/completions") == 1000
        page.goto(f"{address.url}/health")
        assert page.evaluate("performance.getEntries()[0].nextHopProtocol") == protocol
