"""Writes a tiny checkpoint twice: packed as a format's makers pack it, and as the floats it means.

compressed-tensors is packed by its own library. The others follow their makers' layouts, a bit at
a time; tests/model/test_packed.py holds those to words that AutoAWQ and AutoGPTQ produced.
"""

import re
import shutil
from functools import partial

import torch

from tests.support.families import edit_config, edit_tensors

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(codes, order=range(8)):
    """Nibble i of a word, from the low end, is code `order[i]` of eight along the last axis."""
    packed = sum(codes[..., place::8].long() << 4 * nibble for nibble, place in enumerate(order))
    return torch.where(packed < 2**31, packed, packed - 2**32).int()


def four_bits(weight, group_of):
    groups = len(weight), int(group_of.max()) + 1
    scales, zeros = (0.03 + 0.03 * torch.rand(groups)).half(), torch.randint(5, 12, groups)
    steps, offsets = scales[:, group_of].float(), zeros[:, group_of]
    codes = ((weight / steps).round() + offsets).clamp(0, 15)
    return codes, scales, zeros, (codes - offsets) * steps


def awq(weight):
    codes, scales, zeros, meant = four_bits(weight, torch.arange(weight.shape[1]) // 32)
    stored = {"qweight": words(codes.T, AWQ_ORDER), "qzeros": words(zeros.T, AWQ_ORDER)}
    return stored | {"scales": scales.T}, meant


def gptq(*, shuffle, offset=1, group=32):
    def pack(weight):
        outputs, inputs = weight.shape
        seed = inputs if shuffle == "shared" else int(torch.randint(2**31, ()))
        places = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))
        group_of = (places if shuffle else torch.arange(inputs)) // group
        codes, scales, zeros, meant = four_bits(weight, group_of)
        stored = {"qweight": words(codes).T, "qzeros": words(zeros.T - offset), "scales": scales.T}
        return stored | {"g_idx": group_of.int(), "bias": torch.zeros(outputs).half()}, meant

    return pack


