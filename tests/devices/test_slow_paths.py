"""What would be slow on a GPU or a Mac, shown without one."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers

from lmexp import Int4Linear, load_model, quantize_model
from lmexp.data.batch import Batch
from lmexp.kernels import attention, packed
from lmexp.kernels.fast_path import FastPath, Unavailable
from lmexp.models import attention as model_attention
from lmexp.models import quantized
from lmexp.runtime import gpus, hardware, processes
from lmexp.training import neftune, trainer
from tests.samples import small_model


def counted_noise(lengths, seeds):
    batch = Batch(torch.zeros(sum(lengths), dtype=torch.long), lengths)
    bounds = [1 / math.sqrt(length) for length in lengths]
    return neftune._from_counters(batch, bounds, seeds, torch.empty(sum(lengths), 64)).split(lengths)


def test_neftunes_noise_from_counters_is_uniform_and_belongs_to_its_document():
    seeds = [2**62 + 12345, 987654321]
    short, long = counted_noise((20, 400), seeds)
    assert torch.equal(long, counted_noise((400,), seeds[1:])[0])
    assert 0.98 < short.abs().max() * math.sqrt(20) <= 1.001
    unit = long * math.sqrt(400)
    assert unit.histc(8, -1, 1).tolist() == pytest.approx([unit.numel() / 8] * 8, rel=0.06)
    other = counted_noise((400,), seeds[:1])[0]
    for first, second in (unit[1:], unit[:-1]), (unit[:, 1:], unit[:, :-1]), (unit, other):
        assert torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1].abs() < 0.02


def test_a_model_of_transformers_does_not_get_cudnns_attention():
    config = transformers.GPT2Config(
        vocab_size=30, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt2")
    torch.backends.cuda.enable_cudnn_sdp(True)
    load_model("gpt2")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def tensor_core_order(width):
    """For each nibble of eight rows, its row and column. A thread holds two pairs of each 16 columns of a row."""
    columns = [0, 8, 16, 24, 1, 9, 17, 25]
    return [
        (thread // 4) * width + start + 2 * (thread % 4) + column
        for start in range(0, width, 32)
        for thread in range(32)
        for column in columns
    ]


@pytest.fixture(params=[packed.CudaTiles(), packed.MpsRows()], ids=["cuda", "mps"])
def kernel_calls(request, monkeypatch):
    """torch's two int4 functions for a GPU are replaced by plain ones. Gives the tokens of each matmul."""
    calls = []

    def order(width):
        return tensor_core_order(width) if request.param == packed.CudaTiles() else list(range(8 * width))

    def convert(high_first, inner_tiles):
        nibbles = torch.stack([high_first >> 4, high_first & 15], 2).flatten(1)
        rows, width = nibbles.shape
        moved = nibbles.view(rows // 8, -1)[:, order(width)]
        words = (moved[:, 0::2] | moved[:, 1::2] << 4).contiguous().view(torch.int32)
        return words.view(rows // 8, width // 32, 32, 1)

    def multiply(x, words, group_size, ranges):
        calls.append(len(x))
        both = words.view(torch.uint8).flatten(1)
        moved = torch.stack([both & 15, both >> 4], 2).flatten(1)
        values = moved[:, torch.tensor(order(x.shape[1])).argsort()].view(-1, x.shape[1]).float() - 8
        scales, offsets = ranges.float().repeat_interleave(group_size, dim=0).unbind(2)
        return (x.float() @ (values.T * scales + offsets)).bfloat16()

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", convert)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", multiply)
    monkeypatch.setattr(packed, "_kernel_layout", lambda device: request.param)
    monkeypatch.setattr(packed.INT4_KERNEL, "obstacles", {})
    return calls


def test_int4_on_a_gpu_takes_its_kernel_for_few_tokens_only(kernel_calls, monkeypatch):
    monkeypatch.setitem(quantized.INT4_KERNEL_TOKENS, "cpu", quantized.INT4_KERNEL_TOKENS["cuda"])
    linear = torch.nn.Linear(128, 150, bias=False)
    layer = Int4Linear.from_float(linear, 32)
    weight = layer.grid.nearest(linear.weight.detach()).dequantize()
    assert isinstance(layer.layout, packed.GpuLayout)
    kernel_calls.clear()

    rows = torch.tensor([149, 0, 7, 8])
    assert torch.equal(layer.unpack(rows).dequantize(), weight[rows])
    few, many = torch.randn(2, 128), torch.randn(2048, 128, requires_grad=True)
    torch.testing.assert_close(layer(few), few @ weight.T, atol=0.03, rtol=0.03)
    torch.testing.assert_close(layer(many), many @ weight.T)
    layer(many).sum().backward()
    torch.testing.assert_close(many.grad[0], weight.sum(0))
    assert kernel_calls == [2]


def test_a_mac_gets_torchs_int4_kernel():
    assert packed._kernel_layout(torch.device("mps")) == packed.MpsRows()


def test_a_quantized_models_attention_is_in_half_precision_under_autocast(monkeypatch):
    model, dtypes = quantize_model(small_model("llama", dim=64, attention_bias=True), "int4_rtn", 32), set()

    def attend(self, query, key, value, window):
        dtypes.update({query.dtype, key.dtype, value.dtype})
        return query

    monkeypatch.setattr(model_attention.DocumentAttention, "__call__", attend)
    with torch.autocast("cpu", torch.bfloat16):
        model.hidden_states(Batch.from_documents([[1, 2, 3]]))
    assert dtypes == {torch.bfloat16}


def test_flash_attention_takes_heads_of_up_to_256(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    attention._check_flash(torch.device("cuda"), torch.bfloat16, 256)
    with pytest.raises(Unavailable, match="up to 256"):
        attention._check_flash(torch.device("cuda"), torch.bfloat16, 264)


@pytest.mark.parametrize(("queries", "padded"), [(1, 1), (3, 3), (8, 8), (9, 16)])
def test_decodings_queries_are_not_padded_past_the_kernel_of_mps(queries, padded):
    query, key = torch.randn(3, 2, queries, 8), torch.randn(3, 2, 21, 8)
    mask = torch.arange(21) < torch.tensor([4, 21, 9]).view(3, 1, 1, 1)
    inputs = attention._in_buckets(query, key, key, mask, causal=False)
    assert inputs[0].shape[2] == padded
    found = attention.plain_attention(*inputs)[:3, :, :queries]
    torch.testing.assert_close(found, attention.plain_attention(query, key, key, mask))


@pytest.mark.parametrize(
    ("cuda", "is_available", "advice"),
    [("13.0", False, "Update the driver."), (None, False, "CUDA 13.0"), ("12.6", True, "CUDA 13.0")],
)
def test_a_blackwell_card_is_not_sent_to_a_build_without_its_kernels(cuda, is_available, advice, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "driver", lambda: ("RTX 5090", "570.86"))
    monkeypatch.setattr(gpus, "_ask_driver", {"compute_cap": "12.0"}.get)
    monkeypatch.setattr(gpus, "card_at", lambda index: gpus.Card("RTX 5090", 32 << 30, (12, 0)))
    built = SimpleNamespace(
        is_available=lambda: is_available, get_arch_list=lambda: ["sm_50", "sm_86", "sm_90"]
    )
    monkeypatch.setattr(gpus, "torch", SimpleNamespace(cuda=built, version=SimpleNamespace(cuda=cuda)))
    assert advice in gpus.why_unused() and "12.6" not in gpus.why_unused()
    assert gpus.has_kernels_for(gpus.Card("RTX 4090", 24 << 30, (8, 9)))


def test_the_jobs_of_a_sweep_share_one_nccl_group(monkeypatch):
    monkeypatch.setattr(torch.distributed, "new_group", lambda backend: object())
    try:
        assert processes.device_group(torch.device("cuda")) is processes.device_group(torch.device("cuda"))
    finally:
        processes._nccl_group.cache_clear()


@pytest.mark.parametrize(("limit", "expected"), [(None, 3), (2, 2)])
def test_the_first_process_gets_all_cores_while_the_others_wait(limit, expected, monkeypatch):
    machine, before, waits = hardware.Hardware("cpu", threads=limit), torch.get_num_threads(), []
    monkeypatch.setattr(hardware, "usable_cores", lambda: 3)
    monkeypatch.setattr(processes, "count", lambda: 2)
    monkeypatch.setattr(torch.distributed, "broadcast_object_list", waits.append)
    assert machine.alone(torch.get_num_threads) == expected
    assert torch.get_num_threads() == before and len(waits) == 1


def test_a_sweeps_later_models_are_compiled_too(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    for dim in 16, 32:
        graphs.clear()
        model = small_model("llama", dim=dim, num_layers=1).train()
        trainer._configure_blocks(model, recompute=False, compile=True)
        with torch._dynamo.config.patch(recompile_limit=1):  # so the second model stands for the ninth
            model.hidden_states(Batch.from_documents([[1, 2, 3]]))
        assert len(graphs) == 2, dim


def test_a_job_on_a_gpu_says_once_which_fast_path_it_goes_without(capsys):
    def trial(device, size):
        raise Unavailable("it needs a newer card")

    path = FastPath("The kernel", trial, missed_on=("cuda",))
    assert not path.works(torch.device("cpu"), 1) and not capsys.readouterr().err
    path.obstacles |= {(torch.device("cuda"), size): "it needs a newer card" for size in (1, 2)}
    assert not any(path.works(torch.device("cuda"), size) for size in (1, 2, 1))
    assert capsys.readouterr().err.count("The kernel is not used: it needs a newer card") == 1
