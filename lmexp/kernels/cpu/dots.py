"""Dot products of 4-bit weights with 8-bit inputs, in each processor's own instructions.

The weights are 32 columns of 16 bytes, `stride` apart. Byte i holds a nibble of two rows, whose products go to
lane i of the two results.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from lmexp.kernels.cpu.jit import intrinsic
from lmexp.kernels.cpu.simd import BYTE, LANES, WORD, WORDS, broadcast, column_pair, load, words

BLOCK = 32  # columns
COLUMN, QUADS = ir.VectorType(BYTE, LANES), ir.VectorType(BYTE, 4 * LANES)
SHORTS = ir.VectorType(ir.IntType(16), LANES)


@intrinsic
def load_block(typing: Any, weights: Any, stride: Any) -> Any:
    """Apart from `block_dots`, so that a loop over tokens unpacks the block once and keeps it in registers."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_tuple(builder, signature.return_type, build_loads(builder, *arguments))

    return types.UniTuple(column_pair, BLOCK // 2)(types.int64, types.int64), build


@intrinsic
def block_dots(typing: Any, block: Any, inputs: Any, start: Any) -> Any:
    """Of the low nibbles, and of the high ones. Each begins at `start`, and must end within 16 bits."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        triple, _, features = context.codegen().magic_tuple()
        pairs = [builder.extract_value(arguments[0], index) for index in range(BLOCK // 2)]
        dots = build_dots(builder, triple, features.split(","), pairs, *arguments[1:])
        return context.make_tuple(builder, signature.return_type, dots)

    return types.UniTuple(words, 2)(block, types.int64, types.int32), build


def build_loads(builder: Any, weights: Any, stride: Any) -> list[Any]:
    """The columns, in pairs."""
    addresses = [builder.add(weights, builder.mul(stride, stride.type(index))) for index in range(BLOCK)]
    columns = [load(builder, address, COLUMN) for address in addresses]
    return [_joined(builder, columns[first : first + 2]) for first in range(0, BLOCK, 2)]


def build_dots(
    builder: Any, triple: str, features: list[str], pairs: list[Any], inputs: Any, start: Any
) -> list[Any]:
    """With VNNI's vpdpbusd, ARM's sdot or AVX2's vpmaddubsw, or else with plain products."""
    fours = []  # of columns, as two pairs, and their inputs in one word
    for first in range(0, BLOCK, 4):
        four_inputs = load(builder, builder.add(inputs, inputs.type(first)), WORD)
        fours.append((pairs[first // 2], pairs[first // 2 + 1], four_inputs))

    if "+avx512vnni" in features:
        add_dots = _add_with_wide_vnni
    elif "+avxvnni" in features:
        add_dots = _add_with_vnni
    elif "+dotprod" in features or triple.startswith("arm64-apple"):
        add_dots = _add_with_sdot
    elif "+avx2" in features:
        return _dots_in_16_bits(builder, fours, start)
    else:
        add_dots = _add_plainly
    totals = [broadcast(builder, start)] * 2
    for ab, cd, four_inputs in fours:
        quads = _pick(
            builder, ab, cd, (LANES * column + lane for lane in range(LANES) for column in range(4))
        )
        repeated = builder.bitcast(broadcast(builder, four_inputs), QUADS)
        totals = [
            add_dots(builder, *pair, repeated) for pair in zip(totals, _nibbles(builder, quads), strict=True)
        ]
    return totals


def _add_with_wide_vnni(builder: Any, totals: Any, nibbles: Any, inputs: Any) -> Any:
    operands = totals, builder.bitcast(nibbles, WORDS), builder.bitcast(inputs, WORDS)
    return _call(builder, "llvm.x86.avx512.vpdpbusd.512", WORDS, *operands)


def _add_with_vnni(builder: Any, totals: Any, nibbles: Any, inputs: Any) -> Any:
    operands = totals, builder.bitcast(nibbles, WORDS), builder.bitcast(inputs, WORDS)
    return _call_on_parts(builder, "llvm.x86.avx512.vpdpbusd.256", 2, operands)


def _add_with_sdot(builder: Any, totals: Any, nibbles: Any, inputs: Any) -> Any:
    return _call_on_parts(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, (totals, nibbles, inputs))


def _add_plainly(builder: Any, totals: Any, nibbles: Any, inputs: Any) -> Any:
    wide = ir.VectorType(WORD, QUADS.count)
    products = builder.mul(builder.zext(nibbles, wide), builder.sext(inputs, wide))
    for column in range(4):
        totals = builder.add(totals, _pick(builder, products, products, range(column, QUADS.count, 4)))
    return totals


def _dots_in_16_bits(builder: Any, fours: list[tuple[Any, Any, Any]], start: Any) -> list[Any]:
    """AVX2 shuffles quickly only within each half of a register. So one half takes the columns a and c, the other
    b and d, and they meet at the end. A sum may wrap around on the way there.
    """
    sums = [[SHORTS(0), SHORTS(0)], [SHORTS(0), SHORTS(0)]]  # of the low and high nibbles, lanes 0…7 and 8…15
    for ab, cd, four_inputs in fours:
        repeated = builder.bitcast(broadcast(builder, four_inputs), QUADS)
        inputs = _pick(builder, repeated, repeated, [0, 2] * 8 + [17, 19] * 8)
        for part, lanes in enumerate([range(8), range(8, 16)]):
            places = (half + lane + other for half in (0, 16) for lane in lanes for other in (0, 32))
            for own, nibbles in zip(sums, _nibbles(builder, _pick(builder, ab, cd, places)), strict=True):
                own[part] = builder.add(
                    own[part], _call(builder, "llvm.x86.avx2.pmadd.ub.sw", SHORTS, nibbles, inputs)
                )
    totals, first = [], broadcast(builder, builder.trunc(start, SHORTS.element))
    for early, late in sums:
        ac, bd = (
            _pick(builder, early, late, [*range(half, half + 8), *range(half + 16, half + 24)])
            for half in (0, 8)
        )
        totals.append(builder.sext(builder.add(builder.add(ac, bd), first), WORDS))
    return totals


def _nibbles(builder: Any, packed: Any) -> tuple[Any, Any]:
    return builder.and_(packed, packed.type(15)), builder.lshr(packed, packed.type(4))


def _pick(builder: Any, first: Any, second: Any, places: Iterable[int]) -> Any:
    """The elements at `places` of the two vectors, end to end."""
    indices = list(places)
    return builder.shuffle_vector(first, second, ir.VectorType(WORD, len(indices))(indices))


def _joined(builder: Any, parts: Sequence[Any]) -> Any:
    if len(parts) > 2:
        parts = [_joined(builder, parts[: len(parts) // 2]), _joined(builder, parts[len(parts) // 2 :])]
    return _pick(builder, parts[0], parts[1], range(2 * parts[0].type.count))


def _call(builder: Any, name: str, result: ir.Type, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in operands])
    return builder.call(builder.module.declare_intrinsic(name, (), kind), operands)


def _call_on_parts(builder: Any, name: str, parts: int, operands: Sequence[Any]) -> Any:
    """For an instruction whose registers hold that part of a vector. Its result is like its first operand."""
    results = []
    for part in range(parts):
        sizes = [each.type.count // parts for each in operands]
        given = [
            _pick(builder, each, each, range(part * size, (part + 1) * size))
            for each, size in zip(operands, sizes, strict=True)
        ]
        results.append(_call(builder, name, given[0].type, *given))
    return _joined(builder, results)
