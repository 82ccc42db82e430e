"""Matmuls through cuBLAS: of floats, and of quantized weights that many rows will use."""

import torch
from torch import Tensor

from triolet.arithmetic import ceil_div, round_up
from triolet.kernels.gpu.dequantize import dequantize
from triolet.kernels.gpu.packing import DeviceMatrix
from triolet.kernels.gpu.workspace import Workspace

SLAB_MULTIPLE = 128  # outputs: whole tiles for cuBLAS, at aligned addresses


def linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if out.dtype != x.dtype:
        out.copy_(torch.nn.functional.linear(x, weight, bias))
    elif bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


def dequantized_linear(out: Tensor, x: Tensor, matrix: DeviceMatrix, workspace: Workspace) -> None:
    """In slabs of outputs that are about equal, and fit the workspace."""
    if matrix.order is not None:
        x = x.index_select(1, matrix.order[0])
    outputs = out.shape[1]
    most = max(1, workspace.size // (matrix.inputs * x.itemsize * SLAB_MULTIPLE)) * SLAB_MULTIPLE
    each = round_up(ceil_div(outputs, ceil_div(outputs, most)), SLAB_MULTIPLE)
    for first in range(0, outputs, each):
        own = slice(first, min(first + each, outputs))
        weight = workspace.scratch().take(x.dtype, own.stop - first, matrix.inputs)
        dequantize(weight, matrix, first)
        linear(out[:, own], x, weight, None if matrix.bias is None else matrix.bias[own])
