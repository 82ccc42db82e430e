import json
import signal

import pytest

from tests.support.fake import open_fake_engine
from tests.support.fake_process import DIE
from tests.support.hosts import happens
from tests.support.processes import FAKE_TRIOLET, ROOT, open_child
from triolet.server.api.models import Models
from triolet.server.batch import lines as reading
from triolet.server.batch.ledger import open_ledger
from triolet.server.batch.lines import BatchError, read_lines
from triolet.server.batch.running import answer_all
from triolet.server.engine.engine import core_of


def entry(custom_id, **body):
    body = {"prompt": [9], "max_tokens": 3, "temperature": 0} | body
    return json.dumps({"custom_id": custom_id, "url": "/v1/completions", "body": body})


def records_in(path):
    return list(map(json.loads, path.read_text().splitlines()))


async def run(source, target):
    with open_ledger(target) as ledger:
        ledger.resume(read_lines(source))
        async with open_fake_engine() as engine:
            left = (line for line in read_lines(source) if line not in ledger)
            await answer_all(Models([core_of(engine)]), left, ledger.add)
    return records_in(target)


def open_command(folder):
    return open_child(*FAKE_TRIOLET, "run-batch", "fake", "-i", folder / "in", "-o", folder / "out")


async def test_a_bad_line_gets_an_error_with_its_number_and_the_rest_go_on(tmp_path, monkeypatch):
    for module in ("lines", "running"):
        monkeypatch.setattr(f"triolet.server.batch.{module}.MAX_LINE", 200)
    bad = ["{", "[]", '{"url": "/v1/completions"}', '{"custom_id": "u", "url": ["/"], "body": {}}']
    bad += [entry("t", temperature=-1), entry("long", prompt="x" * 500), entry("byte?")]
    text = "\n".join([entry("first"), "", *bad, entry("last", n=2, stream=True)])
    (tmp_path / "in").write_bytes(text.encode().replace(b"?", b"\xff"))
    records = await run(tmp_path / "in", tmp_path / "out")
    errors = {record["error"]["line"]: record for record in records if record["error"]}
    assert sorted(errors) == list(range(3, 10))
    assert (errors[7]["custom_id"], errors[7]["response"]["status_code"]) == ("t", 400)
    assert errors[7]["error"]["message"].startswith("Line 7: temperature")
    good = {r["custom_id"]: r["response"]["body"]["choices"] for r in records if not r["error"]}
    assert {key: len(choices) for key, choices in good.items()} == {"first": 1, "last": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_encodings_and_line_ends_read_like_clean_ones(encoding, newline, tmp_path):
    clean = (ROOT / "examples/batch.jsonl").read_text(encoding="utf-8").splitlines()
    clean.append('{"separators that end no line": "\u2028\x85"}')
    (tmp_path / "in").write_bytes(newline.join(clean).encode(encoding))
    assert [line.text for line in reading.read_lines(tmp_path / "in")] == clean


async def test_a_rerun_from_any_cut_of_the_output_loses_and_repeats_nothing(tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join([entry("a"), "oops", entry("b")]))
    ids = sorted(record["id"] for record in await run(source, target))
    whole = target.read_bytes()
    for cut in [*range(0, len(whole), 53), 1, whole.index(b"\n"), whole.index(b"\n") + 1]:
        target.write_bytes(whole[:cut])
        assert sorted(record["id"] for record in await run(source, target)) == ids


async def test_an_output_that_is_not_this_inputs_is_left_alone(tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_text(entry("a"))
    await run(source, target)
    source.write_text(entry("b"))
    for content in (target.read_bytes(), b"my notes", b'{"id": 1}\n'):
        target.write_bytes(content)
        with pytest.raises(BatchError, match="name another output"):
            await run(source, target)
        assert target.read_bytes() == content
    with open_ledger(target), pytest.raises(BatchError, match="another run"):
        await run(source, target)


async def test_the_command_resumes_after_ctrl_c_and_after_a_crash(tmp_path):
    target = tmp_path / "out"
    (tmp_path / "in").write_text("\n".join(entry(str(n), max_tokens=4) for n in range(400)))
    target.touch()
    for signum, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9), (None, 0)):
        size = target.stat().st_size
        async with open_command(tmp_path) as child:
            if signum:
                assert await happens(lambda size=size: target.stat().st_size > size)
                child.process.send_signal(signum)
            assert await child.exit_status() == status, child.output
    assert sorted(int(record["custom_id"]) for record in records_in(target)) == list(range(400))
    assert "400 of 400 lines" in child.output


async def test_lines_that_a_dying_engine_took_with_it_are_left_for_the_rerun(tmp_path):
    (tmp_path / "in").write_text(entry("a", prompt=[DIE]))
    async with open_command(tmp_path) as child:
        assert await child.exit_status() == 1
    assert records_in(tmp_path / "out") == []
