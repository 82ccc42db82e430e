import math

import pytest

from triolet.server.engine.pacing import Pacer


@pytest.mark.parametrize(("cost_a_second", "settled"), [(10, 16), (1000, 100), (5000, 500)])
def test_the_budget_settles_at_what_fits_the_target(cost_a_second, settled):
    pacer = Pacer(0.1)
    for _ in range(12):
        pacer.observe(pacer.budget, pacer.budget / cost_a_second)
    assert pacer.budget == pytest.approx(settled, abs=1)


def test_small_steps_do_not_shrink_the_budget():
    pacer = Pacer(0.1)
    before = pacer.budget
    for _ in range(12):
        pacer.observe(1, 0.02)
    assert pacer.budget == before


def test_the_budget_does_not_run_far_ahead_of_any_step_that_was_measured():
    pacer = Pacer(0.1)
    for _ in range(100):
        pacer.observe(min(512, pacer.budget), 1e-5)
    assert 512 <= pacer.budget <= 4 * 512


def test_without_a_target_there_is_no_budget():
    pacer = Pacer(None)
    pacer.observe(512, 100.0)
    assert pacer.budget == math.inf
