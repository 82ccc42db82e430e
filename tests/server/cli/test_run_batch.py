import errno
import json
import os
import signal
import tracemalloc
from pathlib import Path

import pytest

from tests.support.fake import open_fake_engine
from tests.support.fake_process import DIE, NEVER_LOADS
from tests.support.hosts import happens
from tests.support.processes import FAKE_TRIOLET, ROOT, open_child
from triolet.server.api.models import Models
from triolet.server.batch import lines as reading
from triolet.server.batch.ledger import open_ledger
from triolet.server.batch.lines import BatchError, read_lines
from triolet.server.batch.lineup import Lineup
from triolet.server.batch.running import answer_all
from triolet.server.engine.engine import core_of
from triolet.server.engine.options import EngineOptions


def entry(custom_id, **body):
    body = {"prompt": [9], "max_tokens": 3, "temperature": 0} | body
    return json.dumps({"custom_id": custom_id, "url": "/v1/completions", "body": body})


def records_in(path):
    return list(map(json.loads, path.read_text().splitlines()))


async def run(source, target, **resuming):
    with open_ledger(target) as ledger:
        ledger.resume(read_lines(source), **resuming)
        ledger.prune()
        async with open_fake_engine() as engine:
            left = (line for line in read_lines(source) if line not in ledger)
            await answer_all(Models([core_of(engine)]), left, ledger.add)
    return records_in(target)


def open_command(folder, *words):
    files = "-i", folder / "in", "-o", folder / "out"
    return open_child(*FAKE_TRIOLET, "run-batch", *words or ["fake"], *files)


async def command(folder, *words):
    async with open_command(folder, *words) as child:
        return await child.exit_status(), child.output


def replies_in(records):
    """Each has a random request_id, which shows whether it was answered again."""
    return {r["custom_id"]: r["response"]["request_id"] for r in records if not r["error"]}


def assert_one_record_for_each_line(source, records):
    wanted = [[str(line.number), f"{line.digest:016x}"] for line in read_lines(source)]
    assert sorted(record["id"].split("_")[2:4] for record in records) == sorted(wanted)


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


async def test_spaces_and_whole_floats_are_harmless(tmp_path):
    clean = json.loads(entry(7, prompt=[[9, 8]], stop_token_ids=[5], seed=1))
    loose = json.loads(json.dumps(clean), parse_int=float)
    loose |= {"custom_id": 8.0, "method": " post ", "url": " /v1/completions "}
    lines = json.dumps(clean), json.dumps(loose) + ",", entry("half", prompt=[9.5]), entry(1.5)
    (tmp_path / "in").write_text("\n".join(lines))
    records = await run(tmp_path / "in", tmp_path / "out")
    good = {
        repr(r["custom_id"]): r["response"]["body"]["choices"] for r in records if not r["error"]
    }
    assert good.keys() == {"7", "8"}
    assert good["7"] == good["8"]


ITEMS = [{"custom_id": str(n), "text": 'é"]},\n' * n * 9, "n": [-1.5e-7, True]} for n in range(40)]


@pytest.mark.parametrize("piece", [32, 33, 2**16])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ITEMS),
        json.dumps(ITEMS, indent=2) + "\n",
        "\ufeff\n" + json.dumps(ITEMS, indent="\t", ensure_ascii=False).replace("\n", "\r\n"),
        "[\n" + "".join(f"{json.dumps(item)},\n" for item in ITEMS) + "]",
        json.dumps(ITEMS[:9]) + "\n" + json.dumps(ITEMS[9:]),
        "\n".join(json.dumps(item, indent=2) for item in ITEMS),
        f"// x\n```json\n{json.dumps(ITEMS, indent=2)}\n```",
        "".join(f"```json\n{json.dumps(item, indent=2)}\n```\n" for item in ITEMS) + "# end",
    ],
    ids=["compact", "indented", "windows", "last comma", "two arrays", "jq", "fenced", "fences"],
)
def test_an_array_reads_like_its_lines(text, piece, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "PIECE", piece)
    (tmp_path / "in").write_bytes(text.encode())
    lines = list(read_lines(tmp_path / "in"))
    assert [line.number for line in lines] == list(range(1, 41))
    assert [line.text for line in lines] == [json.dumps(i, ensure_ascii=False) for i in ITEMS]


def test_a_comment_in_an_array_may_be_of_any_length(tmp_path):
    (tmp_path / "in").write_text(f'[{{"a": 1}},\n// {entry("x" * 2**18)},\n{{"b": 2}}]')
    assert [line.text for line in read_lines(tmp_path / "in")] == ['{"a": 1}', '{"b": 2}']


