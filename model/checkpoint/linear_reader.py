"""Reads part of one linear layer, however the checkpoint stores it."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.block_forms import FP4_TABLE
from triolet.kernels.interface import Quantized
from triolet.model.checkpoint.tensors import (
    FLOATS,
    PackedSource,
    Shape,
    TensorSource,
    unknown_tensor,
)
from triolet.model.errors import LoadError
from triolet.model.quantization.formats import QuantizationFormat
from triolet.model.quantization.regroup import regroup, suits_fp8_inputs, take_outputs

Weight = Tensor | Quantized

# Scales for rounding activations and KV. Where inputs are rounded, each row finds its own.
ACTIVATION_SCALES = (
    r"(\.|_proj_)(input|input_global|output|activation|[qkv]|kv)_(scale|zero_point)$"
    r"|_proj\.[kv]_bias$"
)

_AWQ_NIBBLE_OF = [0, 4, 1, 5, 2, 6, 3, 7]  # for each of a word's eight outputs
_ALL = slice(None)
_MX_GROUP = 32
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # two ways to store scales that are powers of two
_INDICES = (torch.int32, torch.int64)


@attrs.frozen
class WeightSlice:
    """Some rows and columns of the `[outputs, inputs]` layer called `name`."""

    name: str
    outputs: int
    inputs: int
    rows: Sequence[int]  # in any order
    columns: range


def cut(span: Sequence[int]) -> slice:
    """Of consecutive indices."""
    return slice(span[0], span[-1] + 1) if span else slice(0)


@attrs.frozen
class LinearReader:
    """Reads a `WeightSlice` as floats, or unpacks it from a quantized format."""

    source: TensorSource
    format: QuantizationFormat | None
    transposed: bool = False
    has_fp8: bool = False  # the kernels can multiply in FP8

    def bias(self, part: WeightSlice, expected: bool) -> Tensor | None:
        if not expected and not self._has(part, "bias"):
            return None
        bias = self.source.read(f"{part.name}.bias", (part.outputs,))[list(part.rows)]
        if not expected and bias.any():  # early GPTQ tools gave every layer one of zeros
            raise unknown_tensor(f"{part.name}.bias")
        return bias if expected else None

    def weight(self, part: WeightSlice) -> Weight:
        if isinstance(part.rows, range) and part.rows.step == 1:
            return self._consecutive(part)
        span = range(min(part.rows), max(part.rows) + 1)
        whole = self._consecutive(attrs.evolve(part, rows=span))
        return take_outputs(whole, torch.tensor(part.rows) - span.start)

    def share_an_order(self, parts: Sequence[WeightSlice]) -> bool:
        """Whether they put the same inputs in each group, as is sure without act-order."""
        for tensor in ("g_idx", "weight_g_idx"):
            stored = [
                self.source.read(f"{part.name}.{tensor}", (part.inputs,), dtypes=_INDICES)
                for part in parts
                if self._has(part, tensor)
            ]
            if stored and sum(torch.equal(stored[0], each) for each in stored) < len(parts):
                return False
        return True

    def _consecutive(self, part: WeightSlice) -> Weight:
        name, shape = f"{part.name}.weight", (part.outputs, part.inputs)
        if isinstance(self.source, PackedSource) and not self.transposed:
            packed = self.source.read_packed(name, shape, cut(part.rows), part.columns)
            if packed is not None:
                return packed
        if (format := self.format) is not None:
            if self._has(part, "qweight") and format.method in ("awq", "gptq"):
                return self._awq_or_gptq(part, format)
            if format.has_fp4 and (weight := self._fp4(part, format)) is not None:
                return weight
            if self._has(part, "weight_packed"):
                return self._packed(part, format)
            if self._has(part, "weight_scale") or self._has(part, "weight_scale_inv"):
                where = cut(part.rows), cut(part.columns)
                codes = self.source.read(name, shape, where, (torch.int8, torch.float8_e4m3fn))
                return self._scaled(part, format, codes)
        if self.transposed:
            return self.source.read(name, shape[::-1], (cut(part.columns), cut(part.rows))).T
        return self.source.read(name, shape, (cut(part.rows), cut(part.columns)))

    def _has(self, part: WeightSlice, tensor: str) -> bool:
        return self.source.shape_of(f"{part.name}.{tensor}") is not None

    def _codes(
        self,
        name: str,
        shape: tuple[int, int],
        spans: tuple[Sequence[int], Sequence[int]],
        axis: int,
        bits: int = 4,
    ) -> Tensor:
        """Unsigned codes from int32 words, each of which holds a run along `axis`, lowest first."""
        run, wanted = 32 // bits, cut(spans[axis])
        stored, where = list(shape), list(map(cut, spans))
        stored[axis] = ceil_div(shape[axis], run)
        where[axis] = slice(wanted.start // run, ceil_div(wanted.stop, run))
        words = self.source.read(name, tuple(stored), tuple(where), (torch.int32,))
        codes = words.movedim(axis, 1).contiguous().flatten().view(torch.uint8)
        if bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=1)
        codes = codes.view(len(spans[1 - axis]), -1, run)
        if self.format is not None and self.format.method == "awq":
            codes = codes[:, :, _AWQ_NIBBLE_OF]
        return codes.flatten(1).narrow(1, wanted.start % run, len(spans[axis])).movedim(1, axis)

    def _awq_or_gptq(self, part: WeightSlice, format: QuantizationFormat) -> Quantized:
        """Both store the transpose. AWQ packs along its outputs, and GPTQ along its inputs."""
        name, group = part.name, format.group or part.inputs
        groups = ceil_div(part.inputs, group), part.outputs
        spans, axis = (part.columns, part.rows), int(format.method == "awq")
        codes = self._codes(f"{name}.qweight", (part.inputs, part.outputs), spans, axis)
        zeros = self._codes(f"{name}.qzeros", groups, (range(groups[0]), part.rows), 1)
        scales = self.source.read(f"{name}.scales", groups, (_ALL, cut(part.rows)))
        group_of = self._group_of(part, "g_idx", group, groups[0])
        return regroup(codes.T, scales.T, (zeros.T + format.zero_offset) & 15, group_of)

    def _packed(self, part: WeightSlice, format: QuantizationFormat) -> Quantized:
        """compressed-tensors shifts signed codes by half their range, and packs along inputs."""
        name, shape = f"{part.name}.weight_packed", (part.outputs, part.inputs)
        self.source.unread.discard(f"{part.name}.weight_shape")
        bits = 8 if self.source.shape_of(name) == (part.outputs, ceil_div(part.inputs, 4)) else 4
        codes = self._codes(name, shape, (part.rows, part.columns), 1, bits)
        return self._scaled(part, format, codes if bits == 4 else (codes ^ 128).view(torch.int8))

    def _fp4(self, part: WeightSlice, format: QuantizationFormat) -> Quantized | None:
        """NVFP4 or MXFP4, if the layer is either. A byte holds two inputs, the low half first."""
        rows, columns = cut(part.rows), part.columns
        if self._has(part, "blocks"):
            name, run = f"{part.name}.scales", _MX_GROUP
            shape = part.outputs, ceil_div(part.inputs, run), run // 2
            stored: tuple[str, Shape] = f"{part.name}.blocks", shape
        else:
            name, run = f"{part.name}.weight_scale", 2
            tensor = "weight_packed" if self._has(part, "weight_packed") else "weight"
            stored = f"{part.name}.{tensor}", (part.outputs, part.inputs // run)
            if self.source.shape_of(stored[0]) != stored[1]:
                return None
        where = rows, slice(columns.start // run, ceil_div(columns.stop, run))
        pairs = self.source.read(*stored, where, (torch.uint8,))
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
        is_mx = self.source.shape_of(name) == (part.outputs, part.inputs / _MX_GROUP)
        group, types = (_MX_GROUP, _EXPONENTS) if is_mx else (16, (torch.float8_e4m3fn,))
        scales = self.source.read(
            name, (part.outputs, ceil_div(part.inputs, group)), (rows,), types
        )
        weight = regroup(
            codes.narrow(1, columns.start % run, len(columns)),
            scales.view(types[-1]),
            None,
            torch.tensor(columns) // group,
        )
        factor = 1.0 if is_mx else self._global_scale(part, format)
        halved = torch.full((len(part.rows),), factor / 2)  # the table's values are doubled
        return attrs.evolve(weight, table=FP4_TABLE, output_scales=halved)

    def _global_scale(self, part: WeightSlice, format: QuantizationFormat) -> float:
        """ModelOpt stores what multiplies the weights, and compressed-tensors what divides them."""
        divides = format.method == "compressed-tensors"
        name = f"{part.name}.{'weight_global_scale' if divides else 'weight_scale_2'}"
        stored = self.source.read(name, (1,) if self.source.shape_of(name) else ()).float()
        return float(1 / stored if divides else stored)

    def _scaled(self, part: WeightSlice, format: QuantizationFormat, codes: Tensor) -> Quantized:
        """There is a scale for the whole layer, or for each output, group or block."""
        suffix = "weight_scale_inv" if self._has(part, "weight_scale_inv") else "weight_scale"
        name = f"{part.name}.{suffix}"
        stored = self.source.shape_of(name) or ()
        # ModelOpt gives the scales of blocks the shape [bands, 1, groups, 1].
        bands, groups = stored[::2] if len(stored) == 4 else (*stored, 1, 1)[:2]
        band = _size_of(name, part.outputs, bands, format.block_outputs)
        group = _size_of(name, part.inputs, groups, format.group)
        scales = self.source.read(name, stored, dtypes=(*FLOATS, *_EXPONENTS))
        scales = scales if scales.dtype in FLOATS else scales.view(torch.float8_e8m0fnu).float()
        scales = scales.reshape(bands, groups)[torch.tensor(part.rows) // band]
        zeros = None
        if codes.dtype == torch.uint8:
            zeros = torch.full(scales.shape, 8, dtype=torch.uint8)
            if self._has(part, "weight_zero_point"):
                spans = part.rows, range(groups)
                zeros = self._codes(f"{part.name}.weight_zero_point", (bands, groups), spans, 0)
        weight = regroup(codes, scales, zeros, self._group_of(part, "weight_g_idx", group, groups))
        if self.has_fp8 and format.fp8_inputs and suits_fp8_inputs(weight):
            return attrs.evolve(weight, fp8_inputs=True)
        return weight

    def _group_of(self, part: WeightSlice, tensor: str, group: int, groups: int) -> Tensor:
        if not self._has(part, tensor):
            return torch.tensor(part.columns) // group
        name, where = f"{part.name}.{tensor}", (cut(part.columns),)
        group_of = self.source.read(name, (part.inputs,), where, _INDICES)
        if group_of.min() < 0 or group_of.max() >= groups:
            raise LoadError(f"{name} names a group outside the layer's {groups}")
        return group_of.long()


def _size_of(name: str, total: int, count: int, stated: int | None) -> int:
    """The size of each of `count` runs that make up `total`."""
    if stated is not None and ceil_div(total, stated) == count:
        return stated
    if not count or total % count:
        raise LoadError(f"the shape of {name} does not suit its weights or config.json")
    return total // count
