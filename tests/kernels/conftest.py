import pytest
import torch

from tests.support.on_device import OnDevice

HAS_GPU = torch.cuda.is_available()
# The interpreter's products are silently wrong in bfloat16.
TRITON = ["triton-float32", "triton-float16-fixed", *["triton-bfloat16"] * HAS_GPU]


@pytest.fixture(params=["numba", *TRITON])
def kernels(request):
    torch.manual_seed(0)
    if request.param == "numba":
        from triolet.kernels.cpu.backend import open_cpu_kernels

        with open_cpu_kernels(threads=3) as opened:
            yield opened
        return
    from triolet.kernels.gpu.backend import TritonKernels
    from triolet.kernels.gpu.card import Card

    device, card = ("cuda", None) if HAS_GPU else ("cpu", Card(90, 1))
    _, dtype, *fixed = request.param.split("-")
    triton = TritonKernels(torch.device(device), getattr(torch, dtype), bool(fixed), card)
    yield OnDevice(triton) if HAS_GPU or dtype != "float32" else triton