@pytest.mark.parametrize("first", ["[]", '[{"a": 1}]', "[INFO] begun", "{"])
def test_a_bad_first_line_does_not_make_a_file_an_array(first, tmp_path):
    (tmp_path / "in").write_text(f"{first}\n{entry('a')}\n")
    assert [line.text for line in read_lines(tmp_path / "in")] == [first, entry("a")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"a": 1},\n{"a" 2}\n]', "at line 3: Expecting ':'"),
        ('[\n{"a": 1},\n', "ends before its array does"),
        ('[\n{"a": "' + "x" * 2**18 + '"}]', "at line 2: a request is longer than"),
        ('[{"a":' + "[" * 50_000, "nests too deeply"),
    ],
    ids=["syntax", "cut short", "long", "deep"],
)
def test_a_broken_array_is_refused_with_its_line(text, message, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_LINE", 2**16)
    (tmp_path / "in").write_text(text)
    with pytest.raises(BatchError, match=message):
        list(read_lines(tmp_path / "in"))


async def test_half_a_character_is_in_an_array_what_it_is_on_a_line(tmp_path):
    lines = entry("a", user="cut \ud83d"), entry("?")
    for name, text in (("lines", "\n".join(lines)), ("array", f"[{','.join(lines)}]")):
        (tmp_path / name).write_bytes(text.encode().replace(b"?", b"\xff"))
        records = await run(tmp_path / name, tmp_path / f"{name}.out")
        assert (list(replies_in(records)), len(records)) == (["a"], 2)


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_never_in_memory_whole(indent, tmp_path):
    (tmp_path / "in").write_text(json.dumps([{"text": "x" * 4000}] * 2000, indent=indent))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_lines(tmp_path / "in")) == 2000
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


