"""Scratch memory that an operation fills and reads, and the next one overwrites."""

import math
from functools import cached_property

import attrs
import torch
from torch import Tensor

from triolet.arithmetic import round_up

WORKSPACE_BYTES = 128 * 2**20
ALIGNMENT = 256


class Workspace:
    """One block that never moves, so every graph can hold its address."""

    def __init__(self, device: torch.device, size: int = WORKSPACE_BYTES) -> None:
        self.device, self.size = device, size

    @cached_property
    def block(self) -> Tensor:
        return torch.empty(self.size, dtype=torch.uint8, device=self.device)

    def scratch(self) -> "Scratch":
        """The whole block, for one operation."""
        return Scratch(self)


@attrs.define
class Scratch:
    """Hands out tensors that do not overlap."""

    workspace: Workspace
    used: int = 0

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor:
        start, size = self.used, math.prod(shape) * dtype.itemsize
        if start + size > self.workspace.size:  # during a capture, this is in the graphs' pool
            return torch.empty(shape, dtype=dtype, device=self.workspace.device)
        self.used += round_up(size, ALIGNMENT)
        return self.workspace.block[start : start + size].view(dtype).view(shape)
