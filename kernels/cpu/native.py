"""Pointers, atomics and calls for kernels: what C has and Numba lacks."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from triolet.kernels.cpu.target import TARGET

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()


def primitive(typer: Callable[..., tuple[Any, Callable[..., Any]]]) -> Any:
    """Define a kernel-only function in LLVM IR.

    `typer` takes the arguments' Numba types and returns the result's type and
    `emit(builder, *values)`. Integer arguments reach `emit` as int64.
    """

    def define(_: Any, *given: Any) -> Any:
        result_type, emit = typer(*given)

        def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            values = [
                context.cast(builder, value, kind, types.int64)
                if isinstance(kind, types.Integer)
                else value
                for value, kind in zip(cgutils.unpack_tuple(builder, packed[0]), given, strict=True)
            ]
            result = emit(builder, *values)
            return context.get_dummy_value() if result_type is types.void else result

        return result_type(types.StarArgTuple.from_types(given)), generate

    define.__name__ = typer.__name__
    return intrinsic(prefer_literal=True)(define)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic or a function of the C library."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def at(builder: Any, address: Any, kind: Any, offset: Any = 0) -> Any:
    """A pointer to the `kind` that lies `offset` bytes past an integer address."""
    base = builder.inttoptr(address, I8.as_pointer())
    moved = builder.gep(base, [I64(offset) if isinstance(offset, int) else offset])
    return builder.bitcast(moved, kind.as_pointer())


def emit_prefetch(builder: Any, pointer: Any) -> None:
    # For reading, into the second-level cache, which can have more lines on their way than L1.
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


@primitive
def pointer(address: Any, element: Any) -> Any:
    """`pointer(address, np.float32)`"""
    kind = element.instance_type
    is_float = isinstance(kind, types.Float)
    lowered = F32 if is_float else ir.IntType(kind.bitwidth)
    return types.CPointer(kind), lambda builder, address, _: at(builder, address, lowered)


@primitive
def address_of(base: Any, index: Any) -> Any:
    return types.int64, lambda b, base, index: b.ptrtoint(b.gep(base, [index]), I64)


@primitive
def shifted(base: Any, index: Any) -> Any:
    return base, lambda builder, base, index: builder.gep(base, [index])


@primitive
def prefetch(base: Any, index: Any) -> Any:
    return types.void, lambda builder, base, index: emit_prefetch(
        builder, builder.gep(base, [index])
    )


@primitive
def as_float(bits: Any) -> Any:
    """The float32 whose bits are an integer's low 32."""
    return types.float32, lambda builder, bits: builder.bitcast(builder.trunc(bits, I32), F32)


@primitive
def half_to_float(bits: Any) -> Any:
    def emit(builder: Any, bits: Any) -> Any:
        return builder.fpext(builder.bitcast(builder.trunc(bits, I16), ir.HalfType()), F32)

    return types.float32, emit


@primitive
def atomic_load(words: Any, index: Any) -> Any:
    return types.int64, lambda b, words, index: b.load_atomic(b.gep(words, [index]), "acquire", 8)


@primitive
def atomic_store(words: Any, index: Any, value: Any) -> Any:
    def emit(builder: Any, words: Any, index: Any, value: Any) -> None:
        builder.store_atomic(value, builder.gep(words, [index]), "release", 8)

    return types.void, emit


@primitive
def atomic_add(words: Any, index: Any, value: Any) -> Any:
    """Returns the old value."""

    def emit(builder: Any, words: Any, index: Any, value: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(words, [index]), value, "acq_rel")

    return types.int64, emit


@primitive
def compare_and_swap(words: Any, index: Any, old: Any, new: Any) -> Any:
    def emit(builder: Any, words: Any, index: Any, old: Any, new: Any) -> Any:
        outcome = builder.cmpxchg(builder.gep(words, [index]), old, new, "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean, emit


@primitive
def run_task(function: Any, arguments: Any, index: Any, scratch: Any) -> Any:
    def emit(builder: Any, function: Any, *values: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(function, signature.as_pointer()), values)

    return types.void, emit


@primitive
def relax(_: Any) -> Any:
    """Tell the processor that this is a spin loop."""

    def emit(builder: Any, _: Any) -> None:
        if "sse2" in TARGET.features:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void, emit


def _set_float_mode(builder: Any, mode: Any) -> None:
    word = cgutils.alloca_once_value(builder, mode)
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), word)


@primitive
def flush_denormals(_: Any) -> Any:
    """Have this thread take denormals as zero, since each can cost an x86 a hundred cycles.

    Returns what `restore_denormals` takes.
    """

    def emit(builder: Any, _: Any) -> Any:
        word = cgutils.alloca_once_value(builder, I32(0))
        if "sse2" in TARGET.features:
            call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), word)
            _set_float_mode(builder, builder.or_(builder.load(word), I32(0x8040)))  # FTZ and DAZ
        return builder.load(word)

    return types.int32, emit


@primitive
def restore_denormals(_: Any) -> Any:
    def emit(builder: Any, mode: Any) -> None:
        if "sse2" in TARGET.features:
            _set_float_mode(builder, builder.trunc(mode, I32))

    return types.void, emit


sched_yield = types.ExternalFunction("sched_yield", types.int32())
usleep = types.ExternalFunction("usleep", types.int32(types.uint32))
read = types.ExternalFunction("read", types.int64(types.int32, types.int64, types.int64))
write = types.ExternalFunction("write", types.int64(types.int32, types.int64, types.int64))
