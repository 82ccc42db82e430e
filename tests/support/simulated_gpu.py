"""The GPU's whole host path, on a device that computes nothing and only takes time.

Triton binds and specialises each launch as it does for an H100. Compiling is only noted, and a
launch or a graph's replay only lets go of the GIL. It needs a process without TRITON_INTERPRET.
"""

import ctypes
import json
import time
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import triton.compiler
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from triolet.kernels.gpu import backend
from triolet.model.runtime import backends, loader, runner, selfcheck, warmup
from triolet.model.runtime.executor import Executor
from triolet.model.runtime.streams import CpuStream

# Qwen3-8B's layers and launches, with next to no arithmetic in what torch really runs.
NARROW = {
    "model_type": "qwen3",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 36,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "dtype": "float32",
}
OPTIONS = {"load_format": "dummy", "kernels": "triton", "device": "cpu", "dtype": "float32"}
SAMPLING_SECONDS = 0.0002

_call_into_c = ctypes.CDLL(None).getpid


def h100_seconds(rows, context):
    """Qwen3-8B in 16 bits: the weights at 3 TB/s or the matmuls at 650 TFLOP/s, then the KV."""
    return 0.0008 + max(0.0055, rows * 15.2e9 / 650e12) + context * 147456 / 3e12


def save_config(folder, **config):
    Path(folder, "config.json").write_text(json.dumps(NARROW | config))
    return folder


class Step(NamedTuple):
    launched_at: float  # Unix time
    seconds: float  # of the device
    unpadded_seconds: float
    sequences: int
    is_mixed: bool
    host_seconds: float  # of the step thread's processor, since the step before


class SimulatedGpu(CpuStream):
    """Making one changes this process for good."""

    def __init__(self):
        self.takes_time = False
        self.compiled, self.steps = [], []
        self.launches = self.captures = 0
        self._free_at = self._thread_time = 0.0
        self._stub_triton()
        self._stub_loading()
        self._time_steps()

    def new_event(self):
        end = 0.0

        def record():
            nonlocal end
            _call_into_c()
            end = self._free_at

        return SimpleNamespace(
            record=record, synchronize=lambda: time.sleep(max(0, end - time.time()))
        )

    def _launch(self, *_):
        self.launches += 1
        _call_into_c()

    def _stub_triton(self):
        def compile_nothing(source, **_):
            self.compiled.append(source.name)
            return SimpleNamespace(
                run=self._launch, function=0, packed_metadata=0, launch_metadata=lambda *_: None
            )

        def capture(_, step):
            self.captures += 1
            step()
            return self._launch

        triton.compiler.compile, backend.TritonKernels.capture = compile_nothing, capture
        driver.set_active(
            SimpleNamespace(
                get_current_device=lambda: 0,
                get_current_stream=lambda _: 0,
                get_current_target=lambda: GPUTarget("cuda", 90, 32),
            )
        )

    def _stub_loading(self):
        """The checks at start-up would find that nothing is computed."""
        loader.Loader.check_kernels = selfcheck.check_replay = lambda *_: None
        backend.INTERPRETED = backends.TritonBackend.is_gpu = True
        runner.stream_of = lambda _: self
        warm_up = warmup.warm_up

        def warm_up_and_draw(own, *arguments):
            warm_up(own, *arguments)
            own._latest.random_(own.capacity.vocab_size)  # what sampling would have written

        warmup.warm_up = warm_up_and_draw

    def _time_steps(self):
        kind, run, shapes = runner.ModelRunner, Executor.run, []
        forward, sample = kind.forward, kind.sample

        def timed_run(executor, shape):
            shapes.append((shape, time.time()))
            run(executor, shape)

        def timed_forward(own, batch):
            forward(own, batch)
            (shape, began), now, context = shapes.pop(), time.time(), sum(batch.starts)
            seconds = h100_seconds(shape.rows, context)
            if self.takes_time:  # an eager step overlaps its own launches
                start = max(self._free_at, now if shape.replayed else began)
                self._free_at = max(start + seconds, now)
            unpadded = h100_seconds(sum(map(len, batch.tokens)), context)
            before, self._thread_time = self._thread_time, time.thread_time()
            times = seconds + SAMPLING_SECONDS, unpadded + SAMPLING_SECONDS
            host = self._thread_time - before
            self.steps.append(Step(now, *times, len(batch), not shape.decoding, host))

        def timed_sample(own, draws):
            result = sample(own, draws)
            if self.takes_time:
                self._free_at = max(self._free_at, time.time()) + SAMPLING_SECONDS
                own._host.done.record()
            return result

        Executor.run, kind.forward, kind.sample = timed_run, timed_forward, timed_sample
