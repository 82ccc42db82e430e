"""Whatever happens to the cache on disk, a kernel compiles again and is right."""

import ctypes
import resource
import shutil

import pytest
from numba.core.base import BaseContext

from triolet.kernels.cpu import cache, compiling


def _add(amount):
    def task(args, index, _):
        args[index] += amount

    return task


def start():
    """What a new process does. Gives how many of its two kernels came from the cache."""
    cache._warned.clear()
    hits = 0
    for amount in (1, 2):
        kernel, value = compiling.compiled.__wrapped__(_add, amount), ctypes.c_int64(40)
        kernel.ctypes(ctypes.byref(value), 0, 0)
        assert value.value == 40 + amount
        hits += kernel.cache_hits
    return hits


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIOLET_CACHE_DIR", str(tmp_path / "cache"))
    compiling._cache_folder.cache_clear()
    yield tmp_path / "cache"
    compiling._cache_folder.cache_clear()


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def one_line(caplog):
    (record,) = caplog.records
    assert (record.levelname, record.exc_info) == ("WARNING", None)
    assert "\n" not in record.message
    return record.message


def test_cached_kernels_load_without_readying_the_compiler(folder, monkeypatch):
    start()
    monkeypatch.delattr(BaseContext, "refresh")
    assert start() == 2


def with_a_hole(data):
    """In the machine code, where a pickle stays valid."""
    at = max(data.find(b"\x7fELF"), 0) + 64
    return data[:at] + bytes(64) + data[at + 64 :]


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "hole": with_a_hole,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_compiled_again_and_mended(folder, caplog, damage):
    assert start() == 0
    for path in files_in(folder):
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert start() == 0
    assert start() == 2
    assert str(folder) in one_line(caplog)


def test_a_full_disk_costs_one_warning_and_leaves_nothing_behind(folder, caplog, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # or the limit would cut a .pyc short
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # a write then fails halfway
    try:
        assert start() == 0
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "compile at every start" in one_line(caplog)
    assert not files_in(folder)
    assert (start(), start()) == (0, 2)


def test_a_folder_that_vanishes_is_made_again(folder, caplog):
    start()
    shutil.rmtree(folder)
    assert (start(), start()) == (0, 2)
    assert not caplog.records


def test_a_folder_that_turns_unwritable_costs_one_warning(folder, caplog):
    start()
    shutil.rmtree(folder)
    folder.touch()  # permissions would not stop root
    assert start() == 0
    assert "compile at every start" in one_line(caplog)