async def test_an_arrays_error_names_its_line_and_can_be_mended(tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    items = [json.loads(entry("a")), {"custom_id": "b"}, json.loads(entry("c"))]
    source.write_text(json.dumps(items, indent=1))
    before = await run(source, target)
    (error,) = [record["error"] for record in before if record["error"]]
    assert source.read_text().splitlines()[error["line"]].strip() == '"custom_id": "b"'
    assert error["message"].startswith(f"Line {error['line']}, request 2: url")
    source.write_text(json.dumps([items[0], json.loads(entry("b")), items[2]], indent=4))
    after = await run(source, target)
    assert len(after) == len(replies_in(after)) == 3
    assert replies_in(before).items() < replies_in(after).items()


@pytest.mark.parametrize(
    "mended",
    [[entry("b"), ""], [entry("b")], [], [entry("b"), entry("b2"), entry("a"), entry("b3")]],
    ids=["in place", "joined", "deleted", "more"],
)
async def test_mended_lines_are_redone_and_replies_follow_lines_that_moved(mended, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    rest = ["oops", entry(3.0), *(entry("same", seed=n) for n in range(40))]
    source.write_text("\n".join([entry("a"), entry("b")[:20], entry("b")[20:], *rest]))
    before = {r["response"]["request_id"] for r in await run(source, target) if not r["error"]}
    source.write_text("\n".join([entry("a"), *mended, *rest]))
    after = await run(source, target)
    assert_one_record_for_each_line(source, after)
    assert len(before) == 42
    assert before <= {r["response"]["request_id"] for r in after if not r["error"]}
    assert [r["error"]["line"] for r in after if r["error"]] == [len(mended) + 2]
    assert await run(source, target) == after


@pytest.mark.parametrize("seeds", [[1] * 60, range(60)], ids=["same lines", "same custom_id"])
@pytest.mark.parametrize(("before", "after"), [(0, 1), (0, 40), (40, 0)])
async def test_replies_follow_lines_that_repeat(seeds, before, after, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    lines = [entry("same", seed=seed, max_tokens=1) for seed in seeds]
    runs = []
    for bad_lines in (before, after):
        source.write_text("\n".join([entry("same", seed="bad")] * bad_lines + lines))
        records = await run(source, target)
        assert_one_record_for_each_line(source, records)
        runs.append({r["response"]["request_id"] for r in records if not r["error"]})
    assert len(runs[0]) == 60
    assert runs[0] == runs[1]


async def test_an_output_in_a_read_only_folder_is_still_appended_to(tmp_path, monkeypatch):
    def refuse(*_, **__):  # as for one file that is mounted into a read-only container
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "unlink", refuse)
    (tmp_path / "in").write_text(entry("a"))
    assert list(replies_in(await run(tmp_path / "in", tmp_path / "out"))) == ["a"]


async def test_a_reply_to_a_changed_line_is_dropped_only_on_request(tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join(map(entry, "abc")))
    before = replies_in(await run(source, target))
    source.write_text("\n".join([entry("a"), entry("b", max_tokens=1)]))
    with pytest.raises(BatchError, match=r'2 of the 3 replies .* "b".* --redo-changed'):
        await run(source, target)
    after = await run(source, target, redo_changed=True)
    assert_one_record_for_each_line(source, after)
    assert [key for key, value in replies_in(after).items() if before[key] == value] == ["a"]
    target.write_bytes(target.read_bytes() * 2)
    with pytest.raises(BatchError, match=r"line 3 .* is a second record"):
        await run(source, target)


@pytest.mark.parametrize("step", ["shutil.copymode", "os.fsync", "pathlib.Path.replace", "os.open"])
@pytest.mark.parametrize("crashes", [False, True])
async def test_a_rewrite_that_stops_at_any_step_loses_no_reply(
    step, crashes, tmp_path, monkeypatch
):
    def stop(*_):
        raise KeyboardInterrupt

    source, target = tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join([entry("a"), "oops", entry("b")]))
    before = replies_in(await run(source, target))
    with monkeypatch.context() as patch:
        patch.setattr(step, stop)
        if crashes:  # so nothing is cleaned up
            patch.setattr(Path, "unlink", lambda *_, **__: None)
        with pytest.raises(KeyboardInterrupt):
            await run(source, target, retry_errors=True)
    assert replies_in(records_in(target)) == before
    after = await run(source, target)
    assert replies_in(after) == before
    assert_one_record_for_each_line(source, after)
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


async def test_a_rewritten_output_keeps_its_lock_its_mode_and_its_link(tmp_path):
    source, target, link = tmp_path / "in", tmp_path / "out", tmp_path / "link"
    source.write_text("oops")
    await run(source, target)
    target.chmod(0o640)
    link.symlink_to(target)
    with open_ledger(link) as ledger:
        ledger.resume(read_lines(source), retry_errors=True)
        ledger.prune()
        with pytest.raises(BatchError, match="another run"), open_ledger(target):
            pass
    assert (link.is_symlink(), target.stat().st_mode & 0o777, target.read_text()) == (
        True,
        0o640,
        "",
    )


def lineup(*models, **options):
    return Lineup([(model, EngineOptions(**options)) for model in models])


def test_a_mark_changes_with_the_weights_and_nothing_else(tmp_path, monkeypatch):
    def accepts(now, then, name=None):
        try:
            return now.check_authors({(then.mark(name, 0), "a")}, Path("out")) is None
        except BatchError:
            return False

    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    assert lineup("a").mark(None, 0) == "df23aed0"  # outputs hold it
    assert accepts(lineup("a", served_model_name="x", max_num_seqs=3), lineup("a"))
    assert accepts(lineup("a", "b"), lineup("a"))
    assert accepts(lineup("b", "a"), lineup("a"), "a")
    assert accepts(lineup(f"{tmp_path}/folder/"), lineup("folder"))
    for other in (lineup("b", "a"), lineup("a", revision="v2"), lineup("a", quantization="int4")):
        assert not accepts(other, lineup("a"))
    assert not accepts(lineup("b", served_model_name="x"), lineup("a", served_model_name="x"), "x")
    assert not accepts(lineup("a", lora_modules="x=two"), lineup("a", lora_modules="x=one"), "x")
    # Version 1 has only the name, which may be an alias.
    assert "replies from 'b'" in lineup("a").check_authors({(None, "b")}, Path("out"))
    assert lineup("a").check_authors({(None, "a")}, Path("out")) is None


async def test_bodies_that_name_another_model_are_refused_before_loading(tmp_path):
    (tmp_path / "in").write_text(entry("a", model="gpt-4o") + "\noops")
    status, output = await command(tmp_path, NEVER_LOADS)
    assert status == 1
    assert "add --served-model-name gpt-4o" in output


async def test_the_command_retries_errors_and_refuses_another_model(tmp_path):
    target = tmp_path / "out"
    (tmp_path / "in").write_text("\n".join([entry("a"), entry("b", model="x")]))
    status, output = await command(tmp_path)
    assert (status, "Warning: 1 of 2 requests name 'x'" in output) == (0, True)
    before = target.read_bytes()
    other = "other", "--served-model-name", "x", "--retry-errors"
    status, output = await command(tmp_path, *other)
    assert (status, "--allow-mixed-models" in output, target.read_bytes()) == (1, True, before)
    status, output = await command(tmp_path, *other, "--allow-mixed-models")
    assert status == 0, output
    models = {r["custom_id"]: r["response"]["body"]["model"] for r in records_in(target)}
    assert (models, len(records_in(target))) == ({"a": "fake", "b": "x"}, 2)
