"""Runs a step whose inputs are on the device. Every rank has one, and it knows no sequences."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import attrs
import torch

from triolet.kernels.interface import BatchLayout, StateSlots
from triolet.model.networks.network import Network
from triolet.model.networks.transformer import Transformer
from triolet.model.runtime.captures import Call, Captures
from triolet.model.runtime.interface import Capacity
from triolet.model.runtime.staging import StepShape, most_words, sections_of, spans_of

_NO_STEP = StepShape(0, 0, 0, False, False)


class Executor:
    """Owns a rank's model, KV cache and input buffer, and captures and replays its steps.

    Nothing here refers back to it, so a device's memory is freed without waiting for the GC.
    """

    def __init__(
        self, model: Network, caches: Sequence[Any], capacity: Capacity, evicts: bool
    ) -> None:
        self.model = model
        self.capacity = capacity
        device = model.kernels.device
        self.inputs = torch.zeros(most_words(capacity), dtype=torch.int32, device=device)
        self._caches = caches
        self._captures = Captures(model.kernels, evicts)
        self._adapters = model.parameters.adapters if isinstance(model, Transformer) else None

    def run(self, shape: StepShape) -> None:
        if self.model.group is not None:
            self.model.group.broadcast(self.inputs[: shape.words])
            if shape.has_images:
                self._share_images(shape.rows)
        if self._adapters is not None:
            self._adapters.hold(shape.adapters)
        self._captures.run(shape.replayed, self._forward, shape.rows, shape.decoding)
        if shape.logit_rows:
            self._captures.run(shape.replayed, self._projection, shape.logit_rows)

    def announce(self, shape: StepShape | None) -> None:
        """On rank 0: tell the other ranks the next step's shape, or that there will be none."""
        assert self.model.group is not None
        self.model.group.broadcast_integers(self._as_integers(shape or _NO_STEP))

    def listen(self) -> StepShape | None:
        """On the other ranks: wait for what `announce` says."""
        assert self.model.group is not None
        told = self.model.group.broadcast_integers(self._as_integers(_NO_STEP))
        rows, logit_rows, words, decoding, replayed, has_images, *slots = told
        flags = bool(decoding), bool(replayed), bool(has_images)
        adapters = tuple(None if adapter < 0 else adapter for adapter in slots)
        return StepShape(rows, logit_rows, words, *flags, adapters) if rows else None

    def _as_integers(self, shape: StepShape) -> list[int]:
        adapters = shape.adapters or (None,) * self.capacity.limits.num_adapter_slots
        return [*shape[:-1], *(-1 if adapter is None else adapter for adapter in adapters)]

    def _share_images(self, rows: int) -> None:
        """Only rank 0 has the tower. The others get the encoded rows that this step reads."""
        model = self.model
        assert isinstance(model, Transformer)
        assert model.group is not None
        assert model.parameters.images is not None
        pool, start = model.parameters.images.levels, sections_of(self.capacity, rows).image_rows
        chosen = self.inputs[start : start + rows].long()
        model.group.broadcast(values := pool.index_select(1, chosen))
        pool.index_copy_(1, chosen, values)

    def _forward(self, rows: int, decoding: bool) -> Call:
        at, section = sections_of(self.capacity, rows), partial(self.inputs.narrow, 0)
        pool = self._adapters
        layout = BatchLayout(
            positions=section(at.positions, rows),
            slots=section(at.slots, rows),
            table_starts=section(at.table_starts, rows),
            tables=self.inputs[at.tables :],
            span_starts=section(at.span_starts, spans_of(self.capacity, rows) + 1),
            decoding=decoding,
            max_length=self.capacity.max_model_len,
            adapters=pool.rows(self.inputs[at.adapters : at.tokens]) if pool else None,
        )
        if self.capacity.limits.num_states:
            states = StateSlots(
                sources=section(at.sources, rows),
                targets=section(at.targets, rows),
                snapshots=section(at.snapshots, rows),
                repeats=section(at.repeats, rows),
            )
            layout = attrs.evolve(layout, states=states)
        if tower := self.capacity.limits.tower:
            layout = attrs.evolve(
                layout,
                image_rows=section(at.image_rows, rows),
                ends=section(at.ends, rows) if tower.whole_rows and not decoding else None,
                coordinates=section(at.coordinates, 3 * rows).view(-1, 3)
                if tower.has_axes
                else None,
            )
        if self.capacity.limits.window:
            slots, starts = section(at.window_slots, rows), section(at.window_table_starts, rows)
            windowed = attrs.evolve(layout, slots=slots, table_starts=starts)
            layout = attrs.evolve(layout, windowed=windowed)
        return partial(self.model.forward, section(at.tokens, rows), layout, self._caches)

    def _projection(self, rows: int) -> Call:
        if self._adapters is None:
            return partial(self.model.project, self.inputs[:rows])
        assert isinstance(self.model, Transformer)
        at = sections_of(self.capacity, rows)
        adapters = self._adapters.rows(self.inputs[at.logit_adapters : at.adapters])
        return partial(self.model.project, self.inputs[:rows], adapters)
