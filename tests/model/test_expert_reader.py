"""However experts are stored, a rank gets the same matrices."""

import pytest
import torch
from safetensors.torch import save_file

from tests.support.kernel_cases import PLAIN
from tests.support.packed import FORMATS, fp8_blocks
from triolet.model.checkpoint.expert_reader import ExpertLayer, ExpertReader
from triolet.model.checkpoint.linear_reader import LinearReader
from triolet.model.checkpoint.tensors import StoredTensors
from triolet.model.errors import LoadError
from triolet.model.quantization.formats import read_format

COUNT = 3


def read(folder, tensors, hidden, inner, own, format=None, **given):
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    source = StoredTensors(folder)
    names = {"gate_up": ("e.{}.gate", "e.{}.up"), "down": "e.{}.down"}
    layer = ExpertLayer(
        **names, count=COUNT, hidden_size=hidden, inner_size=inner, own=own, **given
    )
    reader = ExpertReader(LinearReader(source, format), PLAIN, lambda weight: weight)
    ((gate_up, width),), ((down, _),) = reader.read(layer)
    assert width == 2 * len(own)
    assert source.unread <= {"norm"}
    return gate_up, down


@pytest.mark.parametrize("storage", ["apart", "fused", "turned", "interleaved"])
@pytest.mark.parametrize(("hidden", "inner"), [(8, 8), (16, 8)], ids=["down", "gate_up"])
@pytest.mark.parametrize("own", [range(5), range(5, 8)])
def test_each_storage_where_one_matrix_is_square(storage, hidden, inner, own, tmp_path):
    torch.manual_seed(0)
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    weights = {name: torch.randn(COUNT, *shape) for name, shape in shapes.items()}
    biases = {name: torch.randn(COUNT, shape[0]) for name, shape in shapes.items()}

    def join(of):
        both = [of["gate"], of["up"]]
        return torch.stack(both, 2 if storage == "interleaved" else 1).flatten(1, 2)

    if storage == "apart":
        tensors = {
            f"e.{index}.{name}.{kind}": of[name][index].clone()
            for kind, of in (("weight", weights), ("bias", biases))
            for name in shapes
            for index in range(COUNT)
        }
    else:
        tensors = {"e.gate_up_proj": join(weights), "e.down_proj": weights["down"]}
        tensors = {name: t if storage == "fused" else t.mT for name, t in tensors.items()}
        tensors |= {"e.gate_up_proj_bias": join(biases), "e.down_proj_bias": biases["down"]}
    flags = {"has_biases": True, "interleaved": storage == "interleaved"}
    gate_up, down = read(tmp_path, tensors, hidden, inner, own, **flags)
    for ours, of in ((gate_up.weight, weights), (gate_up.bias, biases)):
        assert torch.equal(ours, torch.cat([of["gate"][:, own], of["up"][:, own]], dim=1))
    assert torch.equal(down.weight, weights["down"][:, :, own])
    assert down.bias is None if own.start else torch.equal(down.bias, biases["down"])


def test_a_fused_tensor_of_another_shape_is_refused_by_its_name(tmp_path):
    tensors = {"e.gate_up_proj": torch.ones(4, 12, 8), "e.down_proj": torch.ones(4, 8, 6)}
    with pytest.raises(LoadError, match=r"e.gate_up_proj has shape \(4, 12, 8\).* \(3, 12, 8\)"):
        read(tmp_path, tensors, 8, 6, range(6))


@pytest.mark.parametrize("own", [range(96), range(32, 96), range(48, 96), range(7, 50)])
def test_mxfp4_blocks_are_what_transformers_makes_of_them(own, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    tensors, meant = {"norm": torch.ones(1)}, []
    for name, outputs, groups in (("gate_up_proj", 192, 2), ("down_proj", 64, 3)):
        blocks = torch.randint(256, (COUNT, outputs, groups, 16), dtype=torch.uint8)
        scales = torch.randint(110, 135, (COUNT, outputs, groups), dtype=torch.uint8)
        tensors |= {f"e.{name}_blocks": blocks, f"e.{name}_scales": scales}
        meant.append(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT)
    format = read_format({"quant_method": "mxfp4"})
    gate_up, down = read(tmp_path, tensors, 64, 96, own, format, interleaved=True)
    gate, up = meant[0][:, 0::2], meant[0][:, 1::2]
    assert torch.equal(gate_up.weight, torch.cat([gate[:, own], up[:, own]], dim=1))
    assert torch.equal(down.weight, meant[1][:, :, own])


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_fp8_has_scales_for_blocks(transposed, tmp_path):
    torch.manual_seed(0)
    stored = {
        name: [fp8_blocks(torch.randn(shape) / 4) for _ in range(COUNT)]
        for name, shape in (("e.gate_up_proj", (128, 96)), ("e.down_proj", (96, 64)))
    }
    tensors = {
        name + ending: torch.stack([own[key] for own, _ in experts])
        for name, experts in stored.items()
        for ending, key in (("", "weight"), ("_scale_inv", "weight_scale_inv"))
    }
    tensors = {name: tensor.mT if transposed else tensor for name, tensor in tensors.items()}
    matrices = read(tmp_path, tensors, 96, 64, range(64), read_format(FORMATS["fp8-blocks"][0]))
    for matrix, experts in zip(matrices, stored.values(), strict=True):
        assert torch.equal(matrix.weight, torch.stack([meant for _, meant in experts]))
