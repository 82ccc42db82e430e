"""Reads a layer's experts, whether they are stored one by one or fused into a tensor for all."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from triolet.kernels.interface import Kernels
from triolet.model.checkpoint.linear_reader import LinearReader, Weight, WeightSlice
from triolet.model.checkpoint.tensors import FLOATS, Shape, TensorSource, Types
from triolet.model.errors import LoadError
from triolet.model.networks.step import Matrix, Projection
from triolet.model.quantization.regroup import alike, stack


@attrs.frozen(kw_only=True)
class ExpertLayer:
    """One layer's experts. In the names, which are whole, `{}` stands for an expert's index.

    Fused, they are `gate_up_proj` and `down_proj` under what comes before that index.
    """

    gate_up: tuple[str, ...]  # two names, or one whose tensor has both
    down: str
    count: int
    hidden_size: int
    inner_size: int
    own: range  # this rank's inner units
    has_biases: bool = False
    interleaved: bool = False  # in a tensor that has both, gate and up take turns

    @property
    def name(self) -> str:
        return self.down.partition(".{}")[0]


@attrs.frozen
class ExpertReader:
    """Has the kernels pack each expert as it is read."""

    linears: LinearReader
    kernels: Kernels[Any, Any]
    convert: Callable[[Weight], Weight]  # to the type or quantization that was asked for
    check: Callable[[Sequence[Weight]], None] = lambda weights: None  # sees all that is packed

    def read(self, layer: ExpertLayer) -> tuple[Projection, Projection]:
        """Gate and then up; and down."""
        if self._is_fused(layer):
            layer = attrs.evolve(
                layer, gate_up=(f"{layer.name}.gate_up_proj",), down=f"{layer.name}.down_proj"
            )
            source, turned = self.linears.source, self._is_transposed(layer)
            readers = [
                attrs.evolve(self.linears, source=_OneExpert(source, index, layer.count, turned))
                for index in range(layer.count)
            ]
        else:
            readers = [self.linears] * layer.count
        parts, hidden = _gate_and_up(layer), layer.hidden_size
        runs = [parts] if self._stacks(readers, parts) else [[part] for part in parts]
        down = WeightSlice(layer.down, hidden, layer.inner_size, range(hidden), layer.own)
        gate_up = tuple(self._pack(layer, readers, run) for run in runs)
        return gate_up, (self._pack(layer, readers, [down]),)

    def read_fused(self, name: str, count: int, outputs: int, inputs: int) -> Matrix:
        """One quantized tensor for all experts, with its outputs as stored and no biases."""
        whole = WeightSlice(name, outputs, inputs, range(outputs), range(inputs))

        def weight(index: int) -> Weight:
            source = _OneExpert(self.linears.source, index, count, transposed=False)
            return attrs.evolve(self.linears, source=source).weight(whole)

        return self.pack(_OnDemand(weight, count))

    def pack(self, weights: Sequence[Weight], biases: Tensor | None = None) -> Matrix:
        self.check(weights)
        return self.kernels.pack_experts(weights, biases)

    def _is_fused(self, layer: ExpertLayer) -> bool:
        names = (f"{layer.name}.gate_up_proj{ending}" for ending in ("", "_blocks"))
        return any(map(self.linears.source.shape_of, names))

    def _is_transposed(self, layer: ExpertLayer) -> bool:
        """Either may be square, but never both."""
        hidden, inner = layer.hidden_size, layer.inner_size
        shapes = [self.linears.source.shape_of(name) for name in (*layer.gate_up, layer.down)]
        return shapes == [(layer.count, hidden, 2 * inner), (layer.count, inner, hidden)]

    def _stacks(self, readers: list[LinearReader], parts: list[WeightSlice]) -> bool:
        """Whether every expert's gate and up can be one matrix."""
        return alike([self._weight(readers, 0, part) for part in parts]) and all(
            reader.share_an_order([_of(index, part) for part in parts])
            for index, reader in enumerate(readers)
        )

    def _weight(self, readers: list[LinearReader], index: int, part: WeightSlice) -> Weight:
        return self.convert(readers[index].weight(_of(index, part)))

    def _pack(
        self, layer: ExpertLayer, readers: list[LinearReader], parts: list[WeightSlice]
    ) -> tuple[Matrix, int]:
        def stacked(index: int) -> Weight | None:
            return stack([self._weight(readers, index, part) for part in parts])

        first = stacked(0)

        def weight(index: int) -> Weight:
            own = stacked(index) if index else first
            if first is None or own is None or not alike([first, own]):
                raise LoadError(f"the experts in {layer.name} are not all stored in one form")
            return own

        found = [
            bias
            for index, reader in enumerate(readers)
            for part in parts
            if (bias := reader.bias(_of(index, part), layer.has_biases)) is not None
        ]
        # The ranks' products are summed, so only the first adds the bias.
        has_biases = found and not parts[0].columns.start
        biases = torch.cat(found).view(layer.count, -1) if has_biases else None
        matrix = self.pack(_OnDemand(weight, layer.count), biases)
        return matrix, sum(len(part.rows) for part in parts)


def _gate_and_up(layer: ExpertLayer) -> list[WeightSlice]:
    inner, own, columns = layer.inner_size, layer.own, range(layer.hidden_size)
    if len(layer.gate_up) == 2:
        return [WeightSlice(name, inner, len(columns), own, columns) for name in layer.gate_up]
    runs: list[Sequence[int]] = [own, range(inner + own.start, inner + own.stop)]
    if layer.interleaved:
        runs = [[2 * unit + half for half in (0, 1) for unit in own]]
    return [WeightSlice(layer.gate_up[0], 2 * inner, len(columns), rows, columns) for rows in runs]


def _of(index: int, part: WeightSlice) -> WeightSlice:
    return attrs.evolve(part, name=part.name.format(index))


@attrs.frozen
class _OnDemand(Sequence[Weight]):
    """Holds none of its weights. Unpacked, one layer's experts can take tens of gigabytes."""

    read: Callable[[int], Weight]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self.length)[index]
        return self.read(chosen) if isinstance(chosen, int) else list(map(self.read, chosen))


@attrs.frozen
class _OneExpert:
    """One expert of fused tensors, as a linear layer: `x` is `x.weight`, and `x_bias` `x.bias`."""

    whole: TensorSource
    index: int
    count: int
    transposed: bool  # each expert's weights are stored as [inputs, outputs], and so are its scales

    @property
    def dtype(self) -> torch.dtype:
        return self.whole.dtype

    @property
    def unread(self) -> set[str]:
        return self.whole.unread

    def shape_of(self, name: str) -> Shape | None:
        shape = self.whole.shape_of(_fused_name(name))
        return None if shape is None else shape[:0:-1] if self.transposed else shape[1:]

    def read(
        self, name: str, shape: Shape, part: tuple[slice, ...] = (), dtypes: Types = FLOATS
    ) -> Tensor:
        name = _fused_name(name)
        if not shape and self.whole.shape_of(name) == ():  # one scale for all
            return self.whole.read(name, (), (), dtypes)
        own = slice(self.index, self.index + 1)
        if self.transposed and len(shape) == 2:
            rows, columns = (*part, slice(None), slice(None))[:2]
            stored = self.whole.read(name, (self.count, *shape[::-1]), (own, columns, rows), dtypes)
            return stored[0].T.contiguous()
        return self.whole.read(name, (self.count, *shape), (own, *part), dtypes)[0]


def _fused_name(name: str) -> str:
    layer, _, tensor = name.rpartition(".")
    if tensor == "weight":
        return layer
    return f"{layer}_{tensor.replace('weight_scale_inv', 'scale_inv')}"
