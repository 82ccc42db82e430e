"""Learns what a module asks of its attention function, and refuses what our kernels do not do."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from triolet.arithmetic import round_up
from triolet.kernels.interface import Attention
from triolet.model.errors import LoadError

# Eager attention, which is what we match, takes its window from the mask and not from these.
_HARMLESS = {
    "cache",
    "cache_position",
    "dropout",
    "is_causal",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "past_key_values",
    "position_ids",
    "return_dict",
    "sliding_window",
    "use_cache",
}


@attrs.frozen
class AttentionCall:
    """One of a forward pass's calls, each of which has a cache of its own."""

    layer: str
    attention: Attention  # its heads are as wide as the wider of the keys and the values
    sinks: str | None  # the parameter's name


class AttentionSurvey:
    """An `Interceptor` that notes each call, and returns zeros."""

    def __init__(self, names: Mapping[int, str], rows: int, context: int) -> None:
        """`names` has each submodule's and parameter's, by its id."""
        self.calls: list[AttentionCall] = []
        self._names, self._rows, self._context = names, rows, context
        self._masks: list[tuple[Tensor, Callable[..., Tensor]]] = []
        self._windows: dict[Callable[..., Tensor], int | None] = {}

    def mask(self, **settings: Any) -> Tensor:
        token = torch.zeros(1, 1, self._rows, self._rows)
        self._masks.append((token, settings["mask_function"]))
        return token

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **settings: Any
    ) -> Tensor:
        given = {name: each for name, each in settings.items() if each is not None}
        scale, cap, sinks = (given.pop(name, None) for name in ("scaling", "softcap", "s_aux"))
        if unknown := given.keys() - _HARMLESS:
            raise LoadError(f"its attention takes {min(unknown)}, which our kernels do not")
        if sinks is not None and id(sinks) not in self._names:
            raise LoadError("its attention sinks are computed, not stored")
        (batch, heads, rows, size), kv_heads = query.shape, key.shape[1]
        expected = 1, kv_heads, self._rows
        fits = (batch, rows) == (1, self._rows) and key.shape[:3] == value.shape[:3] == expected
        if not fits or key.shape[3] != size or not kv_heads or heads % kv_heads:
            raise LoadError("its attention does not have one query, key and value for each token")
        attention = Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_size=round_up(max(size, value.shape[3]), 8),
            scale=float(size**-0.5 if scale is None else scale),
            window=self._window_of(mask),
            soft_cap=None if cap is None else float(cap),
        )
        sinks_name = None if sinks is None else self._names[id(sinks)]
        self.calls.append(AttentionCall(self._names[id(layer)], attention, sinks_name))
        return query.new_zeros(1, rows, heads, value.shape[3])

    def _window_of(self, mask: Any) -> int | None:
        masks = self._masks if isinstance(mask, Tensor) else []
        # A view of the whole mask will do. It shares the count of edits too.
        rule = next((rule for token, rule in masks if token.is_set_to(mask)), None)
        if rule is None or mask._version:
            raise LoadError("it makes or edits its own attention mask, as for ALiBi or an indexer")
        if rule not in self._windows:
            self._windows[rule] = find_window(rule, self._context)
        return self._windows[rule]


class _AllText(TorchFunctionMode):
    """A wrapper's mask function looks up each token's image in a table as long as the step.

    Text has -1 there, and so has any position past the table's end.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__ and args[0].ndim == 2 and bool((args[0] == -1).all()):
            return torch.tensor(-1)
        return func(*args, **kwargs or {})


def find_window(rule: Callable[..., Tensor], context: int) -> int | None:
    """Asks a mask function what rows see, as far out as the context goes."""
    keys, zero = torch.arange(context), torch.tensor(0)

    def seen_by(row: int) -> Tensor:
        with _AllText():
            return rule(zero, zero, torch.tensor(row), keys).expand(context)

    window = int(seen_by(context - 1).sum())
    rows = {0, 1, 2, window - 1, window, window + 1, 2 * window, context // 2, context - 2}
    for row in sorted({*rows, context - 1}):
        expected = (keys <= row) & (keys > row - window)
        if 0 <= row < context and not (window and torch.equal(seen_by(row), expected)):
            raise LoadError("its attention mask is neither causal nor a causal window")
    return window if window < context else None
