"""A fake model behind the real `open_engine`, for the fronts that run it on a thread."""

import threading
from contextlib import contextmanager

from tests.support.fake import FakeRunner
from tests.support.tokenizer import EOS, byte_tokenizer
from triolet.calls import Call
from triolet.model.checkpoint.generation_config import GenerationDefaults
from triolet.server.engine import engine
from triolet.server.engine.bridge import Bridge
from triolet.server.engine.opening import ModelFiles
from triolet.server.text.prompts import PromptEncoder

PATIENCE = 60  # seconds after which a test that waits for another thread has failed


class Hold:
    """A place where the step thread stops, from `close` until `open`."""

    def __init__(self):
        self.reached, self._open = threading.Event(), threading.Event()
        self.open()

    def __call__(self, *_):
        if not self._open.is_set():
            self.reached.set()
            assert self._open.wait(PATIENCE)

    def close(self):
        self._open.clear()

    def open(self):
        self._open.set()


class FakeModel:
    """Whatever name is opened gives this. `cancels` counts the attempts to end a call."""

    def __init__(self, monkeypatch):
        self.loading, self.stepping, self.closing = Hold(), Hold(), Hold()
        self.runner = FakeRunner(before_step=self.stepping, step_seconds=0.001)
        self.cancels = threading.Semaphore(0)
        self.release_sent = threading.Event()
        cancel, release = Call.cancel, Bridge.release

        def counted(call):
            cancel(call)
            if not call.ended:
                self.cancels.release()

        def noted(bridge, lease):
            release(bridge, lease)
            self.release_sent.set()

        monkeypatch.setattr(Call, "cancel", counted)
        monkeypatch.setattr(Bridge, "release", noted)
        monkeypatch.setattr(engine, "read_model", self._read)

    def _read(self, name, options):
        defaults = GenerationDefaults(end_tokens=frozenset([EOS]))
        files = None, self._open_runner, PromptEncoder(byte_tokenizer()), defaults
        return ModelFiles(*files, name=name, options=options, adapters={})

    @contextmanager
    def _open_runner(self, check_stop, **_):
        try:
            self.loading()
            check_stop()
            yield self.runner
        finally:
            self.closing()
            self.runner.closed = True

    def die(self):
        def fail(batch):
            raise RuntimeError("the device fell off the bus")

        self.runner.before_step = fail

    def assert_closed(self):
        assert self.runner.closed
        assert "triolet-engine" not in [thread.name for thread in threading.enumerate()]


def held_by(engine):
    statistics = engine.statistics()
    return statistics.running + statistics.waiting + statistics.kv_blocks_used
