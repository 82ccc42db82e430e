"""Compares our steps with the module's own forward pass at start-up, one submodule at a time.

Both use the same packed weights, so quantizing them changes nothing here. Once a submodule's result
is compared, the expected one takes its place, so rounding cannot grow with the model's depth.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triolet.kernels.interface import BLOCK_SIZE, BatchLayout
from triolet.model.errors import LoadError, one_line
from triolet.model.networks.fallback.calling import IMPLEMENTATION, intercepting
from triolet.model.networks.fallback.network import ModuleNetwork

TOLERANCE = {torch.float32: 0.005, torch.float16: 0.05, torch.bfloat16: 0.05}  # of a row's length
# A near tie between experts may fall either way in a row or two. A fault shows in many.
AGREEING_SHARE = 0.9
# Where each prompt's chunks begin and end. The last steps decode, first together and then alone.
CUTS = (0, 9, 17, 21, 22, 23, 24, 25, 26), (0, 1, 5, 9, 10, 11, 11, 11, 11)
CROWD = 12  # copies of one row, which overfill any expert that has a capacity


class _Span(NamedTuple):
    prompt: int
    positions: range
    table: int  # it has two blocks


class _WidenedAttention:
    """The module's own eager attention, in float32. In 16 bits its scores are too coarse."""

    def mask(self, **settings: Any) -> Any:
        settings["dtype"] = torch.float32
        from transformers.masking_utils import eager_mask  # here, since it imports torch's compiler

        return eager_mask(**settings)

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **settings: Any
    ) -> Tensor:
        eager = sys.modules[type(layer).__module__].eager_attention_forward
        out: Tensor = eager(layer, query.float(), key.float(), value.float(), mask, **settings)[0]
        return out.to(value.dtype)


class _Results:
    """Each submodule's `[1, rows, width]` results, by its name and the count of its call."""

    def __init__(self) -> None:
        self.expected: list[dict[tuple[str, int], Tensor]] = []  # for each prompt
        # Of each row, by the kind of step. Kernels and modules take other paths for few rows.
        self.errors: dict[tuple[str, int], dict[str, list[float]]] = defaultdict(dict)

    def record(self, key: tuple[str, int], result: Tensor) -> None:
        self.expected[-1][key] = result.to("cpu", copy=True)

    def compare(self, spans: list[_Span], key: tuple[str, int], result: Tensor) -> Tensor | None:
        if not all(key in each for each in self.expected):
            return None
        expected = torch.cat([self.expected[s.prompt][key][list(s.positions)] for s in spans])
        ours, wide = result[: len(expected)].float().cpu(), expected.float()
        same = ours == wide  # infinities included
        lengths = wide.nan_to_num(posinf=0, neginf=0).norm(dim=1).clamp(min=1e-6)
        error = (ours - wide).masked_fill(same, 0).norm(dim=1) / lengths
        kind = "alone" if len(ours) == 1 else "decode" if len(ours) == len(spans) else "prefill"
        self.errors[key].setdefault(kind, []).extend(error.nan_to_num(torch.inf).tolist())
        return torch.cat([expected.to(result.device), result[len(expected) :]])


def compare_with_module(network: ModuleNetwork, context: int) -> None:
    vocabulary, device = network.logits.shape[1], network.kernels.device
    cuts = [[min(cut, context) for cut in each] for each in CUTS]
    prompts = [
        (torch.arange(each[-1]) * 7919 + 101 * (1 + key)) % vocabulary
        for key, each in enumerate(cuts)
    ]
    results = _Results()
    try:
        for prompt in prompts:
            _run_alone(network, prompt.to(device), results)
        _run_in_steps(network, prompts, cuts, context, results)
    except (LoadError, torch.OutOfMemoryError):
        raise
    except Exception as failure:
        raise LoadError(f"a trial prompt failed: {one_line(failure)[:200]}") from failure
    for (name, _), kinds in results.errors.items():
        ordered = sorted(chain(*kinds.values()))
        # One kind's rows may be few enough to pass for near ties, but ties do not spoil them all.
        error = max(ordered[int(AGREEING_SHARE * (len(ordered) - 1))], *map(min, kinds.values()))
        if not error <= TOLERANCE[network.kernels.dtype]:
            raise LoadError(
                f"in chunks and in a batch, {name} differs from the module's own forward pass "
                f"by {error:.1%}"
            )


