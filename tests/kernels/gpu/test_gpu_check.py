"""The harness of `make gpu-check`, and its cheapest parts. Without a card, that rehearses all."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.gpu_check.harness import Harness, Part, time_limit
from tests.gpu_check.stages import STAGE_SECONDS, STAGES
from tests.support.hosts import happens
from tests.support.processes import ROOT

# What a bare GPU machine lacks. A None in sys.modules makes the import fail.
ABSENT = ["numba", "llguidance", "psutil", "quart", "hypercorn", "cattrs", "prometheus_client"]
MACHINE = {"gpu": None, "gib": 10, "cores": 8}
FAULTY = """
import os, signal, subprocess, sys, time
from tests.gpu_check.report import REPORT

def passes(rehearsal):
    return {"rehearsal": rehearsal}

def raises(rehearsal):
    raise ValueError("wrong")

def fails_one_case(rehearsal):
    for divisor in (0, 1):
        with REPORT.case(f"by {divisor}") as figures:
            figures["quotient"] = 1 / divisor
    return REPORT.figures

def leave_a_child():
    with REPORT.case("early") as figures:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        figures["child"] = child.pid

def crashes(rehearsal):
    leave_a_child()
    os.kill(os.getpid(), signal.SIGKILL)

def hangs(rehearsal):
    leave_a_child()
    time.sleep(120)
"""


@pytest.fixture
def run_stage(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def run(parts, seconds=100):
        Harness(MACHINE, tmp_path).run_stage("stage", parts, seconds)
        return json.loads((tmp_path / "stage.json").read_text())

    return run


def faulty(name, seconds=30, **others):
    return Part(name, f"faulty:{name}", seconds, **others)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def gpu_check(*arguments, **environment):
    command = [sys.executable, "-m", "tests.gpu_check", "--rehearse", *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


async def test_a_part_that_goes_wrong_costs_no_other_and_leaves_no_process(run_stage):
    parts = [faulty("hangs", 3), *map(faulty, ["crashes", "raises", "fails_one_case", "passes"])]
    results = run_stage([faulty("lacks", needs=("json", "no_such_package")), *parts])
    assert {name: (each["status"], each.get("error")) for name, each in results.items()} == {
        "lacks": ("skipped", "it needs no_such_package"),
        "hangs": ("timed out", "it was killed after 3 s"),
        "crashes": ("crashed", "its process ended with status -9"),
        "raises": ("failed", "ValueError: wrong"),
        "fails_one_case": ("failed", "in by 0"),
        "passes": ("passed", None),
    }
    assert results["passes"]["figures"] == {"rehearsal": True}
    assert results["fails_one_case"]["figures"]["by 1"] == {"quotient": 1}
    children = [results[name]["figures"]["early"]["child"] for name in ("hangs", "crashes")]
    assert await happens(lambda: all(map(is_gone, children)))


def test_a_stage_stops_at_its_budget_and_a_later_run_adds_to_its_file(run_stage):
    results = run_stage([faulty("hangs"), faulty("passes")], seconds=0.2)
    assert [each["status"] for each in results.values()] == ["timed out", "not run"]
    assert [each["status"] for each in run_stage([faulty("passes")]).values()] == [
        "timed out",
        "passed",
    ]


def test_parts_share_the_card_only_as_far_as_its_memory_goes(run_stage, monkeypatch):
    company, fits = [], Harness._fits

    def noted(harness, part, running):
        if allowed := fits(harness, part, running):
            company.append({part.name, *(each.name for each in running)})
        return allowed

    monkeypatch.setattr(Harness, "_fits", noted)
    sizes = {"alone": None, "a": 6, "b": 6, "c": 4}
    run_stage([Part(name, "faulty:passes", 30, gib=gib) for name, gib in sizes.items()])
    assert company[:3] == [{"alone"}, {"a"}, {"a", "c"}]
    assert company[3] in ({"b"}, {"b", "c"})


@pytest.mark.parametrize("stage", ["serving", "tuning"])
def test_every_part_keeps_its_share_though_all_before_it_hang(stage):
    left, parts = STAGE_SECONDS, STAGES[stage]
    for index, part in enumerate(parts):
        limit = time_limit(part, parts[index + 1 :], left)
        assert limit >= part.seconds
        left -= limit


def test_the_exit_status_tells_of_a_part_that_did_not_pass(tmp_path):
    assert gpu_check("nccl", "--seconds=0", f"--output={tmp_path}").returncode == 1
    assert "no such stage or part: ncl" in gpu_check("ncl").stderr


def test_the_engines_parts_run_without_the_servers_packages(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules |= dict.fromkeys({ABSENT})"
    )
    names = "abort_storm", "nccl", "http_load"
    done = gpu_check(*names, f"--output={tmp_path}", PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, (
        done.stdout + done.stderr + (tmp_path / "correctness.log").read_text()
    )
    assert done.stdout.endswith("passed: abort_storm nccl\nskipped: http_load\n")
    assert "it needs quart, hypercorn, cattrs, prometheus_client" in done.stdout
