"""A vector of 16 float32 for kernels. LLVM splits it to suit narrower registers.

Nothing here is reassociated or contracted, so a result depends on neither the processor nor on
where in a batch its row stands.
"""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from triolet.kernels.cpu.compiling import inline
from triolet.kernels.cpu.native import F32, I32, I64, call, primitive

LANES = 16
Vector: TypeAlias = Any

_FLOATS, _INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_IOTA = _INTS(list(range(LANES)))


class Floats(types.Type):  # type: ignore[misc]
    pass


floats = Floats("floats16")
register_model(Floats)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def spread(builder: Any, value: Any, lanes: int = LANES) -> Any:
    """IR: a scalar in every lane."""
    one = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(one, one, ir.VectorType(I32, lanes)(None))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


def _vector(builder: Any, value: Any) -> Any:
    if value.type == _FLOATS:
        return value
    if isinstance(value.type, ir.IntType):
        value = builder.sitofp(value, F32)
    return spread(builder, value if value.type == F32 else builder.fptrunc(value, F32))


def _lanewise(name: str, emit: Any) -> Any:
    """A function of vectors, any of which may be given as a scalar."""

    def typer(*_: Any) -> Any:
        return floats, lambda builder, *values: emit(
            builder, *(_vector(builder, v) for v in values)
        )

    typer.__name__ = name
    return primitive(typer)


def _define_operator(symbols: tuple[Any, ...], instruction: str) -> None:
    apply = _lanewise(instruction, lambda builder, a, b: getattr(builder, instruction)(a, b))

    def choose(a: Any, b: Any) -> Any:
        return (lambda a, b: apply(a, b)) if floats in (a, b) else None

    choose.__annotations__ = {}  # Numba compares this signature with the lambda's
    for symbol in symbols:
        overload(symbol, jit_options={"forceinline": True})(choose)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv, operator.itruediv), "fdiv")


def _emit_larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_power_of_two(builder: Any, exponent: Any) -> Any:
    biased = builder.add(builder.fptosi(exponent, _INTS), _INTS([127] * LANES))
    return builder.bitcast(builder.shl(biased, _INTS([23] * LANES)), _FLOATS)


def _emit_fp8_codes(builder: Any, x: Any) -> Any:
    """The byte of the nearest E4M3 number, read as signed. `x` is within its range."""
    size = call(builder, "llvm.fabs.v16f32", _FLOATS, x)
    # Adding 2^20 times a number's power of two rounds it to three bits, and leaves them lowest.
    floored = builder.bitcast(_emit_larger(builder, size, _FLOATS([2.0**-6] * LANES)), _INTS)
    exponent = builder.lshr(floored, _INTS([23] * LANES))
    offset = builder.shl(builder.add(exponent, _INTS([20] * LANES)), _INTS([23] * LANES))
    moved = builder.bitcast(builder.fadd(size, builder.bitcast(offset, _FLOATS)), _INTS)
    binade = builder.shl(builder.sub(exponent, _INTS([127 - 6] * LANES)), _INTS([3] * LANES))
    code = builder.add(builder.sub(moved, offset), binade)
    is_negative = builder.fcmp_ordered("<", x, _FLOATS(None))
    signed = builder.select(is_negative, builder.sub(code, _INTS([128] * LANES)), code)
    return builder.sitofp(signed, _FLOATS)


