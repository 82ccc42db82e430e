"""transformers' module as a `Network`: its own code, over our paged attention."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from triolet.kernels.interface import Attention, BatchLayout, Kernels
from triolet.kernels.plain import PlainKernels
from triolet.model.networks.fallback.calling import call_module
from triolet.model.networks.fallback.survey import Survey


class PagedAttention:
    """One step's `Interceptor`. The calls come in the order in which they were surveyed."""

    def __init__(
        self,
        kernels: Kernels[Any, Any],
        layout: BatchLayout,
        layers: Iterator[tuple[Attention, Any]],
    ) -> None:
        self._kernels, self._layout, self._layers = kernels, layout, layers

    def mask(self, **settings: Any) -> Tensor:
        """Nothing reads it: the survey found each layer's window."""
        rows = len(self._layout.positions)
        return torch.zeros((), device=self._kernels.device).expand(1, 1, rows, rows)

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **settings: Any
    ) -> Tensor:
        kernels, (attention, cache) = self._kernels, next(self._layers)
        layout, size, rows = self._layout.of(attention), attention.head_size, query.shape[2]
        parts = [
            each if each.shape[3] == size else pad(each, (0, size - each.shape[3]))
            for each in (query, key, value)
        ]
        # [rows, (heads + 2 kv_heads) * head_size]
        qkv = torch.cat([each.transpose(1, 2) for each in parts], dim=2)
        qkv = qkv.reshape(rows, -1).to(kernels.dtype).contiguous()
        out = qkv.new_empty(rows, attention.heads * size)
        kernels.rotate_and_store(qkv, attention, layout, cache)
        kernels.attend(out, qkv, attention, layout, cache)
        out = out.view(1, rows, attention.heads, size)
        if value.shape[3] != size:
            out = out[..., : value.shape[3]].contiguous()
        return out.to(value.dtype)


class _BodyHasRun(Exception):
    """Leaves the module before its head, which only some rows need."""


class ModuleNetwork:
    """Its steps cannot be captured: the module allocates, and computes in torch, as it goes."""

    group = None

    def __init__(
        self, module: Any, survey: Survey, kernels: Kernels[Any, Any], max_logit_rows: int
    ) -> None:
        self.module, self.kernels = module, kernels
        size = max_logit_rows, survey.vocab_size
        self.logits = torch.empty(size, dtype=torch.float32, device=kernels.device)
        self._body = module.get_submodule(survey.body)
        self._latest: Any = None
        self._shares_cores = kernels.device.type == "cpu" and not isinstance(kernels, PlainKernels)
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
        paged = PagedAttention(self.kernels, layout, zip(self.cache_specs, caches, strict=True))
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
        if self._shares_cores:
            _set_own_threads(1)
        try:
            yield
        finally:
            del self._body.forward
            if self._shares_cores:
                _set_own_threads(threads)


_set_own_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda count: None)
