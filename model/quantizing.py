"""Quantizes a matrix at load."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from triolet.kernels.interface import Quantized

GROUP = 32
SLAB = 2048  # outputs at a time, which bounds the float32 copies


def quantize_int8(weight: Tensor) -> Quantized:
    outputs, inputs = weight.shape
    codes = torch.empty(outputs, inputs, dtype=torch.int8)
    scales = torch.empty(outputs, -(-inputs // GROUP), dtype=torch.float16)
    for start in range(0, outputs, SLAB):
        rows = slice(start, start + SLAB)
        groups = pad(weight[rows].float(), (0, -inputs % GROUP)).unflatten(1, (-1, GROUP))
        scales[rows] = groups.abs().amax(dim=2) / 127
        # Rounded against the scale as it is stored, not as it was computed.
        steps = scales[rows, :, None].float().clamp(min=1e-30)
        codes[rows] = (groups / steps).round_().clamp_(-127, 127).flatten(1)[:, :inputs]
    return Quantized(codes, scales, GROUP, rounds_inputs=True)