def fp8_blocks(weight, size=48):
    scales = (0.5 + torch.rand(-(-len(weight) // size), -(-weight.shape[1] // size))) / 200
    steps = scales.repeat_interleave(size, 0).repeat_interleave(size, 1)[
        : len(weight), : weight.shape[1]
    ]
    codes = (weight / steps).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * steps


def fp8_whole(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    stored = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
    return stored, codes.float() * scale


FP4_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def modelopt_nvfp4(weight):
    whole = weight.abs().max() / (6 * 448)
    groups = weight.unflatten(1, (-1, 16))
    scales = (groups.abs().amax(2) / 6 / whole).to(torch.float8_e4m3fn)
    steps = (scales.float() * whole).repeat_interleave(16, 1)
    sizes = ((weight.abs() / steps)[..., None] - FP4_SIZES).abs().argmin(2)
    codes = (sizes + 8 * (weight < 0)).byte()
    stored = {"weight": codes[:, 0::2] + 16 * codes[:, 1::2], "weight_scale": scales}
    stored |= {"weight_scale_2": whole, "input_scale": torch.tensor(0.1)}
    return stored, FP4_SIZES[sizes] * weight.sign() * steps


def modelopt_fp8_blocks(weight):
    stored, meant = fp8_blocks(weight, 128)
    scales = stored.pop("weight_scale_inv")
    return stored | {"weight_scale": scales[:, None, :, None]}, meant


def modelopt_mixed(weight):
    """Even layers that are multiplied as one differ, and some are excluded."""
    choice = int(torch.randint(3, ()))
    if choice == 2:
        return {"weight": weight.bfloat16()}, weight
    stored, meant = (modelopt_nvfp4, fp8_whole)[choice](weight)
    return stored | {"k_scale": torch.tensor(0.1)}, meant


def compressed(layout, **weights):
    def pack(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme = QuantizationScheme(targets=["Linear"], weights=weights)
        groups = weight.unflatten(1, (-1, weights.get("group_size", weight.shape[1])))
        whole = generate_gparam(weight.min(), weight.max()) if "nvfp4" in layout else None
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, whole)
        compressor = BaseCompressor.get_value_from_registry(layout)
        given = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        given |= {} if whole is None else {"weight_global_scale": whole}
        stored = compressor.compress(given, scheme)
        if whole is None:
            return stored, compressor.decompress(stored, scheme)["weight"].float()
        # It rounds to bfloat16, which changes nothing until the global scale is applied.
        unscaled = stored | {"weight_global_scale": torch.ones(1)}
        return stored, compressor.decompress(unscaled, scheme)["weight"].float() / whole

    schemes = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": schemes}, pack


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
GROUPED = {"strategy": "group", "group_size": 32}
MX = GROUPED | {"type": "float", "scale_dtype": "torch.uint8"}
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4"}},
    "exclude_modules": ["lm_head", "model.layers.0.self_attn*"],
}
FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "gptq": (GPTQ, gptq(shuffle=None)),
    "gptq-one-group": (GPTQ | {"group_size": -1}, gptq(shuffle=None, group=999)),
    "gptq-act-order": (GPTQ | {"desc_act": True}, gptq(shuffle="shared")),
    "gptq-v2-own-orders": (GPTQ | {"checkpoint_format": "gptq_v2"}, gptq(shuffle="own", offset=0)),
    "fp8-blocks": ({"quant_method": "fp8", "weight_block_size": [48, 48]}, fp8_blocks),
    "fp8-whole": ({"quant_method": "fp8", "activation_scheme": "static"}, fp8_whole),
    "w4": compressed("pack-quantized", num_bits=4, **GROUPED),
    "w4-asymmetric": compressed("pack-quantized", num_bits=4, symmetric=False, **GROUPED),
    "w8-packed": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "w8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "w8-float": compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "nvfp4": compressed(
        "nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16
    ),
    "mxfp4": compressed("mxfp4-pack-quantized", num_bits=4, **MX),
    "mxfp8": compressed("mxfp8-quantized", num_bits=8, **MX),
    "modelopt-nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_nvfp4),
    "modelopt-fp8": ({"quant_algo": "FP8", "kv_cache_scheme": "FP8"}, fp8_whole),
    "modelopt-fp8-blocks": ({"quant_algo": "fp8_pb_wo"}, modelopt_fp8_blocks),
    "modelopt-mixed": (MIXED, modelopt_mixed),
}


def save_gpt_oss_blocks(folder):
    """Gives its experts MXFP4 codes, as OpenAI stores them. Returns the same in float32."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    twin, meanings = shutil.copytree(folder, folder.with_name(f"{folder.name}-floats")), {}
    draw = partial(torch.randint, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))

    def pack_experts(tensors):
        for name in [
            n for n in tensors if n.endswith(("experts.gate_up_proj", "experts.down_proj"))
        ]:
            count, inputs, outputs = tensors.pop(name).shape
            blocks = tensors[f"{name}_blocks"] = draw(256, (count, outputs, inputs // 32, 16))
            scales = tensors[f"{name}_scales"] = draw(121, 125, blocks.shape[:-1])
            meanings[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_tensors(folder, pack_experts)
    assert meanings
    edit_tensors(twin, lambda tensors: tensors.update(meanings))
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return twin


def save_packed(folder, format, chosen=r"\.layers\.(?!.*\.gate\.weight$)"):
    """Pack the matrices in `folder` whose names match. Returns the same model in float32."""
    config, pack = FORMATS[format]
    twin, meanings = shutil.copytree(folder, folder.with_name(f"{folder.name}-floats")), {}

    def pack_layers(tensors):
        for name in [n for n in tensors if re.search(chosen, n)]:
            if tensors[name].ndim == 2:
                stored, meanings[name] = pack(tensors.pop(name).float())
                for suffix, tensor in stored.items():
                    tensors.setdefault(name.removesuffix("weight") + suffix, tensor)

    with torch.random.fork_rng():
        torch.manual_seed(0)
        edit_tensors(folder, pack_layers)
    edit_tensors(twin, lambda tensors: tensors.update(meanings))
    edit_config(folder, quantization_config=config)
    return twin
