"""Some tools describe their quantization in a file beside config.json."""

import json
import shutil

import pytest

import triolet
from tests.support.checkpoints import save_tiny
from tests.support.families import edit_config
from tests.support.oracle import assert_matches_reference, load_reference, random_prompts
from tests.support.packed import MIXED, save_packed
from triolet.model.checkpoint.config import read_config
from triolet.model.quantization.formats import read_format

MODELOPT, GPTQ, AWQ = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
NVFP4 = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}}
FILES = {
    "modelopt-nvfp4": (MODELOPT, NVFP4),
    "modelopt-mixed": (MODELOPT, {"producer": {"name": "modelopt"}, "quantization": MIXED}),
    "gptq-act-order": (GPTQ, {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}),
    "awq": (AWQ, {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}),
}


def format_of(folder, files):
    for name, content in ({"config.json": {}} | files).items():
        (folder / name).write_text(json.dumps(content))
    return read_format(read_config(folder).get("quantization_config"))


@pytest.mark.parametrize("format", FILES)
async def test_a_format_that_only_its_own_file_describes(format, tmp_path):
    reference = load_reference(save_packed(folder := save_tiny(tmp_path / "model"), format))
    edit_config(folder, "quantization_config")
    name, content = FILES[format]
    (folder / name).write_text(json.dumps(content), "utf-8-sig")
    async with triolet.open_engine(folder) as engine:
        await assert_matches_reference(engine, reference, random_prompts([9]), 2)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, ("modelopt", 4)),
        ({"config_groups": {}}, ("modelopt", 4)),
        ({"quant_method": "modelopt"}, ("modelopt", 4)),
        ({"quant_algo": "FP8"}, ("modelopt", 8)),
        ({"quantization": {"quant_algo": "FP8"}}, ("modelopt", 8)),
        ({"quant_method": "fp8"}, ("fp8", 8)),
    ],
)
def test_config_json_decides_if_it_says_enough(given, expected, tmp_path):
    format = format_of(tmp_path, {"config.json": {"quantization_config": given}, MODELOPT: NVFP4})
    assert (format.method, format.bits) == expected


def test_a_wrapper_may_keep_it_with_the_text_part(tmp_path):
    config = {"text_config": {"quantization_config": {"quant_method": "mxfp4"}}}
    assert format_of(tmp_path, {"config.json": config}).method == "mxfp4"


def test_a_file_that_was_left_beside_floats_is_ignored(tiny_model, tmp_path):
    assert format_of(shutil.copytree(tiny_model, tmp_path / "model"), {GPTQ: {"bits": 3}}) is None


@pytest.mark.parametrize(("size", "group"), [(64.0, 64), (-1, None)])
def test_sizes_as_they_may_be_spelled(size, group, tmp_path):
    format = format_of(tmp_path, {GPTQ: {"bits": 4.0, "group_size": size}})
    assert repr((format.bits, format.group)) == repr((4, group))


@pytest.mark.parametrize("size", ["128", float("nan"), float("inf"), 0.5, True])
def test_a_size_that_is_no_whole_number(size, tmp_path):
    with pytest.raises(triolet.LoadError, match=f"{AWQ} is not valid: group_size must be a whole"):
        format_of(tmp_path, {AWQ: {"w_bit": 4, "q_group_size": size}})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (GPTQ, {"bits": "4"}, f"bits '4' of {GPTQ} is not supported; Triolet reads 4"),
        (GPTQ, {"quant_method": "fp8", "weight_block_size": [128]}, "a list of two numbers"),
        (MODELOPT, {"quantization": {}}, f"{MODELOPT} has no quant_algo"),
        (MODELOPT, {"quantization": {"quant_algo": "NVFP4", "group_size": 32}}, "group_size 32"),
        (
            MODELOPT,
            {"quantization": MIXED | {"quantized_layers": {"a": {"quant_algo": "INT4_AWQ"}}}},
            "quant_algo 'int4_awq' .* reads 'fp8', ",
        ),
    ],
)
def test_a_refusal_names_the_file_and_the_setting(name, content, cause, tmp_path):
    with pytest.raises(triolet.LoadError, match=cause):
        format_of(tmp_path, {name: content})