def _run_alone(network: ModuleNetwork, prompt: Tensor, results: _Results) -> None:
    module = network.module
    results.expected.append({})
    with ExitStack() as stack:
        stack.enter_context(intercepting(_WidenedAttention()))
        stack.enter_context(_watching(module, len(prompt), results.record))
        if network.kernels.dtype == torch.float32:
            stack.callback(_set_attention, module, IMPLEMENTATION)
            _set_attention(module, "eager")
        logits = module(input_ids=prompt[None], use_cache=False).logits
    results.record(("the logits", 0), logits[0].float())


def _set_attention(module: Any, implementation: str) -> None:
    configs = {id(part.config): part.config for part in module.modules() if hasattr(part, "config")}
    for config in configs.values():
        config._attn_implementation = implementation


def _run_in_steps(
    network: ModuleNetwork,
    prompts: list[Tensor],
    cuts: list[list[int]],
    context: int,
    results: _Results,
) -> None:
    kernels, tables = network.kernels, len(prompts) + CROWD + 1
    caches = [kernels.new_cache(2 * tables, spec, kernels.dtype) for spec in network.cache_specs]
    for step in range(len(cuts[0]) - 1):
        spans = [_Span(key, range(*each[step : step + 2]), key) for key, each in enumerate(cuts)]
        spans = [span for span in spans[:: -1 if step % 2 else 1] if span.positions]
        if step == 0:
            spans += [_Span(0, range(1), len(prompts) + copy) for copy in range(CROWD)]
        if not spans:
            return
        # The module is told that this last row is at the end of the context. No other may care.
        far = [_Span(1, range(1), tables - 1)] if len(spans) > 1 else []
        everyone = [*spans, *far]
        tokens = torch.cat([prompts[span.prompt][list(span.positions)] for span in everyone])
        layout = _layout(everyone, tables, context, kernels.device)
        positions = layout.positions.clone()
        rows = len(tokens) - len(far)
        positions[rows:] = context - 1
        with _watching(network.module, len(tokens), partial(results.compare, spans)):
            network.run_body(tokens.to(kernels.device), positions, layout, caches)
        network.project(torch.arange(rows, device=kernels.device))
        results.compare(spans, ("the logits", 0), network.logits[:rows])


def _layout(spans: list[_Span], tables: int, context: int, device: torch.device) -> BatchLayout:
    blocks = torch.arange(2 * tables).flip(0)
    positions = torch.tensor([at for span in spans for at in span.positions])
    starts = torch.tensor([2 * span.table for span in spans for _ in span.positions])
    slots = blocks[starts + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    ends = torch.tensor([0, *accumulate(len(span.positions) for span in spans)])
    return BatchLayout(
        positions=positions.to(device, torch.int32),
        slots=slots.to(device, torch.int32),
        table_starts=starts.to(device, torch.int32),
        tables=blocks.to(device, torch.int32),
        span_starts=ends.to(device, torch.int32),
        decoding=len(positions) == len(spans),
        max_length=context,
    )


@contextmanager
def _watching(
    module: Any, rows: int, see: Callable[[tuple[str, int], Tensor], Tensor | None]
) -> Iterator[None]:
    """Shows `see` each submodule's result. What it returns takes that result's place."""
    counts: dict[str, int] = defaultdict(int)

    def hook(name: str, part: Any, given: Any, result: Any) -> Any:
        first = result[0] if type(result) is tuple and result else result
        if type(first) is not Tensor or first.shape[:-1] != (1, rows):
            return None
        counts[name] += 1
        if not first.is_floating_point() or (new := see((name, counts[name]), first[0])) is None:
            return None
        return (new[None], *result[1:]) if type(result) is tuple else new[None]

    with ExitStack() as stack:
        for name, part in module.named_modules():
            stack.callback(part.register_forward_hook(partial(hook, name)).remove)
        yield
