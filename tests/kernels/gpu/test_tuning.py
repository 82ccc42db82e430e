import json

import attrs
import pytest
import torch

from tests.gpu_check import sweeping, tune_attention, tune_matmul


@pytest.mark.parametrize("part", [tune_attention, tune_matmul])
def test_a_rehearsal_times_every_setting_and_peer(part):
    cases = json.loads(json.dumps(part.run(rehearsal=True)))["cases"]
    assert "error" not in str(cases)
    assert [len(case["tried"]) for case in cases.values()] == [2, 2]


@attrs.frozen
class Setting:
    stages: int


def test_a_sweep_survives_a_failure_distrusts_a_wrong_result_and_ends_in_time(monkeypatch):
    out, ran = torch.zeros(4), []

    def run(setting, _):
        ran.append(setting.stages)
        if setting.stages == 2:
            raise RuntimeError("out of shared memory")
        out.fill_(1 + (setting.stages == 3))

    costs = {1: 10, 3: 1, 4: 5, 5: 7}
    monkeypatch.setattr(sweeping, "microseconds", lambda run, _: run(0) or costs[ran[-1]])
    trial = sweeping.Trial(
        default=Setting(1),
        choices={"stages": (2, 3, 4, 5)},
        run=run,
        copies=1,
        out=out,
        peers={},
        read_bytes=1,
        flops=1,
    )
    figures = sweeping.sweep(trial, deadline=float("inf"))
    assert figures["best"]["setting"] == {"stages": 4}
    assert ["error" in each for each in figures["tried"]] == [False, True, True, False, False]
    late = sweeping.sweep(trial, deadline=0)
    assert (late["finished"], late["tried"]) == (False, [late["default"]])
