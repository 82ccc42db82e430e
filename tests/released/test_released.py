"""What was released keeps working. The files beside this one were written by commit 2c0dd49."""

import json
from pathlib import Path

import pytest

from tests.released.surface import surface
from tests.support.processes import FAKE_TRIOLET, open_child

HERE = Path(__file__).parent


async def test_nothing_that_was_released_has_gone():
    released = (HERE / "surface.txt").read_text().splitlines()
    now = await surface()
    assert sorted(set(released) - set(now)) == []
    # A new function may require arguments. One that was released may require no more than it did.
    names = {line.split()[1].partition("(")[0] for line in released}
    required = [line for line in now if line.endswith("required") and line not in released]
    assert [line for line in required if line.split()[1].partition("(")[0] in names] == []


@pytest.mark.parametrize("cut_short", [False, True])
async def test_an_output_of_run_batch_in_version_1_is_resumed(cut_short, tmp_path):
    """It has a reply in each dialect and three errors, and lacks the input's last two lines."""
    old = (HERE / "batch_v1_output.jsonl").read_bytes()
    (output := tmp_path / "out").write_bytes(old + old[:40] * cut_short)
    files = "-i", HERE / "batch_v1_input.jsonl", "-o", output
    async with open_child(*FAKE_TRIOLET, "run-batch", "fake", *files) as child:
        assert await child.exit_status() == 0, child.output
    assert "9 of 9 lines" in child.output
    assert "3 have an error" in child.output
    assert output.read_bytes().startswith(old)
    added = [json.loads(line) for line in output.read_bytes()[len(old) :].splitlines()]
    assert sorted(record["custom_id"] for record in added) == ["later 1", "later 2"]
    (like,) = [r for r in map(json.loads, old.splitlines()) if r["custom_id"] == "completion"]
    for record in added:
        assert (record.keys(), record["response"].keys()) == (like.keys(), like["response"].keys())
