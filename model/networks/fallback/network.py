"""transformers' module as a `Network`: its own code, over our paged attention."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from triolet.kernels.interface import Attention, BatchLayout, Kernels
from triolet.model.networks.fallback.calling import call_module
from triolet.model.networks.fallback.captures import Captured, Captures
from triolet.model.networks.fallback.survey import Survey


class PagedAttention:
    """One step's `Interceptor`. The calls come in the order in which they were surveyed."""

    def __init__(
        self,
        kernels: Kernels[Any, Any],
        captures: Captures | None,
        layout: BatchLayout,
        layers: Iterator[tuple[Attention, Any]],
    ) -> None:
        self._kernels, self._captures = kernels, captures
        self._layout, self._layers = layout, layers
        self._key = layout.positions.data_ptr(), len(layout.positions), layout.decoding

    def mask(self, **settings: Any) -> Tensor:
        """Nothing reads it: the survey found each layer's window."""
        rows = len(self._layout.positions)
        return torch.zeros((), device=self._kernels.device).expand(1, 1, rows, rows)

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **settings: Any
    ) -> Tensor:
        attention, cache = next(self._layers)
        kept = self._captures and self._captures.kept.get((id(cache), self._key))
        call, size = kept or self._prepare(attention, cache), attention.head_size
        for place, part in zip(call.inputs, (query, key, value), strict=True):
            place.copy_(part if part.shape[3] == size else pad(part, (0, size - part.shape[3])))
        call.replay()
        out = call.output if value.shape[3] == size else call.output[..., : value.shape[3]]
        return out.to(value.dtype, copy=True, memory_format=torch.contiguous_format)

    def _prepare(self, attention: Attention, cache: Any) -> Captured:
        kernels, captures, layout = self._kernels, self._captures, self._layout.of(attention)
        rows, size = len(layout.positions), attention.head_size
        heads = [attention.heads, attention.kv_heads, attention.kv_heads]
        widths = sum(heads) * size, attention.heads * size

        def call(out: Tensor, qkv: Tensor) -> None:
            kernels.rotate_and_store(qkv, attention, layout, cache)
            kernels.attend(out, qkv, attention, layout, cache)

        def shaped(qkv: Tensor, replay: Callable[[], None], out: Tensor) -> Captured:
            inputs = qkv.view(1, rows, -1, size).transpose(1, 2).split(heads, dim=1)
            return Captured(inputs, replay, out.view(1, rows, -1, size))

        if captures and captures.suits(rows, widths[0]):
            captured = shaped(*captures.capture(call, rows, *widths))
            captures.kept[id(cache), self._key] = captured._replace(owner=(cache, self._layout))
            return captured
        qkv, out = (
            torch.empty(rows, n, dtype=kernels.dtype, device=kernels.device) for n in widths
        )
        return shaped(qkv, partial(call, out, qkv), out)


class _BodyHasRun(Exception):
    """Leaves the module before its head, which only some rows need."""


class ModuleNetwork:
    """A whole step cannot be captured: the module allocates and computes in torch as it goes."""

    group = None

    def __init__(
        self,
        module: Any,
        survey: Survey,
        kernels: Kernels[Any, Any],
        captures: Captures | None,
        max_logit_rows: int,
    ) -> None:
        """Only the CPU kernels have `captures`."""
        self.module, self.kernels, self.captures = module, kernels, captures
        size = max_logit_rows, survey.vocab_size
        self.logits = torch.empty(size, dtype=torch.float32, device=kernels.device)
        self._body = module.get_submodule(survey.body)
        self._latest: Any = None
        self._shares_cores = captures is not None
        parameters = dict(module.named_parameters(remove_duplicate=False))
        self.cache_specs = [
            call.attention
            if call.sinks is None
            else attrs.evolve(call.attention, sinks=parameters[call.sinks].float().flatten())
            for call in survey.calls
        ]

    def forward(self, tokens: Tensor, layout: BatchLayout, caches: Sequence[Any]) -> None:
        self.run_body(tokens, layout.positions, layout, caches)

    def run_body(
        self, tokens: Tensor, positions: Tensor, layout: BatchLayout, caches: Sequence[Any]
    ) -> None:
        """`forward`, with the positions that the module sees given apart from the layout's."""
        layers = zip(self.cache_specs, caches, strict=True)
        paged = PagedAttention(self.kernels, self.captures, layout, layers)
        whole = self._body.forward

        def run_and_stop(*given: Any, **named: Any) -> None:
            self._latest = tokens, positions, paged, whole(*given, **named)
            raise _BodyHasRun

        self._latest = None
        with self._with_body(run_and_stop), suppress(_BodyHasRun):
            call_module(self.module, tokens, positions, paged)

    def project(self, rows: Tensor) -> None:
        """Runs the module again around the body's result, so that its scales and caps apply."""
        tokens, positions, paged, result = self._latest
        first = next(iter(result))
        chosen = type(result)(**{**result, first: result[first][:, rows]})
        with self._with_body(lambda *_, **__: chosen):
            logits = call_module(self.module, tokens[rows], positions[rows], paged).logits
            self.logits[: len(rows)] = logits[0]

    @contextmanager
    def _with_body(self, forward: Any) -> Iterator[None]:
        """Also keeps torch to this thread, since its idle threads would spin on our pool's cores.

        OpenMP's setting is for the calling thread, and torch's own is for the whole process.
        """
        threads = torch.get_num_threads()
        self._body.forward = forward
        kernels: Any = self.kernels
        if self._shares_cores:
            _set_own_threads(1)
            kernels.linger(True)
        try:
            with torch.inference_mode():
                yield
        finally:
            del self._body.forward
            if self._shares_cores:
                _set_own_threads(threads)
                kernels.linger(False)


_set_own_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda count: None)
