"""Each family's shards add up to the whole model. The ranks here are threads, which start at once.

tests/server/test_ranks.py has real ranks.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import attrs
import pytest
import torch

from tests.support.checkpoints import TINY
from tests.support.families import FAMILIES, save_family
from triolet.kernels.interface import BatchLayout, StateSlots
from triolet.kernels.plain import PlainKernels
from triolet.model.checkpoint.parameter_reader import ParameterReader
from triolet.model.checkpoint.tensors import StoredTensors
from triolet.model.errors import LoadError
from triolet.model.networks.families import describe
from triolet.model.networks.network import RecurrentState
from triolet.model.networks.shard import Shard, check_ranks
from triolet.model.networks.transformer import Transformer

ROWS = 16
KERNELS = PlainKernels(torch.device("cpu"), torch.float32)


@attrs.frozen
class ThreadGroup:
    rank: int
    size: int
    barrier: Barrier
    tensors: dict

    def _exchange(self, tensor):
        self.tensors[self.rank] = tensor.clone()
        self.barrier.wait()
        theirs = [self.tensors[rank] for rank in range(self.size)]
        self.barrier.wait()
        return theirs

    def all_reduce(self, tensor):
        tensor.copy_(sum(self._exchange(tensor)))

    def all_gather(self, tensor, columns):
        for span, theirs in zip(columns, self._exchange(tensor), strict=True):
            tensor[:, span] = theirs[:, span]


def logits_of(folder, shard, group=None):
    parameters = ParameterReader(shard, StoredTensors(folder), KERNELS, ROWS).read_all(lambda: None)
    model = Transformer(shard, parameters, KERNELS, ROWS, ROWS, group)
    caches = [
        tuple(torch.zeros(1, *shape) for shape in spec.shapes)
        if isinstance(spec, RecurrentState)
        else KERNELS.new_cache(1, spec, torch.float32)
        for spec in model.cache_specs
    ]
    rows, zeros = torch.arange(ROWS).int(), torch.zeros(ROWS).int()
    layout = BatchLayout(
        positions=rows,
        slots=rows,
        table_starts=zeros,
        tables=zeros,
        span_starts=torch.tensor([0, ROWS]).int(),
        max_length=ROWS,
        states=StateSlots(sources=zeros - 1, targets=zeros, snapshots=zeros - 1, repeats=zeros),
    )
    model.forward(rows * 19, layout, caches)
    model.project(rows)
    return model.logits


@pytest.mark.parametrize("name", FAMILIES)
def test_shards_give_the_logits_of_the_whole(name, tmp_path):
    arch = describe(json.loads((save_family(tmp_path, name) / "config.json").read_text()))
    expected = logits_of(tmp_path, Shard(arch))
    for size in (2,) if any(layer.delta_net for layer in arch.layers) else (2, 4):
        check_ranks(arch, size)
        shared = Barrier(size, timeout=60), {}
        shards = [Shard(arch, rank, size) for rank in range(size)]
        groups = [ThreadGroup(rank, size, *shared) for rank in range(size)]
        with ThreadPoolExecutor(size) as threads:
            for logits in threads.map(logits_of, [tmp_path] * size, shards, groups):
                torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_each_rank_needs_a_key_head_of_a_delta_net():
    model_type, config = FAMILIES["qwen3_5"]
    with pytest.raises(LoadError, match=r"--tensor-parallel-size 4 .* these sizes do: 1, 2$"):
        check_ranks(describe(TINY | config | {"model_type": model_type}), 4)
