"""Reads one rank's part of every LoRA adapter, as the base's linear layers are read."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from triolet.arithmetic import round_up
from triolet.kernels.interface import LOW_RANK_PANEL, LowRank
from triolet.model.checkpoint.adapter_files import HEAD_COPY, AdapterFiles, layer_key
from triolet.model.checkpoint.linear_reader import WeightSlice, cut
from triolet.model.networks.adapter_pool import AdapterPool, PackedAdapter

LARGEST_SLOT = 2**31  # in numbers: places in a slot are int32
COMPARED_ROWS = 4096  # of the output layer at a time


def slot_size(adapter: AdapterFiles) -> int:
    """About how many numbers it takes, on a lone rank."""
    layers = adapter.layers.values()
    return sum(round_up(own.rank, LOW_RANK_PANEL) * (own.inputs + own.outputs) for own in layers)


def _in_panels(matrix: Tensor) -> Tensor:
    """`matrix` is `[depth, width]`."""
    padded = pad(matrix, (0, -matrix.shape[1] % LOW_RANK_PANEL))
    return padded.view(len(padded), -1, LOW_RANK_PANEL).transpose(0, 1).flatten()


class AdapterReader:
    """Call `terms` for each matrix of the base, and then `pool`."""

    def __init__(
        self, adapters: Sequence[AdapterFiles], slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._adapters, self._slots, self._dtype, self._device = adapters, slots, dtype, device
        self._stored = [adapter.tensors.read_all() for adapter in adapters]
        self._pieces: list[list[Tensor]] = [[] for _ in adapters]
        self._places: list[list[tuple[int, int]]] = [[] for _ in adapters]
        self._sizes = [0] * len(adapters)
        self._seen: set[str] = set()

    def factors(self, part: WeightSlice) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Of each adapter that has any: its index, `[rank, inputs]` and `[outputs, rank]`."""
        self._seen.add(key := layer_key(part.name))
        for index, (adapter, stored) in enumerate(zip(self._adapters, self._stored, strict=True)):
            if (own := adapter.layers.get(key)) is None:
                continue
            if (own.outputs, own.inputs) != (part.outputs, part.inputs):
                theirs, ours = f"{own.outputs} x {own.inputs}", f"{part.outputs} x {part.inputs}"
                raise adapter.wrong_base(f"its {own.module} is {theirs}, and this one's {ours}")
            rows = cut(part.rows) if isinstance(part.rows, range) else list(part.rows)
            a, b = stored[own.a].float(), stored[own.b][rows].float() * own.scale
            yield index, a[:, cut(part.columns)], b

    def terms(self, parts: Sequence[WeightSlice]) -> LowRank | None:
        """For a matrix that stacks these. None if no adapter touches them."""
        found = [{index: pair for index, *pair in self.factors(part)} for part in parts]
        if not any(found):
            return None
        first = len(self._places[0])
        for part, by_adapter in zip(parts, found, strict=True):
            for index, places in enumerate(self._places):
                pair = by_adapter.get(index)
                places.append(self._append(index, part, *pair) if pair else (0, 0))
        widths = [len(part.rows) for part in parts]
        bounds = list(accumulate(widths, initial=0))
        return LowRank(
            first=first,
            bounds=torch.tensor(bounds, dtype=torch.int32, device=self._device),
            rank=max(rank for places in self._places for rank, _ in places[first:]),
            widest=max(widths),
        )

    def _append(self, index: int, part: WeightSlice, a: Tensor, b: Tensor) -> tuple[int, int]:
        up = pad(b.T, (0, 0, 0, -len(a) % LOW_RANK_PANEL))
        piece = torch.cat([_in_panels(a.T), _in_panels(up)]).to(self._dtype)
        if not piece.isfinite().all():
            kind = str(self._dtype).removeprefix("torch.")
            raise self._adapters[index].error(f"its terms for {part.name} are not finite in {kind}")
        self._pieces[index].append(piece)
        self._sizes[index] += len(piece)
        if self._sizes[index] >= LARGEST_SLOT:
            raise self._adapters[index].error(f"it has more than {LARGEST_SLOT} weights")
        return len(up), self._sizes[index] - len(piece)

    def check_head(self, part: WeightSlice, head: Tensor, tolerance: float) -> None:
        """An adapter's copy of the output layer must be the base's, since it is not used."""
        for adapter, stored in zip(self._adapters, self._stored, strict=True):
            if (copy := stored.get(HEAD_COPY)) is None:
                continue
            if copy.shape != (part.outputs, part.inputs):
                raise adapter.wrong_base(f"its lm_head is {' x '.join(map(str, copy.shape))}")
            blocks = copy[cut(part.rows)].split(COMPARED_ROWS), head.split(COMPARED_ROWS)
            for theirs, ours in zip(*blocks, strict=True):
                errors = (theirs.float() - ours.float()).norm(dim=1)
                if (errors > tolerance * ours.float().norm(dim=1) + 1e-6).any():
                    raise adapter.wrong_base("the lm_head that it saved has other weights")

    @property
    def has_head_copies(self) -> bool:
        return any(HEAD_COPY in stored for stored in self._stored)

    def check_all_used(self) -> None:
        for adapter in self._adapters:
            if unused := adapter.layers.keys() - self._seen:
                module = adapter.layers[min(unused)].module
                raise adapter.wrong_base(
                    f"{module} is missing here, or cannot be adapted: experts, kv_b_proj and "
                    "vision towers need the adapter to be merged"
                )

    def pool(self) -> AdapterPool:
        packed = []
        for pieces, places in zip(self._pieces, self._places, strict=True):
            weights = torch.cat([*pieces, torch.zeros(LOW_RANK_PANEL, dtype=self._dtype)])
            tensors = weights, torch.tensor(places, dtype=torch.int32).view(-1, 2)
            pins = self._device.type == "cuda"  # or the host would wait for each copy
            packed.append(PackedAdapter(*(t.pin_memory() if pins else t for t in tensors)))
            pieces.clear()
        return AdapterPool(packed, self._slots, self._device)
