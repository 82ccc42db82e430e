"""A matrix on the device. Quantized weights stay as codes, four bits two to a byte."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from triolet.arithmetic import round_up
from triolet.kernels.interface import Quantized

WIDEST_TILE = 128  # codes are padded to whole tiles of inputs

_FORM_OF = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.uint8: "int4"}


@attrs.frozen(kw_only=True)
class DeviceMatrix:
    form: str
    inputs: int
    data: Tensor  # [experts or 1, outputs, elements or bytes of an output]
    bias: Tensor | None = None
    group: int = 0
    scales: Tensor | None = None  # [experts or 1, groups, outputs]
    zeros: Tensor | None = None
    order: Tensor | None = None  # [experts or 1, inputs]
    fp8_inputs: bool = False


def pack(
    weights: Sequence[Tensor | Quantized],
    bias: Tensor | None,
    device: torch.device,
    dtype: torch.dtype,
) -> DeviceMatrix:
    bias = None if bias is None else bias.to(device, dtype, copy=True)
    if floats := [weight.to(device, dtype) for weight in weights if isinstance(weight, Tensor)]:
        return DeviceMatrix(form="float", inputs=floats[0].shape[1], data=_stack(floats), bias=bias)
    parts = [weight for weight in weights if isinstance(weight, Quantized)]
    form, inputs = _FORM_OF[parts[0].codes.dtype], parts[0].codes.shape[1]
    padded = round_up(inputs, WIDEST_TILE)

    def codes_of(part: Quantized) -> Tensor:
        codes = pad(part.codes.to(device).view(torch.uint8), (0, padded - inputs))
        if form == "int4":
            return codes[:, 0::2] | codes[:, 1::2] << 4
        return codes.view(torch.int8)

    zeros = [part.zeros.to(device).T for part in parts if part.zeros is not None]
    orders = [torch.arange(inputs).int() if part.order is None else part.order for part in parts]
    is_ordered = any(part.order is not None for part in parts)
    return DeviceMatrix(
        form=form,
        inputs=inputs,
        data=_stack(list(map(codes_of, parts))),
        bias=bias,
        group=parts[0].group if parts[0].group < inputs else padded,
        scales=_stack([part.scales.to(device).T for part in parts]),
        zeros=_stack(zeros) if zeros else None,
        order=_stack(orders).to(device) if is_ordered else None,
        fp8_inputs=parts[0].fp8_inputs,
    )


def _stack(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors).contiguous()
