"""Reads a gated delta net. A rank holds whole key heads, with their value heads."""

from itertools import accumulate

from triolet.kernels.interface import DeltaRule, Norm
from triolet.model.checkpoint.linear_reader import WeightSlice
from triolet.model.checkpoint.packer import Packer, scaled, units_of
from triolet.model.networks.architecture import DeltaNetConfig
from triolet.model.networks.layers.delta_net import DeltaNet
from triolet.model.networks.shard import Shard


def read_delta_net(packer: Packer, shard: Shard, net: DeltaNetConfig) -> DeltaNet:
    own, per_key = shard.share(net.key_heads), net.value_heads // net.key_heads
    heads = scaled(own, per_key)
    qkv = [net.key_size, net.key_size, per_key * net.value_size]  # the units of one key head

    def units(sizes: list[int], by_head: bool) -> list[int]:
        """This rank's, a kind after another. `by_head` is whether a head's kinds are adjacent."""
        starts = accumulate(sizes, initial=0)
        runs = (
            units_of(own, size, start, sum(sizes))
            if by_head
            else units_of(own, size, start * net.key_heads)
            for size, start in zip(sizes, starts, strict=False)
        )
        return [unit for run in runs for unit in run]

    def part(name: str, sizes: list[int]) -> WeightSlice:
        rows = units(sizes, net.grouped_by_head)
        return packer.slice(f"in_proj_{name}", net.key_heads * sum(sizes), rows)

    if net.grouped_by_head:
        wide, gates = [part("qkvz", [*qkv, qkv[2]])], [part("ba", [per_key] * 2)]
    else:
        wide = [part("qkv", qkv), part("z", qkv[2:])]
        gates = [part("b", [per_key]), part("a", [per_key])]
    if packer.quantization is None and packer.arch.format is None:
        inputs = packer.project(wide + gates)
    else:  # an error in a decay compounds, so checkpoints, too, leave the gates as floats
        inputs = packer.project(wide) + packer.unquantized().project(gates)

    taps = packer.floats("conv1d.weight", net.channels, 1, net.taps)
    return DeltaNet(
        inputs=inputs,
        taps=taps[units(qkv, by_head=False), 0].T.contiguous(),
        rule=DeltaRule(
            key_heads=len(own),
            value_heads=len(heads),
            key_size=net.key_size,
            value_size=net.value_size,
            rates=-packer.floats("A_log", net.value_heads)[list(heads)].exp(),
            biases=packer.floats("dt_bias", net.value_heads)[list(heads)],
        ),
        # Unlike the model's other norms, it is stored with no offset.
        norm=Norm(packer.floats("norm.weight", net.value_size), packer.arch.norm_eps),
        out=packer.row_parallel(
            "out_proj", net.value_heads * net.value_size, scaled(heads, net.value_size)
        ),
    )
