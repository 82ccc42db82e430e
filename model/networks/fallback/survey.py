"""Runs a module once without weights, to learn how it uses attention and each parameter."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Literal

import attrs
import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from triolet.model.errors import LoadError, one_line
from triolet.model.networks.fallback.attention_survey import AttentionCall, AttentionSurvey
from triolet.model.networks.fallback.calling import PassingCache, call_module
from triolet.model.networks.fallback.experts import expert_matrices
from triolet.model.networks.fallback.modules import put_tensor
from triolet.model.networks.fallback.packed import METADATA, operation_of

Role = Literal["linear", "transposed", "table", "experts", "plain", "unused"]
"""What becomes of a parameter. The first four are packed, and a plain one stays torch's."""

_TOKENS = (5, 3, 4)


@attrs.frozen(kw_only=True)
class Survey:
    calls: tuple[AttentionCall, ...]
    roles: Mapping[str, Role]  # by the parameter's name
    chosen: Mapping[str, int]  # for each module of fused experts: how many a row goes to
    unused: tuple[str, ...]  # submodules that text does not reach, such as a vision tower
    body: str  # the submodule whose hidden states go to the head
    vocab_size: int
    hidden_size: int


class _Watcher(TorchFunctionMode):
    """Notes what is done with each parameter, and spares the arithmetic of large products."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.uses: dict[int, set[str]] = {id(each): set() for each in parameters}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operation_of(func), kwargs or {}
        if name == "embedding":
            is_of_tokens = tuple(args[0].flatten().tolist()) == _TOKENS
            use = name if is_of_tokens and kwargs.get("max_norm") is None else "lookup"
            self.uses.get(id(args[1]), set()).add(use)
            if args[0].max() >= len(args[1]):
                raise IndexError("a table has too few rows for the context")
            return args[1].new_zeros(*args[0].shape, args[1].shape[1])
        for each in (*args, *kwargs.values()):
            for tensor in each if isinstance(each, list | tuple) else (each,):
                if name not in METADATA and id(tensor) in self.uses:
                    self.uses[id(tensor)].add(name)
        if name == "linear" and len(args) > 1 and args[0].shape[-1] == args[1].shape[-1]:
            args = args[0][..., :1], args[1][..., :1], *args[2:]
        elif name in ("addmm", "bmm", "matmul", "mm") and args[-1].ndim > 1:
            *rest, left, right = args
            if left.shape[-1] == right.shape[-2]:
                args = *rest, left[..., :1], right[..., :1, :]
        return func(*args, **kwargs)


def survey(module: Any, context: int) -> Survey:
    """The module is of no use afterwards."""
    for name, parameter in list(module.named_parameters(remove_duplicate=False)):
        put_tensor(module, name, torch.zeros((), dtype=parameter.dtype).expand(parameter.shape))
    parts, parameters = dict(module.named_modules()), dict(module.named_parameters())
    names = {id(each): name for name, each in (parts | parameters).items()}
    outputs: dict[str, Any] = {}  # in the order in which the submodules return
    chosen: dict[str, int] = {}

    def experts(name: str, *given: Tensor, **named: Tensor) -> Tensor:
        hidden, choices, _ = *given, *named.values()
        chosen[name] = choices.shape[-1]
        return torch.zeros_like(hidden)

    for name, part in parts.items():
        part.register_forward_hook(lambda part, _, out: outputs.update({names[id(part)]: out}))
        if expert_matrices(part):
            part.forward = partial(experts, name)
    attention = AttentionSurvey(names, len(_TOKENS), context)
    positions = torch.tensor([0, context - 1, 0])
    with _Watcher(parameters.values()) as watcher:
        try:
            logits = call_module(module, torch.tensor(_TOKENS), positions, attention).logits
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(_explain(error)) from error
    if not attention.calls:
        raise LoadError("it does not use transformers' attention interface")
    if logits.shape[:-1] != (1, len(_TOKENS)):
        raise LoadError("it does not give one row of logits for each token")
    vocab_size = logits.shape[-1]
    uses = {name: watcher.uses.get(id(tensor), set()) for name, tensor in parameters.items()}
    if any(len(parameters[n]) < vocab_size for n in uses if "embedding" in uses[n]):
        raise LoadError("it can predict tokens for which it has no embedding")
    around = _around_attention(parts, attention.calls, outputs)
    heads = [name for name in around if hasattr(outputs[name], "logits")]
    body = next((name for name in around if name not in heads), None)
    if body is None or outputs[body][0].shape[:-1] != (1, len(_TOKENS)):
        raise LoadError("its layers cannot be run apart from its head")
    reached = [*outputs, *(name for name in uses if uses[name])]
    unused = _unused(parts, reached, around[-1])
    return Survey(
        calls=tuple(attention.calls),
        roles={name: _role(name, parts, uses[name], unused) for name in parameters},
        chosen=chosen,
        unused=unused,
        body=body,
        vocab_size=vocab_size,
        hidden_size=outputs[body][0].shape[-1],
    )


def _explain(error: Exception) -> str:
    if isinstance(error, AttributeError) and isinstance(error.obj, PassingCache):
        return f"it keeps more than keys and values between tokens (it needs cache.{error.name})"
    return f"a trial step failed: {one_line(error)[:200]}"


def is_within(name: str, parent: str) -> bool:
    return not parent or f"{name}.".startswith(f"{parent}.")


def _around_attention(
    parts: Mapping[str, nn.Module], calls: list[AttentionCall], called: Mapping[str, Any]
) -> list[str]:
    """The models that were called and hold every attention layer, from the outermost in."""
    return [
        name
        for name, part in parts.items()
        if isinstance(part, transformers.PreTrainedModel) and name in called
        if all(is_within(call.layer, name) for call in calls)
    ]


def _unused(parts: Mapping[str, nn.Module], reached: list[str], decoder: str) -> tuple[str, ...]:
    """Inside the decoder nothing counts as unused, since other tokens may take other paths."""
    children = defaultdict(list)
    for name in filter(None, parts):
        children[name.rpartition(".")[0]].append(name)
    unused, pending = [], list(children[""])
    while pending:
        if (name := pending.pop()) == decoder:
            continue
        if any(is_within(each, name) for each in reached):
            pending += children[name]
        else:
            unused.append(name)
    return tuple(sorted(unused))


def _role(
    name: str, parts: Mapping[str, nn.Module], uses: set[str], unused: tuple[str, ...]
) -> Role:
    path, _, own = name.rpartition(".")
    owner = parts[path]
    if any(is_within(name, each) for each in unused):
        return "unused"
    if own in expert_matrices(owner) and not uses:
        return "experts"
    if own == "weight" and isinstance(owner, nn.Linear) and uses <= {"linear", "T"}:
        return "linear"
    if own == "weight" and isinstance(owner, transformers.Conv1D) and uses <= {"addmm"}:
        return "transposed"
    return "table" if "embedding" in uses and uses <= {"embedding", "linear"} else "plain"
