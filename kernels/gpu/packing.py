"""A matrix on the device. Quantized weights stay as codes, four bits two to a byte."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from triolet.arithmetic import round_up
from triolet.kernels.block_forms import FP4_TABLE
from triolet.kernels.gpu.blocks import pack_blocks, table_words
from triolet.kernels.interface import Quantized

WIDEST_TILE = 128  # codes are padded to whole tiles of inputs

_FORM_OF = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.uint8: "int4"}
_BY_EXPERT = ("data", "scales", "zeros", "order", "output_scales")
# Older cards have neither type, so a kernel tells them apart by the integers that stand for them.
_SCALES_AS = {torch.float8_e4m3fn: torch.int8, torch.float8_e8m0fnu: torch.uint8}


@attrs.frozen(kw_only=True)
class DeviceMatrix:
    form: str
    inputs: int
    data: Tensor  # [experts or 1, outputs, elements or bytes of an output]
    bias: Tensor | None = None  # [outputs], or [experts, outputs]
    group: int = 0
    scales: Tensor | None = None  # [experts or 1, groups, outputs]
    zeros: Tensor | None = None
    order: Tensor | None = None  # [experts or 1, inputs]
    fp8_inputs: bool = False
    # For the form "table": four int32, of four values each. For "blocks", its whole layout.
    table: tuple[int, ...] | None = None
    output_scales: Tensor | None = None  # [experts or 1, outputs]


def pack(
    weights: Sequence[Tensor | Quantized],
    bias: Tensor | None,
    device: torch.device,
    dtype: torch.dtype,
) -> DeviceMatrix:
    parts = [_pack_one(weight, device, dtype) for weight in weights]
    if any(part.order is not None for part in parts):
        in_order = torch.arange(parts[0].inputs, dtype=torch.int32, device=device)
        parts = [attrs.evolve(p, order=in_order) if p.order is None else p for p in parts]
    stacked: dict[str, Any] = {
        name: torch.stack([getattr(part, name) for part in parts]).contiguous()
        for name in _BY_EXPERT
        if getattr(parts[0], name) is not None
    }
    bias = None if bias is None else bias.to(device, dtype, copy=True).contiguous()
    return attrs.evolve(parts[0], bias=bias, **stacked)


def _pack_one(weight: Tensor | Quantized, device: torch.device, dtype: torch.dtype) -> DeviceMatrix:
    """Its tensors have no axis for experts yet."""
    if isinstance(weight, Tensor):
        return DeviceMatrix(form="float", inputs=weight.shape[1], data=weight.to(device, dtype))
    form, inputs = _FORM_OF[weight.codes.dtype], weight.codes.shape[1]
    padded, table = round_up(inputs, WIDEST_TILE), None
    order = None if weight.order is None else weight.order.to(device)
    if weight.blocks is not None:  # its scales are among its bytes
        data, layout = pack_blocks(weight, padded, device)
        ones = torch.ones(1, len(data), device=device)
        return DeviceMatrix(
            form="blocks",
            inputs=inputs,
            data=data,
            group=padded,
            scales=ones,
            order=order,
            table=layout,
        )
    if weight.table == FP4_TABLE:
        form = "fp4"
    elif weight.table is not None:
        form, table = "table", table_words(weight.table)
    scales = weight.scales.view(_SCALES_AS.get(weight.scales.dtype, weight.scales.dtype))
    codes = pad(weight.codes.to(device).view(torch.uint8), (0, padded - inputs))
    is_narrow = weight.codes.dtype == torch.uint8
    return DeviceMatrix(
        form=form,
        inputs=inputs,
        data=codes[:, 0::2] | codes[:, 1::2] << 4 if is_narrow else codes.view(torch.int8),
        group=weight.group if weight.group < inputs else padded,
        scales=scales.to(device).T,
        zeros=None if weight.zeros is None else weight.zeros.to(device).T,
        order=order,
        fp8_inputs=weight.fp8_inputs,
        table=table,
        output_scales=None if weight.output_scales is None else weight.output_scales.to(device),
    )
