"""Checks a GPU's kernels against plain torch, and replays against eager steps, at start-up."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from triolet.arithmetic import ceil_div
from triolet.kernels.interface import BLOCK_SIZE, History, Kernels, Routing, RoutingRule, Samples
from triolet.kernels.plain import PlainKernels
from triolet.model.errors import LoadError
from triolet.model.runtime.interface import Capacity, Draws, SamplerSettings, bad_words, logit_bias
from triolet.model.runtime.runner import ModelRunner
from triolet.model.runtime.sampler import SamplePlanner
from triolet.scheduler.adapter_slots import NO_SLOT
from triolet.scheduler.batch import Batch, Span, StateStep

# Of a row's length. The two back ends round at different points; a fault is off by far more.
TOLERANCE = {torch.bfloat16: 0.04, torch.float16: 0.01, torch.float32: 0.001}
LENGTHS = (150, 17, 1)
BLOCKS = 16  # enough for those
ROWS = sum(LENGTHS)
_TRIAL_SETTINGS: tuple[dict[str, Any], ...] = (
    {"top_k": 5, "top_p": 0.8, "frequency_penalty": 0.5, "bad_words": bad_words([(0,), (1, 0)])},
    {"min_p": 0.3, "repetition_penalty": 2, "logit_bias": logit_bias({0: 1.0})},
)


def _error(ours: Tensor, expected: Tensor) -> float:
    ours, expected = ours.float(), expected.float()
    return float(((ours - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).max())


@attrs.frozen
class _Both:
    ours: Any
    plain: Any


class Shadowed:
    """Kernels whose every call is repeated in plain torch, on copies of the same inputs."""

    def __init__(self, kernels: Kernels[Any, Any]) -> None:
        self.device, self.dtype, self.call = kernels.device, kernels.dtype, kernels.call
        self.store_tokens = kernels.store_tokens
        self._ours, self._plain = kernels, PlainKernels(kernels.device, kernels.dtype)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    def __getattr__(self, operation: str) -> Callable[..., _Both]:
        return partial(self._run, operation)

    def _run(self, operation: str, *given: Any, **named: Any) -> _Both:
        arguments = [*given, *named.values()]
        copy_of = {id(argument): _for_plain(argument) for argument in arguments}
        copies = [copy_of[id(argument)] for argument in arguments]  # an output may be an input
        plain = getattr(self._plain, operation)(*copies)
        ours = getattr(self._ours, operation)(
            *(each.ours if isinstance(each, _Both) else each for each in arguments)
        )
        if ours is None:  # it wrote into its arguments
            for result, expected in _results(operation, arguments, copies):
                if not (error := _error(result, expected)) <= TOLERANCE[self.dtype]:
                    raise LoadError(
                        f"the Triton kernel {operation} differs from torch by {error:.1%} at shape "
                        f"{tuple(result.shape)} in {self.dtype}; --kernels torch avoids it"
                    )
        return _Both(ours, plain)


def _results(operation: str, ours: list[Any], plain: list[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """The floats that must agree after a call, from each back end's arguments."""
    if operation == "route":
        rows = _rows_routed_alike(ours[0], plain[0], rule=ours[2])
        yield ours[0].weights[rows], plain[0].weights[rows]
    elif operation in ("convolve", "delta_rule"):
        *_, layout, states = ours
        written = layout.states.targets.unique()  # the other slots hold anything
        yield ours[0], plain[0]
        yield states[written].flatten(2), plain[-1][written].flatten(2)
    elif operation == "rotate_and_store":  # `attend` shows what this and the next have stored
        queries = ours[1].heads * ours[1].head_size
        yield ours[0][:, :queries], plain[0][:, :queries]
    elif operation != "store_latents":
        for result, expected in zip(ours, plain, strict=True):
            if isinstance(result, Tensor) and result.is_floating_point():
                # A row of one number can be so near zero that rounding is most of it.
                yield (result.T, expected.T) if result.shape[1:] == (1,) else (result, expected)


def _rows_routed_alike(ours: Routing, expected: Routing, rule: RoutingRule) -> Tensor:
    """Sigmoids are rounded before they are ranked, so a rare near tie may fall either way."""
    alike = (ours.experts == expected.experts).all(dim=1)
    allowed = ceil_div(len(alike), 50) if rule.scoring == "sigmoid" and len(alike) > 1 else 0
    ranked, pairs = ours.experts.flatten().sort(stable=True)
    starts = torch.searchsorted(ranked, torch.arange(len(ours.starts), device=ranked.device))
    if (~alike).sum() > allowed or (ours.pairs != pairs).any() or (ours.starts != starts).any():
        cause = "the Triton kernel route chooses other experts than torch"
        raise LoadError(f"{cause}; --kernels torch avoids it")
    return alike


