"""A process's place in a tensor-parallel group. Imports no torch."""

import os

import attrs

from triolet.model.errors import LoadError


@attrs.frozen(kw_only=True)
class Membership:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this machine
    local_size: int = 1
    meeting_file: str | None = None  # where the ranks find each other; torchrun has its own store


def from_torchrun(size: int) -> Membership | None:
    """None unless torchrun started this process as one of `size` ranks."""
    if size == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    if (started := int(os.environ["WORLD_SIZE"])) != size:
        raise LoadError(f"torchrun started {started} ranks, but --tensor-parallel-size is {size}")
    return Membership(
        rank=int(os.environ["RANK"]),
        size=size,
        local_rank=int(os.environ["LOCAL_RANK"]),
        local_size=int(os.environ["LOCAL_WORLD_SIZE"]),
    )
