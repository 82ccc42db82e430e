"""A packed checkpoint gives what transformers gives on the floats that it stands for."""

import pytest
import torch
from safetensors.torch import save_file

import triolet
from tests.support.checkpoints import save_tiny
from tests.support.families import edit_tensors, save_family
from tests.support.oracle import (
    INTERPRETER,
    assert_matches_reference,
    assert_same_bits,
    load_reference,
    random_prompts,
)
from tests.support.packed import AWQ_ORDER, FORMATS, save_gpt_oss_blocks, save_packed, words
from triolet.kernels.plain import dequantize
from triolet.model.checkpoint.linear_reader import LinearReader, WeightSlice
from triolet.model.checkpoint.tensors import StoredTensors
from triolet.model.quantization.formats import read_format
from triolet.model.quantization.quantize import quantize
from triolet.model.quantization.regroup import regroup


async def assert_matches(folder, format, lengths=(45, 3), max_tokens=6, **options):
    reference = load_reference(save_packed(folder, format))
    async with triolet.open_engine(folder, **options) as engine:
        await assert_matches_reference(engine, reference, random_prompts(lengths), max_tokens)


def test_the_tests_pack_words_as_the_makers_do():
    """The words are from AutoAWQ 0.2.7's and AutoGPTQ 0.7.1's own packers, given codes 8 to 15."""
    codes = torch.arange(8, 16)
    assert words(codes, AWQ_ORDER).item() & 0xFFFFFFFF == 0xFDB9ECA8
    assert words(codes).item() & 0xFFFFFFFF == 0xFEDCBA98


@pytest.mark.parametrize("format", FORMATS)
async def test_a_format_on_the_cpu_kernels(format, tmp_path):
    folder = save_tiny(tmp_path / "model", "qwen2")
    await assert_matches(folder, format)
    await assert_same_bits(folder, seed=1)


@pytest.mark.parametrize(
    "format", ["awq", "gptq-v2-own-orders", "fp8-blocks", "w8", "modelopt-mixed"]
)
async def test_a_format_on_the_triton_kernels(format, tmp_path, quick_start):
    await assert_matches(save_tiny(tmp_path / "model"), format, (9,), 2, **INTERPRETER)


@pytest.mark.parametrize("format", ["awq", "gptq-v2-own-orders", "fp8-blocks", "mxfp4"])
@pytest.mark.parametrize("family", ["mixtral", "phi3"])
async def test_experts_and_fused_layers(family, format, tmp_path):
    await assert_matches(save_family(tmp_path / "model", family), format)


@pytest.mark.parametrize(
    "options", [{}, INTERPRETER, {"model_impl": "transformers"}], ids=["cpu", "triton", "module"]
)
async def test_gpt_oss_in_mxfp4(options, tmp_path, quick_start):
    folder = save_family(tmp_path / "model", "gpt_oss")
    reference = load_reference(save_gpt_oss_blocks(folder))
    async with triolet.open_engine(folder, **options) as engine:
        await assert_matches_reference(engine, reference, random_prompts([9]), 2)


@pytest.mark.parametrize(
    ("family", "format", "model_impl"),
    [
        ("deepseek_v3", "fp8-blocks", "native"),
        ("qwen3_5", "modelopt-mixed", "native"),
        ("qwen3_5_moe", "modelopt-nvfp4", "native"),
        ("qwen3_next", "modelopt-nvfp4", "native"),
        ("gemma4_moe", "modelopt-nvfp4", "native"),
        ("mixtral", "modelopt-nvfp4", "native"),
        ("glm4_moe", "modelopt-nvfp4", "transformers"),
    ],
)
async def test_newer_families_with_a_packed_output_layer(family, format, model_impl, tmp_path):
    folder = save_family(tmp_path / "model", family)
    reference = load_reference(save_packed(folder, format, r"proj(_\w+)?\.weight$|\.w\d\.|lm_head"))
    # KV in float16 would tip a near tie between two of Mixtral's experts.
    async with triolet.open_engine(folder, model_impl=model_impl, dtype="float32") as engine:
        await assert_matches_reference(engine, reference, random_prompts([25]), 2)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("options", [{}, INTERPRETER], ids=["cpu", "triton"])
async def test_quantizing_at_load(quantization, options, tmp_path, quick_start):
    def round_as_the_loader_does(tensors):
        for name, tensor in tensors.items():
            if tensor.ndim == 2:
                kind = quantization if ".layers." in name else "int8"
                tensors[name] = dequantize(quantize(tensor, kind))

    edit_tensors(save_tiny(tmp_path / "rounded"), round_as_the_loader_does)
    reference, folder = load_reference(tmp_path / "rounded"), save_tiny(tmp_path / "model")
    async with triolet.open_engine(folder, quantization=quantization, **options) as engine:
        # A CPU also rounds each matmul's inputs to 8 bits.
        await assert_matches_reference(
            engine, reference, random_prompts([9]), 1, 0.02 if options else 0.15
        )


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.006), ("int4", 0.08)])
def test_rounding_error(kind, error):
    weight = torch.randn(40, 1000, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1] = 0, weight[1].abs()
    assert (dequantize(quantize(weight, kind)) - weight).norm() < error * weight.norm()


@pytest.mark.parametrize("seed", range(20))
def test_any_slice_of_any_grouping_keeps_its_values(seed):
    torch.manual_seed(seed)
    group_of = (torch.randperm(256) if seed % 2 else torch.arange(256)) // 64
    columns = slice(8 * (seed % 5), 256 - 24 * (seed % 3))
    codes, zeros = (torch.randint(16, (3, n), dtype=torch.uint8) for n in (256, 4))
    scales = torch.rand(3, 4)
    expected = (codes.float() - zeros[:, group_of]) * scales[:, group_of]
    weight = regroup(codes[:, columns], scales, zeros, group_of[columns])
    assert weight.group % 16 == 0
    assert torch.equal(dequantize(weight), expected[:, columns])


@pytest.mark.parametrize("format", ["modelopt-nvfp4", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("columns", [range(32, 96), range(24, 48), range(7, 50)])
def test_a_ranks_slice_of_four_bit_floats(format, columns, tmp_path):
    config, pack = FORMATS[format]
    stored, meant = pack(torch.randn(8, 96, generator=torch.Generator().manual_seed(0)))
    tensors = {f"a.{name}": tensor for name, tensor in stored.items()}
    save_file(tensors | {"norm": torch.ones(1)}, tmp_path / "model.safetensors")
    reader = LinearReader(StoredTensors(tmp_path), read_format(config))
    weight = reader.weight(WeightSlice("a", 8, 96, range(2, 6), columns))
    torch.testing.assert_close(dequantize(weight), meant[2:6, columns], atol=0, rtol=1e-6)
