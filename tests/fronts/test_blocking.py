"""`triolet.blocking`: leaving a block is the release, whatever Ctrl-C does."""

import gc
import inspect
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import trio
from tqdm import tqdm

import triolet
from tests.support.fronts import PATIENCE, held_by
from tests.support.processes import ROOT
from triolet import Sampling, blocking

SHORT = Sampling(max_tokens=8, temperature=0)
ENDLESS = Sampling(temperature=0)


@contextmanager
def ctrl_c(fake, hold, *, first=True, again=3):
    """Once the step thread is held: a Ctrl-C, more during the clean-up, and then it goes on."""

    def press():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def user():
        try:
            assert hold.reached.wait(PATIENCE)
            if first:
                press()
            for _ in range(again):
                assert fake.cancels.acquire(timeout=PATIENCE)
                press()
            assert fake.cancels.acquire(timeout=PATIENCE) or not again
        finally:
            hold.open()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool:
            pressing = pool.submit(user)
            with pytest.raises(KeyboardInterrupt):
                yield
            pressing.result()
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("front", ["blocking", "aio"])
@pytest.mark.parametrize("name", ["Engine", "Generation"])
def test_a_front_has_the_same_methods(front, name):
    def members(cls):
        public = {key: getattr(cls, key) for key in dir(cls) if not key.startswith("_")}
        return {
            key: inspect.signature(member).parameters if callable(member) else "property"
            for key, member in public.items()
        }

    assert members(getattr(getattr(triolet, front), name)) == members(getattr(triolet, name))


def test_every_call_gives_what_trio_gives(fake):
    async def on_trio():
        async with triolet.open_engine("fake") as engine:
            return await engine.complete("Hi", SHORT)

    expected = trio.run(on_trio)
    with blocking.open_engine(model="fake", served_model_name="mine") as engine:
        assert (engine.model_name, engine.model_names) == ("mine", ("mine",))
        assert engine.complete("Hi", SHORT) == expected
        with engine.generate("Hi", SHORT) as generation:
            assert generation.so_far.text == ""
            assert "".join(chunk.text for chunk in generation) == expected.text
        assert generation.so_far.message == expected.message
        assert engine.detokenize(engine.tokenize("Hi")) == "Hi"
        with pytest.raises(triolet.RequestError, match="cannot embed"):
            engine.embed("Hi")
        with pytest.raises(triolet.RequestError, match="empty"), engine.generate(""):
            pass
    fake.assert_closed()
    with pytest.raises(triolet.EngineError, match="closed"):
        engine.complete("Hi")
    assert engine.statistics().generated_tokens == 16


def test_the_callers_iterator_and_progress_run_on_its_own_thread(fake):
    threads, counts = set(), []

    def prompts():
        threads.add(threading.current_thread())
        yield from "abc"

    def progress(done, total):
        threads.add(threading.current_thread())
        counts.append((done, total, len(engine.tokenize("a"))))  # it may call the engine

    with blocking.open_engine("fake") as engine:
        assert len(engine.complete_many(prompts(), SHORT, progress=progress)) == 3
        with pytest.raises(ZeroDivisionError):
            engine.complete_many(["a", "b"], ENDLESS, progress=lambda done, total: 1 / done)
        assert held_by(engine) == 0
    assert threads == {threading.current_thread()}
    assert counts == [(done, 3, 1) for done in range(4)]


def test_an_iterable_of_any_class_is_read_on_the_callers_thread(fake):
    threads = set()

    class Rows:  # as a data loader is, or tqdm around a generator
        def __iter__(self):
            threads.add(threading.current_thread())
            yield from "abc"

    with blocking.open_engine("fake") as engine:
        assert len(engine.complete_many(prompts=Rows(), sampling=SHORT)) == 3
        assert threads == {threading.current_thread()}
        assert len(engine.complete_many(tqdm(map(engine.tokenize, "abc")), SHORT)) == 3
        assert engine.detokenize(np.array([104, 105])) == "hi"


def test_a_call_from_the_engines_own_thread_fails_and_does_not_hang(fake):
    class Lazy(list):
        def __iter__(self):
            assert engine.statistics().running == 0  # as a log handler might
            yield engine.tokenize("a")

    with blocking.open_engine("fake") as engine:
        with pytest.raises(RuntimeError, match="its own thread"):
            engine.complete_many(Lazy(), SHORT)
        assert engine.complete("Hi", SHORT).text


