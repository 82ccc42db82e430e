"""A tensor that stands in for a layer's weight, and hands its products to our kernels.

The layers keep their own code, so one that scales or reshapes around its product still does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor

from triolet.kernels.interface import Kernels
from triolet.model.errors import LoadError
from triolet.model.networks.fallback.captures import Captures

METADATA = {"device", "dim", "dtype", "is_floating_point", "ndim", "numel", "shape", "size"}


def operation_of(func: Callable[..., Any]) -> str:
    """The name of a torch function, method or property."""
    name = func.__name__
    return str(func.__self__.__name__ if name == "__get__" else name)  # type: ignore[attr-defined]


@attrs.frozen
class PackedMatrix:
    kernels: Kernels[Any, Any]
    matrix: Any
    outputs: int
    inputs: int
    captures: Captures | None = None

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        dtype, (*leading, inputs) = self.kernels.dtype, x.shape
        if inputs != self.inputs:  # the kernels would read outside their arrays
            raise ValueError(f"a layer of {self.inputs} inputs was given {inputs}")
        if self.captures is not None and x.dtype == dtype:
            shared = self.captures.run(self._matmul, id(self), x, self.outputs)
            if shared is not None:
                return shared.clone() if bias is None else shared + bias
        rows = x.reshape(-1, inputs).contiguous()
        rows = rows if rows.dtype == dtype else rows.to(dtype)
        out = rows.new_empty(rows.shape[0], self.outputs)
        if rows.shape[0]:
            self._matmul(out, rows)
        if bias is not None:
            out += bias
        out = out.view(*leading, self.outputs)
        return out if x.dtype == dtype else out.to(x.dtype)

    def _matmul(self, out: Tensor, x: Tensor) -> None:
        self.kernels.matmul(out, x, self.matrix)

    def look_up(self, tokens: Tensor) -> Tensor:
        out = tokens.new_empty(tokens.numel(), self.inputs, dtype=self.kernels.dtype)
        self.kernels.embed(out, self.matrix, tokens.flatten().int())
        return out.view(*tokens.shape, self.inputs)


class PackedWeight(Tensor):
    """It has the weight's shape and type, and no data that torch could read by mistake."""

    label: str
    packed: PackedMatrix | None  # fused experts keep theirs
    is_transposed: bool  # its shape is [inputs, outputs]

    @classmethod
    def of(
        cls, label: str, like: Tensor, packed: PackedMatrix | None, is_transposed: bool = False
    ) -> "PackedWeight":
        weight = Tensor._make_subclass(cls, like)
        weight.label, weight.packed, weight.is_transposed = label, packed, is_transposed
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operation_of(func), kwargs or {}
        if name in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        weight = next((each for each in args if isinstance(each, cls)), None)
        if weight is None or weight.packed is None:
            raise LoadError(f"it applies {name} to a packed weight")
        match name, weight.is_transposed:
            case "linear", False if args[1] is weight:
                return weight.packed.multiply(args[0], *args[2:], **kwargs)
            case "embedding", False if args[1] is weight:
                return weight.packed.look_up(args[0])
            case "addmm", True if args[2] is weight and not kwargs:
                return weight.packed.multiply(args[1], args[0])
            case "matmul" | "__matmul__", True if args[1] is weight:
                return weight.packed.multiply(args[0])
            case "T", False:
                with torch._C.DisableTorchFunctionSubclass():
                    return cls.of(weight.label, weight.T, weight.packed, True)
        raise LoadError(f"it applies {name} to {weight.label}, which is packed")


def call_kernels_directly(part: Any) -> None:
    """Spares a plain linear layer the detour through torch's dispatch."""
    if type(part) is torch.nn.Linear and isinstance(part.weight, PackedWeight):
        assert part.weight.packed is not None
        part.forward = partial(part.weight.packed.multiply, bias=part.bias)  # type: ignore[method-assign]