def _for_plain(argument: Any) -> Any:
    if isinstance(argument, Routing):
        return Routing(**{name: t.clone() for name, t in attrs.asdict(argument).items()})
    if isinstance(argument, _Both):
        return argument.plain
    return argument.clone() if isinstance(argument, Tensor) else argument


def trial_batches(capacity: Capacity) -> tuple[Batch, Batch]:
    """A ragged prefill over scattered blocks, and the decode step after it, within any limits."""
    limits, rows = capacity.limits, capacity.max_num_batched_tokens
    pool = min(BLOCKS, limits.num_blocks, limits.num_window_blocks or BLOCKS)
    free, prefill, decode = list(range(pool)), [], []
    for key, wanted in enumerate(LENGTHS[: limits.max_num_seqs]):
        length = min(wanted, rows, capacity.max_model_len - 1, len(free) * BLOCK_SIZE - 1)
        if length > 0:
            blocks = tuple(free.pop() for _ in range(length // BLOCK_SIZE + 1))
            *tokens, last = ((at * 7919 + key) % capacity.vocab_size for at in range(length + 1))
            prefill.append(Span(key, 0, tuple(tokens), blocks, 1))
            decode.append(Span(key, length, (last,), blocks, 1))
            rows -= length
    # The decode step leaves the states that it reads as they are, so that it can be run twice.
    keys = [span.sequence_id for span in decode if limits.num_states]
    batches = (
        Batch.of(prefill, states=tuple(StateStep(-1, key) for key in keys)),
        Batch.of(decode, states=tuple(StateStep(key, len(LENGTHS) + key) for key in keys)),
    )
    if not (slots := limits.num_adapter_slots):
        return batches
    own = (0, NO_SLOT, slots - 1)[: len(decode)]
    first, second = (attrs.evolve(b, adapter_slots=own, adapters=(*range(slots),)) for b in batches)
    return first, second


def replay_error(replaying: ModelRunner, batch: Batch) -> float:
    """How far the logits of a padded replay are from those of the same step run eagerly, as a
    share of what is allowed."""
    model = replaying.executor.model
    logits = model.logits[: sum(batch.logit_rows)]
    ModelRunner(replaying.executor, "off").forward(batch)
    expected = logits.clone()
    logits.fill_(torch.nan)
    replaying.forward(batch)
    # Padding changes which matmul runs, and every later layer adds to that difference.
    return _error(logits, expected) / (5 * TOLERANCE[model.kernels.dtype])


def check_replay(replaying: ModelRunner) -> None:
    for batch in trial_batches(replaying.capacity):
        if not replay_error(replaying, batch) <= 1:
            cause = f"a CUDA graph differs from the same step of {len(batch)} sequences run eagerly"
            raise LoadError(f"{cause}; --enforce-eager avoids it")


def check_sampling(kernels: Kernels[Any, Any], vocab_size: int) -> None:
    """Each setting on made-up logits. A few tokens have most of the weight, so that rounding
    cannot change a draw."""
    settings = [
        SamplerSettings(key=key, prompt_length=4, logprobs=2, temperature=key % 3, **given)
        for key, given in enumerate(_TRIAL_SETTINGS * 3)
    ]
    count, size, device = len(settings), min(vocab_size, BLOCK_SIZE), kernels.device
    likely = torch.arange(size) * (vocab_size // size)
    logits = torch.full((count, vocab_size), -60.0)
    logits[:, likely] = torch.arange(count * size).view(count, size).sin()
    history = History(likely.int().to(device), torch.zeros(1, dtype=torch.int32, device=device))
    plan = SamplePlanner().plan(Draws(settings), [1] * count, np.full(count, size), 0)
    results = []
    for each in (kernels, PlainKernels(device, kernels.dtype)):
        scores = torch.zeros(count, 3, device=device)
        out = Samples(scores.int(), scores, scores[:, 0].int())
        each.sample(out, logits.to(device), plan, history)
        results.append(out)
    ours, expected = results
    agrees = ours.tokens.equal(expected.tokens) and ours.ranks.equal(expected.ranks)
    if not (agrees and _error(ours.logprobs, expected.logprobs) < 1e-3):
        raise LoadError("the Triton kernel sample differs from torch; --kernels torch avoids it")
