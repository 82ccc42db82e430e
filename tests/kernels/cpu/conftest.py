import pytest
import torch

from triolet.kernels.cpu.backend import open_cpu_kernels


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    with open_cpu_kernels(threads=3) as opened:
        yield opened