fp8_codes = _lanewise("fp8_codes", _emit_fp8_codes)
splat = _lanewise("splat", lambda _, value: value)
fma = _lanewise("fma", emit_fma)
larger = _lanewise("larger", _emit_larger)  # the second, if either is NaN
smaller = _lanewise("smaller", lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
absolute = _lanewise("absolute", lambda b, x: call(b, "llvm.fabs.v16f32", _FLOATS, x))
rounded = _lanewise("rounded", lambda b, x: call(b, "llvm.rint.v16f32", _FLOATS, x))
# if_less(a, b, yes, no)
if_less = _lanewise(
    "if_less", lambda b, x, y, yes, no: b.select(b.fcmp_ordered("<", x, y), yes, no)
)
_power_of_two = _lanewise("power_of_two", _emit_power_of_two)


def _reduction(name: str, combine: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        for distance in (8, 4, 2, 1):
            partners = _INTS([lane ^ distance for lane in range(LANES)])
            vector = combine(builder, vector, builder.shuffle_vector(vector, vector, partners))
        return builder.extract_element(vector, I32(0))

    def typer(_: Any) -> Any:
        return types.float32, emit

    typer.__name__ = name
    return primitive(typer)


total = _reduction("total", lambda builder, a, b: builder.fadd(a, b))
largest = _reduction("largest", _emit_larger)


def _lanes_between(builder: Any, low: Any, high: Any) -> Any:
    low, high = (spread(builder, builder.trunc(bound, I32)) for bound in (low, high))
    return builder.and_(
        builder.icmp_signed(">=", _IOTA, low), builder.icmp_signed("<", _IOTA, high)
    )


@primitive
def keep_lanes(vector: Any, low: Any, high: Any, fill: Any) -> Any:
    """`fill` outside lanes `low` up to `high`."""

    def emit(builder: Any, vector: Any, low: Any, high: Any, fill: Any) -> Any:
        return builder.select(_lanes_between(builder, low, high), vector, _vector(builder, fill))

    return floats, emit


@primitive
def keep_bits(vector: Any, bits: Any, fill: Any) -> Any:
    """`fill` in each lane whose bit is clear."""

    def emit(builder: Any, vector: Any, bits: Any, fill: Any) -> Any:
        each = _INTS([1 << lane for lane in range(LANES)])
        own = builder.and_(spread(builder, builder.trunc(bits, I32)), each)
        return builder.select(builder.icmp_signed("==", own, each), vector, _vector(builder, fill))

    return floats, emit


def _vector_at(builder: Any, base: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(base, [index]), kind.as_pointer())


@primitive
def load(base: Any, index: Any) -> Any:
    """Through a uint16 pointer this loads float16."""

    def emit(builder: Any, address: Any, index: Any) -> Any:
        if base.dtype != types.uint16:
            return builder.load(_vector_at(builder, address, index, _FLOATS), align=4)
        halves = builder.load(_vector_at(builder, address, index, _HALVES), align=2)
        return builder.fpext(halves, _FLOATS)

    return floats, emit


@primitive
def store(base: Any, index: Any, vector: Any) -> Any:
    """Through a uint16 pointer this stores float16, and through a signed one whole numbers."""
    element = base.dtype

    def emit(builder: Any, base: Any, index: Any, vector: Any) -> None:
        if element == types.uint16:
            vector = builder.fptrunc(vector, _HALVES)
        elif element in (types.int8, types.int16):
            narrow = ir.VectorType(ir.IntType(element.bitwidth), LANES)
            vector = builder.trunc(builder.fptosi(vector, _INTS), narrow)
        builder.store(vector, _vector_at(builder, base, index, vector.type), align=1)

    return types.void, emit


@primitive
def load_before(base: Any, index: Any, end: Any, fill: Any) -> Any:
    """Reads nothing at or past `end`; those lanes get `fill`."""

    def emit(builder: Any, base: Any, index: Any, end: Any, fill: Any) -> Any:
        result, count = cgutils.alloca_once(builder, _FLOATS), builder.sub(end, index)
        source = _vector_at(builder, base, index, _FLOATS)
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), True) as (whole, part):
            with whole:
                builder.store(builder.load(source, align=4), result)
            with part:
                mask = _lanes_between(builder, I64(0), count)
                arguments = source, I32(4), mask, _vector(builder, fill)
                builder.store(
                    call(builder, "llvm.masked.load.v16f32.p0", _FLOATS, *arguments), result
                )
        return builder.load(result)

    return floats, emit


@primitive
def store_before(base: Any, index: Any, end: Any, vector: Any) -> Any:
    """Writes no float at or past `end`."""

    def emit(builder: Any, base: Any, index: Any, end: Any, vector: Any) -> None:
        count, target = builder.sub(end, index), _vector_at(builder, base, index, _FLOATS)
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), True) as (whole, part):
            with whole:
                builder.store(vector, target, align=4)
            with part:
                arguments = vector, target, I32(4), _lanes_between(builder, I64(0), count)
                call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), *arguments)

    return types.void, emit


@inline
def exp(x: Vector) -> Vector:
    """Within 3e-7, relatively. Exactly 1 at 0, and 0 below -87; it levels off above 88."""
    bounded = smaller(88.0, larger(-87.0, x))
    twos = rounded(larger(bounded, -87.0) * 1.4426950408889634)  # a number even if x is NaN
    # ln 2 in two parts, the first short enough that its product is exact.
    rest = fma(twos, 2.1219444005469057e-4, fma(twos, -0.693359375, bounded))
    series = fma(fma(fma(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    series = fma(fma(fma(series, rest, 0.5), rest, 1.0), rest, 1.0)
    return if_less(x, -87.0, 0.0, series * _power_of_two(twos))


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (exp(0.0 - x) + 1.0)


@inline
def soft_capped(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)"""
    return cap - (splat(cap) * 2.0) / (exp(x * 2.0 / cap) + 1.0)


@inline
def normal_cdf(x: Vector) -> Vector:
    """Within 3e-7, by formula 26.2.17 of Abramowitz and Stegun's handbook."""
    t = 1.0 / fma(absolute(x), 0.2316419, 1.0)
    series = fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937)
    series = fma(fma(series, t, -0.356563782), t, 0.319381530)
    # Past 11 the tail is nothing beside x, and its products would be slow denormals.
    tail = series * t * exp(larger(-60.0, fma(x * x, -0.5, -0.9189385332046727)))
    return if_less(x, 0.0, tail, 1.0 - tail)
