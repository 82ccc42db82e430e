"""Runs a list of operations on several threads in one call that never takes the GIL.

An operation's tasks are dealt out as one contiguous range to each thread, which keeps its reads of
the weights sequential; a thread that runs out takes from the others' ranges. Whoever finishes the
last task opens the next operation. So nobody waits for a thread that is asleep or descheduled,
unless it is in the middle of a task. Between calls the workers sleep on a pipe.
"""

import ctypes
import os
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import attrs
import numpy as np
from torch import Tensor

from triolet.arithmetic import round_up
from triolet.kernels.cpu import native
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.memory import allocate
from triolet.kernels.cpu.native import atomic_add, atomic_load, atomic_store, pointer, shifted

# An operation is this many int64: its function, its number of tasks, then its arguments.
OPERATION_WORDS = 32

# The shared state, in int64. Words that different threads write are two cache lines apart.
THREADS, SCRATCH, SCRATCH_BYTES, WAKE_WRITER, CLOSED, LINGERS = range(6)
EPOCH, CURRENT = 16, 17  # CURRENT is the open operation's address, or 0
UNFINISHED, SLEEPERS = 32, 33
RANGES, RANGE_STRIDE = 48, 16  # for each thread: end << 32 | next

SPINS, YIELDS = 200, 400  # before a waiting thread yields its core, and before it sleeps
LINGERING_YIELDS = 2000  # a millisecond or two

Argument = Tensor | np.ndarray[Any, Any] | int | float | None


@attrs.frozen
class Operation:
    """`tasks` calls of a compiled task. An array reaches it as an address, a float as its bits."""

    function: Any
    tasks: int
    arguments: tuple[Argument, ...]
    scratch_bytes: int = 0  # private to the thread, and aligned to a cache line


def _word(argument: Argument) -> int:
    if isinstance(argument, int):
        return argument
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return 0 if argument is None else int(argument.__array_interface__["data"][0])


