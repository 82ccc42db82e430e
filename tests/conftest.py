import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.checkpoints import save_tiny

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # or torch's idle threads spin
if not Path("/dev/nvidiactl").exists():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is imported

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a two-layer Llama, the byte tokenizer and a 2,048-token context."""
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def ordered_dot(monkeypatch):
    """Triton's interpreter uses BLAS, where a row's bits depend on its place in a tile."""
    import numpy as np

    def matmul(a, b, dtype=None):
        return (a.astype(dtype)[:, :, None] * b.astype(dtype)).sum(axis=1)

    monkeypatch.setattr(np, "matmul", matmul)


@pytest.fixture
def quick_start(monkeypatch):
    """Leaves out the checks at start-up, which take Triton's interpreter seconds."""
    monkeypatch.setattr("triolet.model.runtime.loader.Loader.check_kernels", lambda *_: None)
    monkeypatch.setattr("triolet.model.runtime.selfcheck.check_replay", lambda _: None)
