"""Drives a scheduler against a fake device, and checks its invariants after every operation."""

import math
from collections import Counter

from tests.support.fake import babble
from triolet.model.drafting.ngrams import Ngrams
from triolet.scheduler.batch import PLACEHOLDER, Job, Limits
from triolet.scheduler.scheduler import Scheduler


def as_seen(job):
    """The prompt, with a number in each image's rows that tells which image it is."""
    seen = list(job.prompt)
    for tile in job.tiles:
        seen[tile.start : tile.end] = (_encoded(tile, row) for row in range(tile.length))
    return seen


def _encoded(tile, row):
    return 100 * tile.digest[0] + row


def root_of(job):
    return job.cache_salt, job.adapter


def expected_reply(job, model=babble):
    reply = []
    while len(reply) < job.max_tokens and not job.stop_ids.intersection(reply):
        reply.append(model(as_seen(job), reply))
    return reply


class Harness:
    """A slot holds the whole prefix it was computed from, so wrongly shared KV is noticed. So does
    a slot of the window pool, and a recurrent state. `kinds` are those fields of `Limits`."""

    def __init__(
        self,
        blocks=64,
        size=4,
        sequences=8,
        logit_rows=8,
        draft_rows=0,
        model=babble,
        attention=0,
        **kinds,
    ):
        limits = Limits(blocks, size, sequences, logit_rows, draft_rows, attention, **kinds)
        self.scheduler = Scheduler(limits)
        self.model = model
        self.jobs, self.replies, self.endings, self.cached = {}, {}, {}, {}
        self.scored = Counter()
        self.rows = 0
        self.in_flight = []
        self._slots, self._window_slots, self._states = {}, {}, {}
        self._latest, self._encoded, self._pieces = {}, {}, {}

    def add(self, prompt, max_tokens=4, **keywords):
        (key,) = self.add_request([prompt], max_tokens, **keywords)
        return key

    def add_request(self, prompts, max_tokens=4, priority=0, **keywords):
        jobs = [Job(tuple(prompt), max_tokens, **keywords) for prompt in prompts]
        keys = range(len(self.jobs), len(self.jobs) + len(jobs))
        self.scheduler.add(keys[0], jobs, priority)
        for key, job in zip(keys, jobs, strict=True):
            self.jobs[key], self.replies[key] = job, []
        self.check()
        return keys

    def release(self, sequence_id):
        self.scheduler.release(sequence_id)
        self.endings.setdefault(sequence_id, "released")
        self.check()

    def launch(self, budget=64, cost=math.inf):
        batch = self.scheduler.schedule(budget, cost, drafts=True)
        batch = batch.with_drafts(self._drafts(batch))
        rows = sum(len(span.tokens) for span in batch.spans)
        assert rows <= budget
        assert sum(span.logit_rows for span in batch.spans) <= self.scheduler.limits.max_logit_rows
        self.rows += rows
        for piece in batch.tile_steps:
            self._encode(piece)
        if self.scheduler.limits.num_adapter_slots:
            for key, slot in zip(batch.sequence_ids, batch.adapter_slots, strict=True):
                wanted = self.jobs[key].adapter
                assert (None if slot < 0 else batch.adapters[slot]) == (wanted and wanted.number)
        spans = map(self._with_images, batch.spans, batch.tile_rows or [None] * len(batch))
        drawn = {span.sequence_id: self._run(span) for span in spans}
        if self.scheduler.limits.window:
            self._run_windows(batch)
        if self.scheduler.limits.num_states:
            self._run_states(batch)
        self._latest = {key: tokens[-1] for key, tokens in drawn.items() if tokens}
        self.in_flight.append((batch, [token for tokens in drawn.values() for token in tokens]))
        self.check()
        return batch

    def _drafts(self, batch):
        """As many as may be."""
        drafts, left = {}, batch.spare_rows
        for key, rows in batch.reserved.items():
            guesses = Ngrams().propose(self.scheduler.running[key].tokens, min(rows, left))
            drafts[key], left = [token for token, _ in guesses], left - len(guesses)
        return drafts

    def _encode(self, piece):
        limits, tile, places = self.scheduler.limits, piece.tile, piece.places
        assert not places.start or self._pieces[piece.slot] == (tile.digest, places.start)
        assert places.stop % limits.tower.group == 0
        self._pieces[piece.slot] = tile.digest, places.stop
        is_done = places.stop == limits.tower.passes * tile.patches
        for row in range(tile.length):
            block = piece.blocks[row // limits.block_size]
            assert self.scheduler.cache.images.pool.holders(block) == 1
            self._encoded[block, row % limits.block_size] = _encoded(tile, row) if is_done else None

    def _with_images(self, span, own):
        begun = [t for t in self.jobs[span.sequence_id].tiles if t.start < span.end]
        assert (own and own.tile) == (begun[-1] if begun else None)
        if own is None or span.start >= (tile := own.tile).end:
            return span
        limits, size = self.scheduler.limits, self.scheduler.limits.block_size
        assert tile.start <= span.start
        assert span.end >= tile.end or not limits.whole_rows
        rows = range(span.start - tile.start, min(span.end, tile.end) - tile.start)
        encoded = tuple(self._encoded[own.blocks[row // size], row % size] for row in rows)
        return span._replace(tokens=encoded + span.tokens[len(rows) :])

    def _run(self, span):
        size, job = self.scheduler.limits.block_size, self.jobs[span.sequence_id]
        slots = [(span.blocks[at // size], at % size) for at in range(span.end)]
        prefix = self._slots[slots[span.start - 1]] if span.start else (root_of(job),)
        assert len(prefix) == span.start + 1
        assert prefix[: len(job.prompt) + 1] == (root_of(job), *as_seen(job)[: span.start])
        assert all(self._slots[slots[at]] == prefix[: at + 2] for at in range(span.start))
        drawn = []
        for slot, token in zip(slots[span.start :], span.tokens, strict=True):
            assert self.scheduler.pool.holders(slot[0]) == 1, "a shared block is being written"
            prefix += (self._latest[span.sequence_id] if token == PLACEHOLDER else token,)
            self._slots[slot] = prefix
            split = len(job.prompt) + 1
            drawn.append(self.model(list(prefix[1:split]), list(prefix[split:])))
        return drawn[len(drawn) - span.logit_rows :]

    def _prefix(self, span, length):
        """What its KV pool's slots say that the span's first tokens are."""
        size = self.scheduler.limits.block_size
        if not length:
            return (root_of(self.jobs[span.sequence_id]),)
        return self._slots[span.blocks[(length - 1) // size], (length - 1) % size]

    def _run_windows(self, batch):
        size, window = self.scheduler.limits.block_size, self.scheduler.limits.window
        tables = list(zip(batch.spans, batch.window_blocks, strict=True))
        for span, table in tables:  # a layer stores every row before it attends
            assert len(table) == len(span.blocks)
            for at in range(span.start, span.end):
                assert self.scheduler.cache.windows.pool.holders(table[at // size]) == 1
                self._window_slots[table[at // size], at % size] = self._prefix(span, at + 1)
        for span, table in tables:
            for at in range(max(0, span.start + 1 - window), span.end):
                assert self._window_slots[table[at // size], at % size] == self._prefix(
                    span, at + 1
                )

    def _run_states(self, batch):
        written = Counter()
        for span, step in zip(batch.spans, batch.states, strict=True):
            assert len(span.tokens) == 1 or not step.repeats
            before = self._states[step.source] if step.source >= 0 else self._prefix(span, 0)
            assert before == self._prefix(span, span.start + step.repeats)
            assert len(dict(step.snapshots)) == len(step.snapshots)
            for row, slot in (*step.snapshots, (len(span.tokens) - 1, step.target)):
                assert 0 <= row < len(span.tokens)
                self._states[slot] = self._prefix(span, span.start + row + 1)
                written[slot] += 1
        assert set(written.values()) <= {1}
        assert not any(written[step.source] for step in batch.states if step.source != step.target)

    def commit(self):
        batch, sampled = self.in_flight.pop(0)
        progress = self.scheduler.commit(batch, sampled)
        for key, first, draw, end, cached_tokens, ending in zip(*progress, strict=True):
            assert key not in self.endings
            self.replies[key] += sampled[draw:end]
            self.scored[key] += draw - first
            self.cached[key] = cached_tokens
            if ending is not None:
                self.endings[key] = ending
        self.check()

    def step(self, budget=64, cost=math.inf):
        batch = self.launch(budget, cost)
        self.commit()
        return batch

    def finish(self, budget=64):
        while self.in_flight:
            self.commit()
        for key in (*self.scheduler.running, *self.scheduler.waiting):
            self.scheduler.resume(key)
        for _ in range(5000):
            if len(self.endings) == len(self.jobs):
                now = self.scheduler.statistics()
                assert now.kv_blocks_used == now.window_blocks_used == now.states_used == 0
                assert now.image_slots_used == now.image_blocks_used == now.adapter_slots_used == 0
                return
            assert self.step(budget), "there is work, and yet nothing was scheduled"
        raise AssertionError("it does not finish")

    def check(self):
        scheduler, running = self.scheduler, self.scheduler.running.values()
        _check_pool(scheduler.pool, [each.blocks for each in running])
        for kind in scheduler.cache.kinds:
            _check_pool(kind.pool, map(kind.held, running))
        if windows := scheduler.cache.windows:
            limits = scheduler.limits
            for each in running:
                behind = max(0, each.computed + 1 - limits.window) // limits.block_size
                assert len(windows.held(each)) == len(each.blocks) - behind
        if images := scheduler.cache.images:
            claims = images._claims
            assert {*claims, *images._line} <= scheduler.running.keys()
            _check_pool(images.pool, [each.blocks for each in claims.values()])
            _check_pool(images.slots, [{each.slot} - {None} for each in claims.values()])
        adapted = [each for each in running if each.job.adapter]
        holders = scheduler.cache.adapters.holders
        assert sorted(key for own in holders for key in own) == sorted(each.id for each in adapted)
        assert scheduler.cache.adapters.used == len({each.job.adapter for each in adapted})
        assert not any(each.blocks for each in scheduler.waiting.values())
        assert len(scheduler.running) <= scheduler.limits.max_num_seqs
        live = sorted([*scheduler.running, *scheduler.waiting])
        assert live == [key for key in self.jobs if key not in self.endings]


def _check_pool(pool, holdings):
    held = Counter(block for blocks in holdings for block in blocks)
    assert [pool.holders(block) for block in range(pool.total)] == [
        held[block] for block in range(pool.total)
    ]
    assert sorted([*held, *pool._blank, *pool._evictable]) == list(range(pool.total))
