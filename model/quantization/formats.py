"""Reads `quantization_config`, and refuses by name what the loader could not honour."""

from typing import Any, Literal, get_args

import attrs

from triolet.model.errors import LoadError, one_line

Method = Literal["awq", "gptq", "fp8", "mxfp4", "modelopt", "compressed-tensors"]


@attrs.frozen(kw_only=True)
class QuantizationFormat:
    """Which layers are quantized, and in how many groups, is read from their tensors."""

    method: Method
    bits: int  # the most that a layer has
    group: int | None = None  # inputs that share a scale
    block_outputs: int | None = None  # and outputs, where scales are for blocks
    zero_offset: int = 0  # what a stored zero point is too low by
    quantizes_activations: bool = False
    fp8_inputs: bool = False  # it was made to have the inputs of every FP8 layer rounded to FP8
    has_fp4: bool = False  # some layers may be NVFP4 or MXFP4


class _Unsupported(Exception):
    """Its arguments are a setting's name, its value, and any values that are supported."""


def read_format(given: Any, file: str = "config.json") -> QuantizationFormat | None:
    if not given:
        return None
    where = f"quantization_config in {file}" if file == "config.json" else file
    try:
        return _read(given)
    except _Unsupported as error:
        name, value, *allowed = error.args
        cause = f"the {name} {value!r:.80} of {where} is not supported"
        known = ", ".join(repr(each) for each in allowed if each not in (None, {}))
        raise LoadError(f"{cause}; Triolet reads {known}" if known else cause) from None
    except KeyError as error:
        raise LoadError(f"{where} has no {error.args[0]}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise LoadError(f"{where} is not valid: {one_line(error)}") from error


def _setting(given: dict[str, Any], name: str, *allowed: Any) -> Any:
    """The first of `allowed` is the default."""
    value = allowed[0] if given.get(name) is None else given[name]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise _Unsupported(name, value, *allowed)
    return allowed[allowed.index(value)]  # 4 for 4.0


def _size(name: str, value: Any) -> int | None:
    """None for a whole row or column, which GPTQ spells -1."""
    if value is None:
        return None
    if type(value) not in (int, float) or not float(value).is_integer():
        raise ValueError(f"{name} must be a whole number, not {value!r:.80}")
    return int(value) if value > 0 else None


def _group_size(given: dict[str, Any], default: int | None = None) -> int | None:
    return _size("group_size", given.get("group_size", default))


def _block(given: dict[str, Any], name: str, *default: int | None) -> tuple[int | None, int | None]:
    """The outputs and inputs that share a scale."""
    sizes = given.get(name) or default
    if not isinstance(sizes, list | tuple) or len(sizes) != 2:
        raise ValueError(f"{name} must be a list of two numbers, not {sizes!r:.80}")
    return _size(name, sizes[0]), _size(name, sizes[1])


def _read(given: dict[str, Any]) -> QuantizationFormat:
    if "quant_algo" in given:  # whatever its quant_method, which may be missing
        return _modelopt(given)
    if "quantization" in given and given.get("quant_method") is None:  # ModelOpt's file, pasted in
        return _modelopt(given["quantization"])
    match given["quant_method"]:
        case "awq":
            _setting(given, "version", "gemm")
            _setting(given, "format", "gemm")
            _setting(given, "zero_point", True)
            group = _group_size(given, 128)
            return QuantizationFormat(method="awq", bits=_setting(given, "bits", 4), group=group)
        case "gptq":
            _setting(given, "is_marlin_format", False)
            _setting(given, "dynamic", {})
            _setting(given, "pack_dtype", "int32")
            layouts = [_setting(given, key, "gptq", "gptq_v2") for key in _GPTQ_LAYOUT_KEYS]
            return QuantizationFormat(
                method="gptq",
                bits=_setting(given, "bits", 4),
                group=_group_size(given, 128),
                zero_offset=0 if "gptq_v2" in layouts else 1,
            )
        case "fp8":
            _setting(given, "fmt", "e4m3", "float8_e4m3fn")
            outputs, group = _block(given, "weight_block_size", None, None)
            return QuantizationFormat(
                method="fp8",
                bits=8,
                group=group,
                block_outputs=outputs,
                quantizes_activations=True,
                fp8_inputs=True,
            )
        case "mxfp4":
            return QuantizationFormat(method="mxfp4", bits=4, group=32, has_fp4=True)
        case "modelopt":
            return _modelopt(given.get("quantization", given))
        case "compressed-tensors":
            return _compressed_tensors(given)
    raise _Unsupported("quant_method", given["quant_method"], *get_args(Method))


_GPTQ_LAYOUT_KEYS = ("checkpoint_format", "format")
_INTEGER_AND_FP8_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_FP4_LAYOUTS = {"nvfp4-pack-quantized": 16, "mxfp4-pack-quantized": 32}  # each with its group
_LAYOUTS = (*_INTEGER_AND_FP8_LAYOUTS, "mxfp8-quantized", *_FP4_LAYOUTS)

_NVFP4 = {"nvfp4", "w4a16_nvfp4"}
_FP8_WITH_INPUTS = {"fp8", "fp8_per_channel_per_token"}
_FP8_WITHOUT = {"fp8_pb_wo", "mxfp8"}


def _modelopt(given: dict[str, Any]) -> QuantizationFormat:
    """Its list of excluded modules says no more than that their tensors are floats."""
    layers = [given]
    if str(given["quant_algo"]).lower() == "mixed_precision":
        layers = list(given["quantized_layers"].values())
    known = sorted(_NVFP4 | _FP8_WITH_INPUTS | _FP8_WITHOUT)
    algorithms = set()
    for layer in layers:
        algorithms.add(algorithm := _setting(layer, "quant_algo", None, *known))
        if algorithm in _NVFP4:
            _setting(layer, "group_size", 16)
    outputs, group = _block(given, "weight_block_size", 128, 128)
    in_fp8 = algorithms - _NVFP4 - {None}
    return QuantizationFormat(
        method="modelopt",
        bits=8 if in_fp8 else 4 if algorithms & _NVFP4 else 16,
        group=group,
        block_outputs=outputs,
        quantizes_activations=True,
        fp8_inputs=bool(in_fp8) and in_fp8 <= _FP8_WITH_INPUTS,
        has_fp4=bool(algorithms & _NVFP4),
    )


def _compressed_tensors(given: dict[str, Any]) -> QuantizationFormat:
    _setting(given, "format", *_LAYOUTS, "mixed-precision")
    _setting(given, "transform_config", {})
    _setting(given.get("sparsity_config") or {}, "format", "dense")
    schemes = list(given["config_groups"].values())
    bits, blocks, input_types, has_fp4 = 0, set(), set(), False
    for scheme in schemes:
        _setting(scheme, "format", *_LAYOUTS)
        weights = scheme.get("weights") or {}
        if (layout := scheme.get("format") or given.get("format")) in _FP4_LAYOUTS:
            fixed = {"type": "float", "num_bits": 4, "symmetric": True}
            for name, value in (fixed | {"group_size": _FP4_LAYOUTS[layout]}).items():
                _setting(weights, name, value)
            bits, has_fp4 = max(bits, 4), True
            continue
        _setting(weights, "strategy", "tensor", "channel", "group", "block")
        is_integer = _setting(weights, "type", "int", "float") == "int"
        own = _setting(weights, "num_bits", *((8, 4) if is_integer else (8,)))
        _setting(weights, "symmetric", *((True, False) if own == 4 else (True,)))
        bits = max(bits, own)
        if not is_integer:
            inputs = scheme.get("input_activations") or {}
            input_types.add((inputs.get("type"), inputs.get("num_bits")))
        blocks.add(_block(weights, "block_structure", None, _group_size(weights)))
    # Where the schemes differ, each layer's sizes follow from the shape of its scales.
    outputs, group = blocks.pop() if len(blocks) == 1 else (None, None)
    return QuantizationFormat(
        method="compressed-tensors",
        bits=bits,
        group=group,
        block_outputs=outputs,
        quantizes_activations=bool(given.get("kv_cache_scheme"))
        or any(scheme.get("input_activations") for scheme in schemes),
        fp8_inputs=input_types == {("float", 8)},
        has_fp4=has_fp4,
    )
