"""GGUF's quantized types on each back end, against the gguf package's reading of the same bytes."""

import attrs
import gguf
import pytest
import torch

from tests.support.blocks import KINDS, random_blocks
from tests.support.kernel_cases import indices, poisoned
from triolet.kernels.plain import dequantize
from triolet.model.checkpoint.gguf.blocks import unpack


def case(name, outputs, inputs, columns=None):
    stored, kind = random_blocks(name, outputs, inputs), gguf.GGMLQuantizationType[name]
    columns = columns or range(inputs)
    expected = torch.from_numpy(gguf.dequantize(stored.numpy(), kind))
    return unpack(stored, kind, columns), expected[:, columns.start : columns.stop]


def product(kernels, x, packed, outputs):
    out = poisoned(len(x), outputs)
    kernels.matmul(out, x, packed)
    return out


def whole_numbers(rows, inputs):
    """Rounding these to 8 bits changes nothing."""
    x = torch.randint(-127, 128, (rows, inputs)).float()
    x[:, ::32] = 127
    return x / 128


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("columns", [range(768), range(256, 512), range(96, 544)])
def test_every_value_is_kept(name, columns):
    weight, expected = case(name, 5, 768, columns)
    assert torch.equal(dequantize(weight), expected)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("kernels", ["numba", "triton-float32"], indirect=True)
def test_products_and_lookups(kernels, name):
    weight, expected = case(name, 40, 512)
    x, bias = whole_numbers(7, 512), torch.randn(40)
    found = product(kernels, x, kernels.pack(weight, bias), 40)
    torch.testing.assert_close(found, x @ expected.T + bias, rtol=0, atol=found.abs().max() * 1e-5)
    rows = poisoned(3, 512)
    kernels.embed(rows, kernels.pack(weight), indices([39, 0, 17]), 2.0)
    assert torch.equal(rows, 2 * expected[[39, 0, 17]])


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("kernels", ["numba"], indirect=True)
def test_the_same_bits_at_every_tile_height_and_in_the_size_of_the_file(kernels, name):
    weight, x = case(name, 64, 512)[0], torch.randn(13, 512)
    packed = kernels.pack(weight)
    together = product(kernels, x, packed, 64)
    for rows in range(1, 8):
        assert torch.equal(product(kernels, x[-rows:], packed, 64), together[-rows:])
    assert packed.data.numel() <= 1.06 * random_blocks(name, 64, 512).numel()


@pytest.mark.parametrize("name", ["Q5_0", "Q6_K", "IQ4_XS"])
@pytest.mark.parametrize("kernels", ["numba"], indirect=True)
def test_the_largest_codes_overflow_nothing(kernels, name):
    weight = case(name, 32, 256)[0]
    codes = torch.tensor([[0], [2**weight.blocks.bits - 1]], dtype=torch.uint8).repeat(16, 256)
    weight, x = attrs.evolve(weight, codes=codes), torch.ones(3, 256)
    found = product(kernels, x, kernels.pack(weight), 32)
    torch.testing.assert_close(found, x @ dequantize(weight).T, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("kernels", ["numba", "triton-float32"], indirect=True)
def test_a_share_that_cuts_blocks(kernels):
    weight, expected = case("Q4_K", 40, 768, range(96, 544))
    x = whole_numbers(3, 448)
    found = product(kernels, x, kernels.pack(weight), 40)
    torch.testing.assert_close(found, x @ expected.T, rtol=0, atol=found.abs().max() * 1e-5)
