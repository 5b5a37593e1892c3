"""The CPU's matmuls against their closed forms, and int4's for each of torch's layouts and each instruction set."""

import ctypes

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from llvmlite import ir

from lmexp import Int4Linear
from lmexp.inference.fast_steps.cpu_step import CpuStep, _table
from lmexp.kernels.cpu import decode, simd
from lmexp.kernels.cpu.dots import build_dots, build_loads
from lmexp.kernels.packed import CpuTiles
from tests.samples import small_model


def packed(values, layout):
    """Tile by tile, and in a tile column by column."""
    tiles = (values + 8).to(torch.uint8).unflatten(0, (-1, layout.rows)).mT
    low, high = (tiles[..., 0::2], tiles[..., 1::2]) if layout.adjacent else tiles.chunk(2, dim=2)
    return (low | high << 4).contiguous().view(len(values), -1)


@pytest.mark.parametrize("layout", [CpuTiles(64, False), CpuTiles(32, False), CpuTiles(32, True)], ids=str)
@pytest.mark.parametrize(("group_size", "symmetric"), [(32, True), (128, False)])
@pytest.mark.parametrize("tokens", [3, 33])
def test_an_int4_layer_multiplies_its_grid_with_inputs_rounded_in_blocks(
    tokens, layout, group_size, symmetric
):
    layer = Int4Linear.from_float(torch.nn.Linear(256, 150), group_size, symmetric)
    weight = layer.unpack()
    layer.layout, layer.values = layout, packed(torch.nn.functional.pad(weight.values, (0, 0, 0, 42)), layout)
    assert torch.equal(layer.unpack().values, weight.values)

    x, step = torch.randn(tokens, 256) * torch.rand(256) ** -1, CpuStep(small_model("llama"))
    found = np.empty((tokens, 150), np.float32)
    decode.run(
        _table([step._matmul(layer, 0, 1)]),
        [x.numpy(), found],
        np.zeros(tokens, decode.TOKEN),
        step._rotations,
    )

    blocks = x.view(tokens, -1, 32)
    steps = blocks.abs().amax(2, keepdim=True) / 127
    expected = ((blocks / steps).round() * steps).view(tokens, -1) @ weight.dequantize().T + layer.bias
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tokens", [1, 16, 17, 32, 33, 70])
@pytest.mark.parametrize(("width", "rows"), [(3, 50), (101, 7), (64, 1)])
def test_a_float_layer_adds_its_matmul_for_any_number_of_tokens(tokens, width, rows):
    layer, step = torch.nn.Linear(width, rows), CpuStep(small_model("llama"))
    x, found = torch.randn(tokens, width), torch.randn(tokens, rows)
    expected = found + layer(x).detach()
    table = _table([step._matmul(layer, 0, 1) | {"adds": True}])
    decode.run(table, [x.numpy(), found.numpy()], np.zeros(tokens, decode.TOKEN), step._rotations)
    torch.testing.assert_close(found, expected)


def dots_module(triple, features):
    module = ir.Module()
    module.triple = triple
    address = ir.IntType(64)
    kind = ir.FunctionType(ir.VoidType(), [address, address, address, simd.WORD, simd.WORDS.as_pointer()])
    function = ir.Function(module, kind, "dots")
    builder, (weights, stride, inputs, start, out) = (
        ir.IRBuilder(function.append_basic_block()),
        function.args,
    )
    pairs = build_loads(builder, weights, stride)
    for index, totals in enumerate(build_dots(builder, triple, features.split(","), pairs, inputs, start)):
        builder.store(totals, builder.gep(out, [address(index)]), align=1)
    builder.ret_void()
    return llvm.parse_assembly(str(module))


@pytest.mark.parametrize(
    ("triple", "features", "instruction"),
    [
        ("x86_64-linux-gnu", "+avx2", "vpmaddubsw"),
        ("x86_64-pc-windows-msvc", "+avx2,+avxvnni", "vpdpbusd"),
        ("x86_64-linux-gnu", "+avx512vl,+avx512vnni", "vpdpbusd"),
        ("aarch64-linux-gnu", "+neon,+dotprod", "sdot"),
        ("aarch64-linux-gnu", "+neon", "mul"),
    ],
)
def test_each_processor_gets_its_dot_product(triple, features, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        target = llvm.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip("this LLVM does not compile for that processor")
    assert instruction in target.create_target_machine(features=features).emit_assembly(
        dots_module(triple, features)
    )


@pytest.mark.parametrize("uses_host_features", [True, False])
def test_the_dot_products_are_exact(uses_host_features):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = llvm.get_process_triple()
    features = llvm.get_host_cpu_features().flatten() if uses_host_features else ""
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features, jit=True)
    engine = llvm.create_mcjit_compiler(dots_module(triple, features), machine)
    kind = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3, ctypes.c_int32, ctypes.c_void_p)
    dots, generator = kind(engine.get_function_address("dots")), np.random.default_rng(0)

    weights, totals = generator.integers(256, size=(32, 16), dtype=np.uint8), np.empty((2, 16), np.int32)
    weights[:, :2] = 0x0F, 0xF0  # the largest sums
    for inputs in (
        generator.integers(-127, 128, 32, np.int8),
        np.full(32, 127, np.int8),
        np.full(32, -127, np.int8),
    ):
        dots(weights.ctypes.data, 16, inputs.ctypes.data, -8 * int(inputs.sum(dtype=int)), totals.ctypes.data)
        expected = inputs.astype(int) @ (np.stack([weights & 15, weights >> 4]).astype(int) - 8)
        assert totals.tolist() == expected.tolist()