def test_many_threads_share_an_engine(fake):
    prompts = [f"Prompt {index}" for index in range(64)]
    with blocking.open_engine("fake") as engine, ThreadPoolExecutor(16) as pool:
        apart = list(pool.map(lambda prompt: engine.complete(prompt, SHORT).text, prompts))
        assert apart == [reply.text for reply in engine.complete_many(prompts, SHORT)]
        assert len(set(apart)) == 64


def read_all(engine):
    with engine.generate("Hi", ENDLESS) as generation:
        list(generation)


CALLS = {
    "generate": read_all,
    "complete": lambda engine: engine.complete("Hi", ENDLESS),
    "complete_many": lambda engine: engine.complete_many(["Hi"] * 100, ENDLESS),
}


@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_again_and_again_has_released_by_the_next_line(fake, call):
    with blocking.open_engine("fake") as engine:
        fake.stepping.close()
        with ctrl_c(fake, fake.stepping):
            try:
                CALLS[call](engine)
            finally:
                held = held_by(engine)
        assert held == 0
        assert engine.complete("Hi", SHORT).finish_reason == "length"


@pytest.mark.parametrize("stage", ["loading", "closing"])
def test_ctrl_c_while_loading_or_closing_waits_until_the_engine_has_closed(fake, stage):
    (hold := getattr(fake, stage)).close()
    with ctrl_c(fake, hold, first=stage == "loading"):
        try:
            with blocking.open_engine("fake"):
                assert stage == "closing"
        finally:
            fake.assert_closed()


def test_an_interrupted_read_loses_no_chunk(fake):
    with blocking.open_engine("fake") as engine:
        expected = engine.complete("Hi", SHORT).text
        fake.stepping.close()
        with engine.generate("Hi", SHORT) as generation:
            assert fake.stepping.reached.wait(PATIENCE)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("triolet.calls.Call.poll", lambda _: sys.exit())
                with pytest.raises(SystemExit):
                    next(generation)
            fake.stepping.open()
            assert "".join(chunk.text for chunk in generation) == expected


def test_a_block_that_is_never_left_is_released_when_it_is_dropped(fake):
    with blocking.open_engine("fake") as engine:
        block = engine.generate("Hi", ENDLESS)
        next(block.__enter__())
        call = block._block
        del block
        gc.collect()
        call._block_until(lambda: call.ended)
        assert held_by(engine) == 0


@pytest.mark.parametrize("call", CALLS)
def test_a_death_fails_every_call_and_the_block(fake, call):
    def program():
        with blocking.open_engine("fake") as engine:
            fake.die()
            for _ in range(2):
                with pytest.raises(triolet.EngineError, match="fell off"):
                    CALLS[call](engine)

    with pytest.raises(triolet.EngineError, match="fell off"):
        program()
    fake.assert_closed()


def test_closing_ends_the_calls_of_other_threads(fake):
    with ThreadPoolExecutor(1) as pool:
        with blocking.open_engine("fake") as engine:
            fake.stepping.close()
            waiting = pool.submit(engine.complete_many, ["Hi"] * 1000, ENDLESS)
            assert fake.stepping.reached.wait(PATIENCE)
            fake.stepping.open()
        assert isinstance(waiting.exception(PATIENCE), triolet.EngineError)


def test_what_cannot_be_opened_raises_as_it_does_under_trio(tmp_path):
    with pytest.raises(triolet.LoadError), blocking.open_engine(tmp_path):
        pass
    with pytest.raises(ValueError, match="int3"), blocking.open_engine("m", quantization="int3"):
        pass


def test_a_fork_is_told_and_does_not_hang(fake):
    with blocking.open_engine("fake") as engine:
        with warnings.catch_warnings(action="ignore"):  # of forking with threads
            child = os.fork()
        if child == 0:
            try:
                signal.alarm(PATIENCE)
                engine.complete("Hi")
            except triolet.EngineError as error:
                os._exit(7 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_the_fronts_are_lazy_and_an_engine_left_open_closes_at_exit():
    program = """
import atexit, sys, triolet
assert triolet.__version__ and not {"trio", "asyncio", "numpy"} & set(sys.modules)
triolet.blocking.open_engine
assert not {"quart", "torch", "triolet.aio"} & set(sys.modules)
from tests.support import fake_process
from triolet.server.engine.engine import core_of
fake_process.install()
atexit.register(lambda: print(core_of(engine._thread.engine).ended.is_set()))
engine = triolet.blocking.open_engine("fake").__enter__()
generation = engine.generate([5]).__enter__()
"""
    ran = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "True\n", "")
