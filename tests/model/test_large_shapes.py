"""The largest models, on the meta device: every name and shape, and the plan for their memory."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from triolet.kernels.plain import PlainKernels
from triolet.model.checkpoint.parameter_reader import ParameterReader
from triolet.model.networks.families import describe
from triolet.model.networks.shard import Shard
from triolet.model.networks.transformer import Transformer
from triolet.model.runtime import sizing
from triolet.model.runtime.pools import CacheBytes

GIB = 2**30
LARGE = {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64}
LLAMA_70B = LARGE | {"model_type": "llama", "intermediate_size": 28672, "num_key_value_heads": 8}
QWEN = LARGE | {"model_type": "qwen2", "vocab_size": 152064}
CONFIGS = {
    "llama2-70b": (LLAMA_70B, 320),
    "qwen1.5-72b": (QWEN | {"intermediate_size": 24576, "num_key_value_heads": 64}, 2560),
    "qwen2-72b": (QWEN | {"intermediate_size": 29568, "num_key_value_heads": 8}, 320),
}


class MetaTensors:
    dtype = torch.bfloat16

    def __init__(self, config):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
        self.tensors = model.bfloat16().state_dict()
        self.unread, self.bytes_read = set(self.tensors), 0

    def shape_of(self, name):
        return tuple(self.tensors[name].shape) if name in self.tensors else None

    def read(self, name, shape, part=()):
        assert self.shape_of(name) == shape, name
        self.unread.remove(name)
        self.bytes_read += self.tensors[name][part].nbytes
        return self.tensors[name][part]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_rank_reads_every_name_and_only_its_share(name):
    config, kib_per_token = CONFIGS[name]
    arch, source = describe(config), MetaTensors(config)
    total = sum(tensor.nbytes for tensor in source.tensors.values())
    kernels, shard = PlainKernels(torch.device("meta"), torch.bfloat16), Shard(arch, 7, 8)
    parameters = ParameterReader(shard, source, kernels, 16).read_all(lambda: None)
    assert not source.unread
    assert sizing.weight_bytes(arch, 2, None) == pytest.approx(total, rel=1e-4)
    assert source.bytes_read == pytest.approx(total / 8, rel=0.01)
    specs = Transformer(shard, parameters, kernels, 1, 1).cache_specs
    assert CacheBytes.of(specs, torch.bfloat16, 16).block == 16 * 1024 * kib_per_token // 8


def test_70b_in_four_bits_fits_one_80_gb_card_with_room_for_kv():
    arch = describe(LLAMA_70B | {"quantization_config": {"quant_method": "awq"}})
    weights = sizing.weight_bytes(arch, 2, None)
    assert 34 * GIB < weights < 36 * GIB
    pool = sizing.default_gpu_pool(80 * GIB, 80 * GIB, 77 * GIB - weights, 0.9)
    assert pool == 72 * GIB - weights - 3 * GIB - sizing.GRAPH_RESERVE
    assert sizing.default_gpu_pool(80 * GIB, 40 * GIB, 2 * GIB, 0.9) == GIB  # a shared card


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks"), [(9, 3, 2), (9, 3, 6), (64, 8, 16), (8, 8, 3)]
)
def test_the_ranks_share_out_every_head_with_its_own_kv_head(heads, kv_heads, ranks):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 1152}
    shards = [Shard(describe(LLAMA_70B | sizes), rank, ranks) for rank in range(ranks)]
    assert [head for shard in shards for head in shard.heads] == list(range(heads))
    assert [n for shard in shards for n in shard.inner(29568)] == list(range(29568))
    for shard in shards:
        assert {head // (heads // kv_heads) for head in shard.heads} == set(shard.kv_heads)
