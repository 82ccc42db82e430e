"""Calls a module on a step's rows, as if they were one sequence, and intercepts its attention.

When transformers decodes, all that a token learns of those before it comes through the cache and
the attention function. Both are ours here, so a module that needs more has to ask for it.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

IMPLEMENTATION = "triolet"


class Interceptor(Protocol):
    """What stands in for the module's mask and attention functions."""

    def mask(self, **settings: Any) -> Any: ...

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **settings: Any
    ) -> Tensor:
        """From `[1, heads, rows, size]` to `[1, rows, heads, value size]`."""


_interceptor: ContextVar[Interceptor] = ContextVar("interceptor")


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **settings: Any
) -> tuple[Tensor, None]:
    return _interceptor.get().attend(module, query, key, value, attention_mask, **settings), None


def register_attention() -> None:
    """Before a module is built, and no sooner: transformers takes seconds to import these."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(
        IMPLEMENTATION, lambda **given: _interceptor.get().mask(**given)
    )


class PassingCache:
    """Keeps nothing, since attention stores the keys and values that it is given.

    It has no more methods than these, so a layer with any other state fails when it is surveyed.
    """

    is_compileable = False
    is_sliding = ()

    def __init__(self, positions: Tensor) -> None:
        self._positions = positions

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> Tensor:
        """One for each row, such that the usual `arange(rows) + length` gives their positions."""
        return self._positions - torch.arange(len(self._positions), device=self._positions.device)

    def get_query_offset(self, *_: Any, **__: Any) -> int:
        return 0

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return len(self._positions), 0


@contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    token = _interceptor.set(interceptor)
    try:
        with torch.no_grad():
            yield
    finally:
        _interceptor.reset(token)


def call_module(module: Any, tokens: Tensor, positions: Tensor, interceptor: Interceptor) -> Any:
    positions = positions.long()
    kind: type = type(module)
    with intercepting(interceptor):
        return module(
            input_ids=tokens.long()[None],
            position_ids=positions[None],
            attention_mask=torch.ones_like(positions)[None],  # or some size one by the cache
            use_cache=True,
            **{_cache_keyword(kind): PassingCache(positions)},
        )


@cache
def _cache_keyword(kind: Any) -> str:
    """transformers renamed it."""
    return "cache" if "cache" in inspect.signature(kind.forward).parameters else "past_key_values"