class Program:
    """Operations in the form that the threads read. It keeps their arrays alive."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._operations = operations
        words: list[int] = []
        for operation in operations:
            record = [operation.function.address, operation.tasks, *map(_word, operation.arguments)]
            assert len(record) <= OPERATION_WORDS
            words += record + [0] * (OPERATION_WORDS - len(record))
        self._words = np.array([*words, 0], np.int64)  # a null function ends it
        self.address = _word(self._words)
        self.scratch_bytes = max(operation.scratch_bytes for operation in operations)


@inline
def _run(state: Pointer, operation: Pointer, index: int, thread: int) -> None:
    # Read for each task: the scratch may have grown since this thread woke.
    scratch = state[SCRATCH] + thread * state[SCRATCH_BYTES]
    native.run_task(operation[0], shifted(operation, 2), index, scratch)


@inline
def _open_next(state: Pointer, operation: Pointer, thread: int) -> None:
    while operation[0] != 0 and operation[1] <= 1:  # not worth telling the others about
        if operation[1] == 1:
            _run(state, operation, 0, thread)
        operation = shifted(operation, OPERATION_WORDS)
    if operation[0] == 0:
        atomic_store(state, CURRENT, 0)
    else:
        tasks, threads = operation[1], state[THREADS]
        atomic_store(state, CURRENT, native.address_of(operation, 0))
        atomic_store(state, UNFINISHED, tasks)
        for owner in range(threads):
            first, end = tasks * owner // threads, tasks * (owner + 1) // threads
            atomic_store(state, RANGES + owner * RANGE_STRIDE, end << 32 | first)
    atomic_add(state, EPOCH, 1)


@inline
def _work(state: Pointer, thread: int) -> None:
    """Returns when no program is running."""
    threads = state[THREADS]
    while True:
        epoch = atomic_load(state, EPOCH)
        finished = current = 0
        for turn in range(threads):
            place = RANGES + (thread + turn) % threads * RANGE_STRIDE
            while True:
                word = atomic_load(state, place)
                if word & 0xFFFFFFFF >= word >> 32:
                    break
                if native.compare_and_swap(state, place, word, word + 1):
                    # The operation stays open until this task is counted, so this is its own.
                    current = atomic_load(state, CURRENT)
                    _run(state, pointer(current, np.int64), word & 0xFFFFFFFF, thread)
                    finished += 1
        if finished and atomic_add(state, UNFINISHED, -finished) == finished:
            _open_next(state, shifted(pointer(current, np.int64), OPERATION_WORDS), thread)
            continue
        if atomic_load(state, CURRENT) == 0:
            return
        waited = 0
        while atomic_load(state, EPOCH) == epoch:
            waited += 1
            if waited < SPINS:
                native.relax(0)
            elif waited < YIELDS:
                native.sched_yield()
            else:
                native.usleep(20)  # an idle core lets the system move the late thread onto it


@inline
def _linger(state: Pointer) -> None:
    for _ in range(LINGERING_YIELDS):
        if atomic_load(state, CURRENT) != 0 or atomic_load(state, LINGERS) == 0:
            return
        native.sched_yield()


def _lead() -> Task:
    def task(state: Pointer, program: int, _: int) -> None:
        _open_next(state, pointer(program, np.int64), 0)
        if atomic_load(state, CURRENT) != 0:
            # One byte wakes one worker; which bytes does not matter.
            sleepers = atomic_add(state, SLEEPERS, 0)  # unlike a load, it cannot pass a store
            if sleepers:
                native.write(state[WAKE_WRITER], native.address_of(state, 0), sleepers)
            _work(state, 0)

    return task


def _follow() -> Task:
    def task(state: Pointer, thread: int, wake_reader: int) -> None:
        inbox = native.address_of(state, RANGES + thread * RANGE_STRIDE + 1)
        while not atomic_load(state, CLOSED):
            _work(state, thread)
            _linger(state)
            # Counted before it looks, so that the leader sees either it asleep or it the work.
            atomic_add(state, SLEEPERS, 1)
            if atomic_load(state, CURRENT) == 0:
                native.read(wake_reader, inbox, 1)
            atomic_add(state, SLEEPERS, -1)

    return task


def _without_gil(function: Any) -> Any:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(function.address)


class Pool:
    """The thread that calls `run` is one of the `threads`."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._lead, follow = _without_gil(compiled(_lead)), _without_gil(compiled(_follow))
        self._state = allocate(8 * (RANGES + threads * RANGE_STRIDE)).numpy().view(np.int64)
        self._address = _word(self._state)
        self._scratch_bytes = 0
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._state[THREADS], self._state[WAKE_WRITER] = threads, self._writer
        self._workers = [
            threading.Thread(
                target=follow,
                args=(self._address, thread, self._reader),
                name=f"triolet-kernel-{thread}",
                daemon=True,  # a frozen engine is abandoned, and must not keep the process alive
            )
            for thread in range(1, threads)
        ]
        for worker in self._workers:
            worker.start()

    def run(self, program: Program) -> None:
        if program.scratch_bytes > self._scratch_bytes:
            self._scratch_bytes = round_up(program.scratch_bytes, 4096)
            self._scratch = allocate(self._scratch_bytes * self.threads)
            self._state[SCRATCH] = self._scratch.data_ptr()
            self._state[SCRATCH_BYTES] = self._scratch_bytes
        self._lead(self._address, program.address, 0)

    def linger(self, lingers: bool) -> None:
        """For a run of short programs, each of which could be over before a sleeper had woken."""
        self._state[LINGERS] = lingers

    def close(self) -> None:
        # Told outright: a forked child may hold the pipe open, and then closing it wakes nobody.
        self._state[CLOSED] = 1
        with suppress(BlockingIOError):
            os.write(self._writer, bytes(len(self._workers)))
        for worker in self._workers:
            worker.join()
        os.close(self._writer)
        os.close(self._reader)
