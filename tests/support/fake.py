"""The real engine, thread and all, on a runner that needs no model."""

import math
import threading
import time
import zlib
from array import array
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import trio

from tests.support.tokenizer import EOS, VOCAB_SIZE, byte_tokenizer
from triolet.model.checkpoint.generation_config import GenerationDefaults
from triolet.model.runtime.interface import Capacity, Sampled, Score
from triolet.scheduler.batch import DEAD_END, FAILED, PLACEHOLDER, Limits
from triolet.server.engine.core import open_core
from triolet.server.engine.engine import Engine, core_of
from triolet.server.engine.loop import ABANDONED
from triolet.server.engine.options import EngineOptions
from triolet.server.text.prompts import PromptEncoder

LETTERS = b"abcdefghijklmnopqrstuvwxyz "


def babble(prompt, generated, key=0):
    """Endless letters that depend on every earlier token."""
    return LETTERS[(zlib.crc32(array("i", prompt + generated)) + key) % len(LETTERS)]


def script(reply):
    """A model that says `reply` (text or ids) and then EOS, whatever it is asked."""
    tokens = list(reply.encode() if isinstance(reply, str) else reply)
    return lambda prompt, generated, key=0: [*tokens, EOS][min(len(generated), len(tokens))]


class FakeRunner:
    """Keeps tokens where KV would be and reads them back through the block tables.

    A scheduling fault therefore changes the output. `model(prompt, generated, key)` picks each
    token (`key` is 0 when greedy), and may return FAILED. `before_step(batch)` runs on the step
    thread and may block or raise. `step_seconds` slows each step down.
    """

    def __init__(
        self,
        model=babble,
        *,
        max_model_len=2048,
        kv_cache_tokens=16384,
        block_size=16,
        max_num_seqs=16,
        max_num_batched_tokens=256,
        max_draft_rows=0,
        vocab_size=VOCAB_SIZE,
        overlaps=False,
        step_seconds=0.0,
        before_step=None,
        draft=None,
    ):
        limits = Limits(
            kv_cache_tokens // block_size,
            block_size,
            max_num_seqs,
            max(max_num_seqs, 32),
            max_draft_rows,
        )
        self.capacity = Capacity(
            limits=limits,
            vocab_size=vocab_size,
            max_model_len=min(max_model_len, kv_cache_tokens),
            max_num_batched_tokens=max(max_num_batched_tokens, max_num_seqs),
            overlaps=overlaps,
        )
        self.model = model
        self.draft = draft
        self.step_seconds = step_seconds
        self.before_step = before_step
        self.steps = self.rows = 0
        self.closed = False
        self._blocks = [[None] * block_size for _ in range(limits.num_blocks)]
        self._latest = {}
        self._contexts = []

    def forward(self, batch):
        if self.before_step:
            self.before_step(batch)
        time.sleep(self.step_seconds)  # even at 0, it lets go of the GIL as a real step does
        size = self.capacity.limits.block_size
        self.steps += 1
        self._contexts = []
        for span in batch.spans:
            self.rows += len(span.tokens)
            for position, token in enumerate(span.tokens, span.start):
                value = self._latest[span.sequence_id] if token == PLACEHOLDER else token
                self._blocks[span.blocks[position // size]][position % size] = value
        for index, span in enumerate(batch.spans):
            if span.logit_rows:
                stored = [token for block in span.blocks for token in self._blocks[block]]
                ends = range(span.end - span.logit_rows + 1, span.end + 1)
                self._contexts += [(index, span.sequence_id, stored[:end]) for end in ends]

    def sample(self, draws):
        results, self._latest = [], {}
        for row, (index, sequence_id, context) in enumerate(self._contexts):
            settings = draws.settings[index]
            results.append(
                self._sample(context, settings, draws.scored.get(row), draws.masks.get(row))
            )
            self._latest[sequence_id] = max(results[-1].token, 0)
        scores = {row: each for row, each in enumerate(results) if each.logprob is not None}
        return lambda: Sampled([each.token for each in results], scores)

    def _sample(self, context, settings, scored, mask):
        if settings is ABANDONED:
            return Score(0, None, ())
        split = settings.prompt_length
        assert (scored is not None) == (len(context) < split), "a row is taken for another"
        if scored is not None:
            token, wanted = scored, settings.prompt_logprobs
        else:
            key = settings.key if settings.temperature else 0
            token, wanted = self.model(context[:split], context[split:], key), settings.logprobs
            early = settings.early_bias if len(context) - split < settings.min_tokens else None
            if early and token in early.tokens[early.values == -math.inf]:
                token = LETTERS[0]
            masks = [mask, settings.allowed and settings.allowed.mask]
            masks = [each for each in masks if each is not None]
            banned = _completions(settings.bad_words, context[split:])
            if (masks or banned) and token != FAILED:
                token = self._allowed(token, masks, banned)
        if wanted is None or token < 0:
            return Score(token, None, ())
        size = self.capacity.vocab_size
        top = tuple(((token + rank) % size, -0.5 - rank) for rank in range(wanted))
        return Score(token, -0.5, top)

    def _allowed(self, token, masks, banned):
        """The token if it is allowed, or else the next one that is."""
        size = self.capacity.vocab_size
        candidates = (candidate % size for candidate in range(token, token + size))
        for mask in masks:
            candidates = filter(partial(_has_bit, mask), candidates)
        return next((t for t in candidates if t not in banned), DEAD_END)


def _has_bit(mask, token):
    return int(mask[token // 32]) >> (token % 32) & 1


def _completions(bad_words, generated):
    """The tokens that would complete one of the words."""
    words = [row[row >= 0].tolist() for row in bad_words.tokens] if bad_words else []
    return {last for last, *earlier in words if generated[: -len(earlier) - 1 : -1] == earlier}


class Gate:
    """A `before_step` that lets a test walk the step thread forward one step at a time."""

    def __init__(self):
        self._token = trio.lowlevel.current_trio_token()
        self._permits = threading.Semaphore(0)
        self._send, self._arrivals = trio.open_memory_channel(float("inf"))
        self._open = False

    def __call__(self, batch):
        if not self._open:
            self._token.run_sync_soon(self._send.send_nowait, batch)
            self._permits.acquire()

    async def arrival(self):
        """Wait until the thread is held before a step, and return that step's batch."""
        return await self._arrivals.receive()

    def allow(self):
        self._permits.release()

    def open(self):
        """Stop holding steps. Do so before leaving a generation: its release needs a turn."""
        self._open = True
        self._permits.release()


@asynccontextmanager
async def open_fake_engine(runner=None, *, tokenizer=None, end_tokens=(EOS,), **options):
    """`options` are the engine's own; sizes are keywords of `FakeRunner`. It is named "fake"."""
    runner = runner or FakeRunner()

    @contextmanager
    def open_runner(check_stop):
        try:
            yield runner
        finally:
            runner.closed = True

    encoder = PromptEncoder(tokenizer or byte_tokenizer())
    defaults = GenerationDefaults(end_tokens=frozenset(end_tokens))
    settings = EngineOptions(**options)
    encoder.set_template_defaults(settings.template_defaults)
    async with open_core("fake", open_runner, encoder, defaults, settings) as core:
        yield Engine(core)


def assert_idle(engine):
    statistics = engine.statistics()
    assert (statistics.running, statistics.waiting, statistics.kv_blocks_used) == (0, 0, 0)
    assert (statistics.window_blocks_used, statistics.states_used) == (0, 0)
    assert (statistics.image_slots_used, statistics.image_blocks_used) == (0, 0)
    assert statistics.adapter_slots_used == 0
    assert not (pixels := core_of(engine).pixels) or pixels.held == 0
