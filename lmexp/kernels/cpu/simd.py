"""SIMD vectors as single values in a numba kernel, for the loops that its compiler would not vectorize.

A vector has 16 SIMD lanes of 32 bits. LLVM maps it to whatever registers the processor has.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from lmexp.kernels.cpu.jit import intrinsic

LANES = 16
BYTE, WORD = ir.IntType(8), ir.IntType(32)
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(WORD, LANES)
EXP2_SERIES = [math.log(2) ** power / math.factorial(power) for power in range(7)]


class _Vector(types.Type):
    def __init__(self, kind: ir.VectorType) -> None:
        super().__init__(str(kind))
        self.kind = kind


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, vector.kind)


floats, words = _Vector(FLOATS), _Vector(WORDS)
column_pair = _Vector(ir.VectorType(BYTE, 2 * LANES))


def load(builder: Any, address: Any, kind: ir.Type) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1, typ=kind)


def broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, WORD(0))
    return builder.shuffle_vector(first, first, WORDS(None))


@intrinsic
def spread(typing: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return broadcast(builder, arguments[0])

    return floats(types.float32), build


@intrinsic
def to_floats(typing: Any, values: Any) -> Any:
    return floats(words), lambda context, builder, signature, arguments: builder.sitofp(arguments[0], FLOATS)


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.fmul(arguments[0], arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return floats(floats, floats, floats), build


@intrinsic
def load_bf16_pairs(typing: Any, address: Any) -> Any:
    """The first and the second bf16 of each lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        both = load(builder, arguments[0], WORDS)
        halves = builder.shl(both, WORDS(16)), builder.and_(both, WORDS(0xFFFF0000))
        return context.make_tuple(
            builder, signature.return_type, [builder.bitcast(x, FLOATS) for x in halves]
        )

    return types.UniTuple(floats, 2)(types.int64), build


@intrinsic
def multiply(typing: Any, a: Any, b: Any) -> Any:
    return floats(floats, floats), lambda context, builder, signature, arguments: builder.fmul(*arguments)


@intrinsic
def add(typing: Any, a: Any, b: Any) -> Any:
    return floats(floats, floats), lambda context, builder, signature, arguments: builder.fadd(*arguments)


@intrinsic
def subtract(typing: Any, a: Any, b: Any) -> Any:
    return floats(floats, floats), lambda context, builder, signature, arguments: builder.fsub(*arguments)


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return floats(floats, floats), build


@intrinsic
def exp2(typing: Any, values: Any) -> Any:
    """2^x to within 2e-7 of the result. It is 0 below 2^-60, whose products would soon be subnormal and slow."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        [x] = arguments
        kind = ir.FunctionType(FLOATS, [FLOATS])
        rint = cgutils.get_or_insert_function(builder.module, kind, f"llvm.rint.v{LANES}f32")
        whole = builder.call(rint, [x])
        fraction = builder.fsub(x, whole)
        # The low bits of this sum are the exponent field of 2^whole.
        exponent = builder.bitcast(builder.fadd(whole, FLOATS(1.5 * 2**23 + 127)), WORDS)
        power = builder.bitcast(builder.shl(exponent, WORDS(23)), FLOATS)
        series = FLOATS(EXP2_SERIES[-1])
        for coefficient in reversed(EXP2_SERIES[:-1]):
            product = builder.fmul(series, fraction, flags=["contract"])
            series = builder.fadd(product, FLOATS(coefficient), flags=["contract"])
        is_negligible = builder.fcmp_ordered("<", x, FLOATS(-60.0))
        return builder.select(is_negligible, FLOATS(0.0), builder.fmul(series, power))

    return floats(floats), build


@intrinsic
def load_floats(typing: Any, address: Any) -> Any:
    return floats(types.int64), lambda context, builder, signature, arguments: load(
        builder, arguments[0], FLOATS
    )


@intrinsic
def store(typing: Any, address: Any, values: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[1], builder.inttoptr(arguments[0], FLOATS.as_pointer()), align=4)

    return types.void(types.int64, floats), build


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Ask for a cache line early. An address that is not in use does no harm."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = builder.inttoptr(arguments[0], BYTE.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [line.type, WORD, WORD, WORD])
        call = builder.module.declare_intrinsic("llvm.prefetch", [line.type], kind)
        builder.call(call, [line, WORD(0), WORD(3), WORD(1)])  # for reading, into every level, as data

    return types.void(types.int64), build
