import math
import os

from attrs import evolve
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from tests.scheduler.harness import Harness, expected_reply
from tests.support.fake import babble
from triolet.scheduler.batch import Adapter, Tile, TowerLimits
from triolet.scheduler.window_blocks import fewest_window_blocks

POOL_TOKENS = 32
STEMS = [[], [0, 1, 2, 0], [0, 1, 2, 0, 1, 2, 0, 1], [0, 1, 2, 0, 2, 2, 2, 2, 1, 1, 1, 1]]
TOWER = TowerLimits(passes=4, group=2, slots=1, blocks=2, cost=1, attention_cost=0.1)
ADAPTERS = [Adapter(number, bytes([number])) for number in range(3)]
WHOLE_TOWER = evolve(TOWER, whole_rows=6)


def mostly_cyclic(prompt, generated):
    """Repeats itself, so that drafts are both accepted and rejected."""
    noise = babble(prompt, generated)
    return noise % 4 if noise % 5 == 0 else ((prompt + generated)[-1] + 1) % 3


class Machine(RuleBasedStateMachine):
    @initialize(
        sequences=st.integers(1, 5),
        draft_rows=st.sampled_from([0, 8]),
        attention=st.sampled_from([0, 0.5]),
        window=st.sampled_from([0, 0, 1, 4, 6, 9]),
        spare_window_blocks=st.sampled_from([0, 2, 9]),
        states=st.sampled_from([0, 0, 0, 2, 5, 12]),
        tower=st.sampled_from([None, None, TOWER, evolve(TOWER, slots=2, blocks=5), WHOLE_TOWER]),
        adapter_slots=st.integers(1, 2),
    )
    def start(
        self,
        sequences,
        draft_rows,
        attention,
        window,
        spare_window_blocks,
        states,
        tower,
        adapter_slots,
    ):
        sizes = POOL_TOKENS // 4, 4, sequences, 5, 0 if states else draft_rows
        self.spare_rows = tower.whole_rows if tower else 0
        blocks = fewest_window_blocks(window + self.spare_rows, 4) + spare_window_blocks
        blocks *= bool(window)
        kinds = {"window": window, "num_window_blocks": blocks, "num_states": states}
        kinds |= {"adapter_costs": (0.0, 0.1, 3.0), "num_adapter_slots": adapter_slots}
        self.harness = Harness(*sizes, mostly_cyclic, attention, tower=tower, **kinds)

    @rule(
        stem=st.sampled_from(STEMS),
        tail=st.lists(st.integers(0, 2), min_size=1, max_size=9),
        max_tokens=st.integers(0, POOL_TOKENS),
        copies=st.integers(1, 3),
        choices=st.sampled_from([1, 1, 2, 4]),
        extras=st.fixed_dictionaries(
            {},
            optional={
                "stop_ids": st.just(frozenset({3})),
                "priority": st.integers(-1, 1),
                "cache_salt": st.just("salt"),
                "adapter": st.sampled_from(ADAPTERS),
                "score_prompt": st.booleans(),
            },
        ),
    )
    def add(self, stem, tail, max_tokens, copies, choices, extras):
        max_tokens = min(max_tokens, POOL_TOKENS - len(stem + tail))
        for _ in range(copies):
            self.harness.add_request([(*stem, *tail)] * choices, max_tokens, **extras)

    @precondition(lambda self: self.harness.scheduler.limits.tower)
    @rule(
        stem=st.sampled_from(STEMS[:2]),
        images=st.lists(st.tuples(st.integers(1, 2), st.sampled_from([1, 6])), max_size=3),
        max_tokens=st.integers(0, 6),
        choices=st.sampled_from([1, 1, 3]),
        priority=st.integers(-1, 1),
    )
    def add_with_images(self, stem, images, max_tokens, choices, priority):
        prompt, tiles = [*stem, 1], []
        for content, length in images:
            tiles.append(Tile(len(prompt), length, (2, length), bytes([content, length])))
            prompt += [2] * length + [1]
        self.harness.add_request([prompt] * choices, max_tokens, priority, tiles=tuple(tiles))

    @rule(
        budget=st.integers(5, 14),
        cost=st.sampled_from([1, 30, math.inf]),
        overlapped=st.booleans(),
        count=st.integers(1, 4),
        late=st.sets(st.integers(0, 5), max_size=2),
    )
    def step(self, budget, cost, overlapped, count, late):
        harness, scheduler = self.harness, self.harness.scheduler
        for _ in range(count):
            batch = harness.launch(budget + self.spare_rows, cost)
            while len(harness.in_flight) > 1:
                harness.commit()
            for span, owner in zip(batch.spans, scheduler.owners(batch), strict=True):
                if owner and owner.id in late and span.end >= len(owner.tokens):
                    scheduler.pause(owner.id)
            if not overlapped:
                harness.commit()

    @rule()
    def resume(self):
        scheduler = self.harness.scheduler
        for key in (*scheduler.running, *scheduler.waiting):
            scheduler.resume(key)

    @precondition(lambda self: self.harness.jobs)
    @rule(data=st.data())
    def cancel(self, data):
        self.harness.release(data.draw(st.sampled_from(list(self.harness.jobs))))

    @precondition(lambda self: self.harness.scheduler.running)
    @rule(data=st.data())
    def preempt(self, data):
        scheduler = self.harness.scheduler
        scheduler.preempt(data.draw(st.sampled_from(list(scheduler.running))))
        self.harness.check()

    def teardown(self):
        if (harness := getattr(self, "harness", None)) is None:
            return
        harness.finish(budget=7 + self.spare_rows)
        for key, job in harness.jobs.items():
            reply, expected = harness.replies[key], expected_reply(job, mostly_cyclic)
            if harness.endings[key] == "released":
                assert reply == expected[: len(reply)]
                continue
            assert reply == expected
            assert harness.endings[key] == ("stop" if job.stop_ids & set(reply) else "length")
            assert harness.scored[key] == (len(job.prompt) - 1 if job.score_prompt else 0)
            assert harness.cached[key] < len(job.prompt)


TestScheduler = Machine.TestCase
EXAMPLES = int(os.environ.get("TRIOLET_SCHEDULER_EXAMPLES", 200))  # `make soak` runs more
TestScheduler.settings = settings(max_examples=EXAMPLES, stateful_step_count=40)
