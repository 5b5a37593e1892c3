"""Sixteen floats as one value in a numba kernel, for loops that its compiler would not vectorize.

LLVM maps them to whatever registers the processor has. Places count elements from an array's start.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from lmexp.kernels.jit import intrinsic

LANES = 16
FLOATS, WORDS, BYTES = (
    ir.VectorType(each, LANES) for each in (ir.FloatType(), ir.IntType(32), ir.IntType(8))
)


class _Lanes(types.Type):
    pass


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


lanes = _Lanes("lanes")
pair = types.UniTuple(lanes, 2)


def _at(context: Any, builder: Any, signature: Any, arguments: Any, kind: ir.Type) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), kind.as_pointer())


@intrinsic
def spread(typing: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(FLOATS(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, WORDS(None))

    return lanes(types.float32), build


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.fmul(arguments[0], arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return lanes(lanes, lanes, lanes), build


@intrinsic
def load_nibbles(typing: Any, array: Any, place: Any) -> Any:
    """The low and the high halves of 16 bytes, as 0…15."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = builder.zext(builder.load(_at(context, builder, signature, arguments, BYTES), align=1), WORDS)
        halves = builder.and_(words, WORDS(15)), builder.lshr(words, WORDS(4))
        return context.make_tuple(builder, pair, [builder.sitofp(half, FLOATS) for half in halves])

    return pair(array, types.intp), build


@intrinsic
def load_bf16_pairs(typing: Any, array: Any, place: Any) -> Any:
    """The first and the second bf16 of 16 uint32s."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = builder.load(_at(context, builder, signature, arguments, WORDS), align=4)
        halves = builder.shl(words, WORDS(16)), builder.and_(words, WORDS(0xFFFF0000))
        return context.make_tuple(builder, pair, [builder.bitcast(half, FLOATS) for half in halves])

    return pair(array, types.intp), build


@intrinsic
def store(typing: Any, array: Any, place: Any, values: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _at(context, builder, signature, arguments, FLOATS), align=4)

    return types.void(array, types.intp, lanes), build


@intrinsic
def prefetch(typing: Any, array: Any, place: Any) -> Any:
    """Ask for a cache line early. A place past the array's end does no harm."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line, word = _at(context, builder, signature, arguments, ir.IntType(8)), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [line.type, word, word, word])
        call = builder.module.declare_intrinsic("llvm.prefetch", [line.type], kind)
        builder.call(call, [line, word(0), word(3), word(1)])  # for reading, into every level, as data

    return types.void(array, types.intp), build
