import attrs
import pytest

from tests.support.fake import FakeRunner
from triolet.server.engine.pacing import Pacer

CAPACITY = attrs.evolve(FakeRunner(max_num_batched_tokens=512).capacity, step_seconds=0.1)


@pytest.mark.parametrize(("rows_a_second", "settled"), [(10, 16), (1000, 100), (1e6, 512)])
def test_the_budget_settles_at_what_fits_the_target(rows_a_second, settled):
    pacer = Pacer(CAPACITY)
    for _ in range(12):
        rows = pacer.budget(running=0)
        pacer.observe(rows, rows / rows_a_second)
    assert settled - 16 < pacer.budget(running=0) <= settled


def test_small_steps_do_not_shrink_the_budget():
    pacer = Pacer(CAPACITY)
    before = pacer.budget(running=1)
    for _ in range(12):
        pacer.observe(1, 0.02)
    assert pacer.budget(running=1) == before


def test_there_is_room_for_every_stream_and_some_prefill():
    assert Pacer(CAPACITY).budget(running=200) == 216


def test_without_a_target_the_budget_is_the_most():
    pacer = Pacer(attrs.evolve(CAPACITY, step_seconds=None))
    pacer.observe(512, 100.0)
    assert pacer.budget(running=0) == 512
