"""Which part of a model one rank of a tensor-parallel group holds."""

import attrs

from triolet.model.errors import LoadError
from triolet.model.networks.architecture import Architecture


def _share(total: int, index: int, count: int, unit: int = 1) -> range:
    units = total // unit
    return range(units * index // count * unit, units * (index + 1) // count * unit)


def _divides(arch: Architecture, ranks: int) -> bool:
    """A rank holds whole KV heads with their query heads, or a part of one KV head's.

    Of a delta net, it holds whole key heads with their value heads.
    """
    kv_heads = {layer.kv_heads or arch.kv_heads for layer in arch.layers}
    if any(ranks > layer.delta_net.key_heads for layer in arch.layers if layer.delta_net):
        return False
    return all(ranks <= count or (ranks % count == 0 and ranks <= arch.heads) for count in kv_heads)


def check_ranks(arch: Architecture, ranks: int) -> None:
    if not _divides(arch, ranks):
        sizes = ", ".join(str(n) for n in range(1, arch.heads + 1) if _divides(arch, n))
        counts = sorted({layer.kv_heads or arch.kv_heads for layer in arch.layers})
        keys = {layer.delta_net.key_heads for layer in arch.layers if layer.delta_net}
        nets = f", with {min(keys)} linear key heads" if keys else ""
        raise LoadError(
            f"--tensor-parallel-size {ranks} does not divide this model's {arch.heads} heads "
            f"and {' or '.join(map(str, counts))} KV heads{nets}; these sizes do: {sizes}"
        )


@attrs.frozen
class Shard:
    """The heads, inner units and vocabulary that one rank holds. A lone rank holds all."""

    arch: Architecture
    rank: int = 0
    ranks: int = 1

    @property
    def kv_heads(self) -> range:
        total = self.arch.kv_heads
        if self.ranks <= total:
            return _share(total, self.rank, self.ranks)
        return _share(total, self.rank // (self.ranks // total), total)

    @property
    def heads(self) -> range:
        group = self.arch.heads // self.arch.kv_heads
        copies = max(1, self.ranks // self.arch.kv_heads)
        own = _share(group * len(self.kv_heads), self.rank % copies, copies)
        first = group * self.kv_heads.start
        return range(first + own.start, first + own.stop)

    @property
    def vocabulary(self) -> range:
        return self.share(self.arch.vocab_size)

    def share(self, total: int) -> range:
        return _share(total, self.rank, self.ranks)

    def inner(self, size: int) -> range:
        """Cut between groups of quantized weights, where that leaves the shares about even."""
        units = (unit for unit in (128, 32) if size % unit == 0)
        even = (u for u in units if size % (u * self.ranks) == 0 or size // u >= 8 * self.ranks)
        return _share(size, self.rank, self.ranks, next(even, 1))
