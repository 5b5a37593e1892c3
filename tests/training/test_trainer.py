import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from lmexp import AdamW, LuminaV, load_model, load_tokenizer
from lmexp.checks import UserError
from lmexp.data import ChatData
from lmexp.data.batch import Batch
from lmexp.data.sampler import evaluation_spans
from lmexp.evaluation.loss import Validation, evaluate_loss
from lmexp.runtime.hardware import Hardware
from lmexp.training.neftune import neftune
from lmexp.training.settings import Settings
from tests.samples import small_model
from tests.trainers import flat, step_gradient, trainer_for

MODELS = pytest.mark.parametrize("name", ["xonelm", "llama"])


@pytest.fixture(scope="module")
def chats(chat_file, tokenizer):
    return ChatData(str(chat_file), val_fraction=0.2).prepare(tokenizer.for_chat(), 64)


def plain_gradient(model, split, spans):
    logits = [
        model(torch.tensor([split.tokens[start : start + n].tolist()])).logits[0] for start, n, *_ in spans
    ]
    targets = [label for start, n, *_ in spans for label in split.labels[start + 1 : start + n + 1].tolist()]
    loss = F.cross_entropy(torch.cat(logits), torch.tensor(targets))
    return loss.item(), torch.cat(
        [grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))]
    )


def assert_same_step(ours, theirs, tolerance=1e-4):
    assert ours[0] == pytest.approx(theirs[0], rel=tolerance)
    assert (ours[1] - theirs[1]).norm() < tolerance * theirs[1].norm()


@MODELS
@pytest.mark.parametrize("kind", ["texts", "chats"])
@pytest.mark.parametrize("last", [False, True], ids=["first batch", "short last batch"])
def test_any_micro_batch_gives_the_plain_gradient(name, kind, last, request):
    corpus, model = request.getfixturevalue(kind), small_model(name, 324)
    sampler = trainer_for(model, corpus).sampler
    step = sampler.steps_per_epoch if last else 1
    assert not last or sampler.spans(step).num_tokens < sampler.spans(1).num_tokens
    expected = plain_gradient(model, corpus.train, sampler.spans(step))
    for tokens in (1, 70, 4096):
        assert_same_step(
            step_gradient(model, corpus, step, hardware={"micro_batch_tokens": tokens}), expected
        )


def test_clipping(texts):
    _, change = step_gradient(small_model("llama", 324), texts, grad_clip=0.1)
    assert change.norm().item() == pytest.approx(0.1, rel=1e-3)


@MODELS
def test_validation_is_the_same_for_any_micro_batch(name, chats, tokenizer):
    model, spans = small_model(name, 324, dropout=0.5), evaluation_spans(chats.val, 64)
    loss, _ = plain_gradient(model, chats.val, spans)
    for tokens in (1, 100, 4096):
        report = evaluate_loss(
            model.train(), Validation(chats, tokenizer.for_chat(), spans, Hardware("cpu"), tokens)
        )
        assert report.loss == pytest.approx(loss, rel=1e-5) and report.perplexity == pytest.approx(
            math.exp(loss), rel=1e-4
        )
    for domain, label in chats.domain_names.items():
        assert report.domain_loss[label] == pytest.approx(
            plain_gradient(model, chats.val, spans[spans.domains == domain])[0], rel=1e-5
        )
    answers = tokenizer.for_chat().decode(chats.val.labels[chats.val.labels >= 0].tolist())
    assert report.bits_per_byte == pytest.approx(
        loss * report.tokens / math.log(2) / len(answers.encode()), rel=1e-5
    )


def test_neftune_scale_follows_each_documents_length():
    model = small_model("llama", dim=64)
    batch = Batch(torch.zeros(420, dtype=torch.long), (20, 400), origins=(0, 21))
    clean = model.embedding(batch.tokens)
    with neftune(model, batch, alpha=5, seed=0, step=1):
        noise = model.embedding(batch.tokens) - clean
    for part in noise.split(batch.lengths):
        bound = 5 / math.sqrt(len(part) * 64)
        assert 0.98 * bound < part.abs().max() <= 1.001 * bound
        assert part.std().item() == pytest.approx(bound / math.sqrt(3), rel=0.05)
    assert torch.equal(model.embedding(batch.tokens), clean)


@MODELS
def test_neftune_depends_on_the_document_not_the_micro_batch(name, chats):
    model = small_model(name, 324)
    one, many = (
        step_gradient(model, chats, neftune_alpha=5, hardware={"micro_batch_tokens": n}) for n in (4096, 1)
    )
    assert_same_step(many, one)
    assert abs(one[0] - step_gradient(model, chats)[0]) > 1e-3


@MODELS
@pytest.mark.parametrize("precision", ["bf16", "fp16", "pure_bf16"])
@pytest.mark.parametrize("tier", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def test_low_precisions_follow_fp32(name, precision, tier, texts):
    model, moved = small_model(name, 324), []
    for each in ("fp32", precision):
        trainer = trainer_for(model, texts, partial(LuminaV, seed=0), 2, {"precision": each, "tier": tier})
        losses = [trainer.step(step, 1e-2) for step in range(1, 4)]
        moved.append((losses[-1]["train_loss"], flat(trainer.model) - flat(model)))
    assert trainer.scaler.is_enabled() == (precision == "fp16")
    assert next(trainer.model.parameters()).dtype == (
        torch.bfloat16 if precision == "pure_bf16" else torch.float32
    )
    assert (
        moved[0][0] == pytest.approx(moved[1][0], rel=0.02)
        and F.cosine_similarity(moved[0][1], moved[1][1], 0) > 0.85
    )


@pytest.mark.parametrize("optimizer", [LuminaV, AdamW])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_non_finite_step_changes_nothing(optimizer, precision, texts):
    trainer = trainer_for(small_model("llama", 324), texts, optimizer, 2, {"precision": precision})
    before, scale = flat(trainer.model), trainer.scaler.get_scale()
    hook = trainer.model.norm.register_forward_hook(lambda module, inputs, output: output * math.nan)
    assert trainer.step(1, 1e-2)["skipped"]
    assert torch.equal(flat(trainer.model), before) and not trainer.optimizer.state
    assert trainer.scaler.get_scale() == (scale / 2 if precision == "fp16" else 1)
    hook.remove()
    assert not trainer.step(2, 1e-2)["skipped"] and trainer.weights_are_finite()


def run_out_of_memory(model, limit):
    """In the backward pass of a large micro-batch, when some gradients have been added already."""

    def fail(grad):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model.embedding.register_forward_hook(
        lambda m, i, out: out.register_hook(fail) and None if len(out) > limit else None
    )


@MODELS
def test_out_of_memory_redoes_the_step_with_nothing_lost(name, texts):
    model = small_model(name, 324)
    trainer = trainer_for(model, texts)
    run_out_of_memory(trainer.model, limit=120)
    loss = trainer.step(1, 1.0)["train_loss"]
    assert trainer.micro_batch_tokens == 112
    assert_same_step((loss, flat(model) - flat(trainer.model)), step_gradient(model, texts))


def test_out_of_memory_with_one_sequence_names_the_setting(texts):
    trainer = trainer_for(small_model("llama", 324), texts)
    run_out_of_memory(trainer.model, limit=10)
    with pytest.raises(UserError, match="single sequence.*seq_len.*activation_checkpointing"):
        trainer.step(1, 1.0)


def test_schedule():
    settings = Settings(lr=1.0, min_lr=0.2, warmup_ratio=0.1)
    assert [settings.learning_rate(step, 100) for step in (1, 10, 55, 100)] == pytest.approx(
        [0.1, 1, 0.6, 0.2]
    )
    assert Settings(lr=1.0, warmup_ratio=0.04, min_warmup_steps=10).learning_rate(5, 50) == 0.5
    assert Settings(lr=1.0).learning_rate(1, 1) == 1


@MODELS
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_ragged_batches_do_not_recompile(name, backend, chats, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    graphs, model = torch._dynamo.utils.counters["stats"], small_model(name, 324)
    compiled, eager = (
        trainer_for(model, chats, hardware={"micro_batch_tokens": 90}, compile=c) for c in (True, False)
    )
    before = graphs["unique_graphs"]  # with the one that checks the compiler
    for step in range(1, 9):
        assert compiled.step(step, 0.1)["train_loss"] == pytest.approx(
            eager.step(step, 0.1)["train_loss"], rel=1e-3
        )
    assert graphs["unique_graphs"] - before == 2  # before and after attention, shared by all blocks


@pytest.mark.slow
def test_first_step_equals_a_padded_transformers_computation(chat_file):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    corpus = ChatData(str(chat_file)).prepare(load_tokenizer(name), 64)
    model, theirs = load_model(name), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # The pad id is also the end of a turn, whose input embedding transformers would leave without a gradient.
    theirs.get_input_embeddings().padding_idx = None
    trainer = trainer_for(model, corpus, batch_size=4, hardware={"micro_batch_tokens": 128})
    gradients = {}
    trainer.optimizer.register_step_pre_hook(
        lambda *_: gradients.update({n: p.grad for n, p in trainer.model.named_parameters()})
    )
    loss = trainer.step(1, 0.0)["train_loss"]

    def padded(array, filler):
        rows = [
            torch.tensor(array[start : start + n + 1].tolist()) for start, n, *_ in trainer.sampler.spans(1)
        ]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)

    ids = padded(corpus.train.tokens, -1)
    expected = theirs(
        ids.clamp(min=0), attention_mask=ids >= 0, labels=padded(corpus.train.labels, -100)
    ).loss
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for key, gradient in gradients.items():
        reference = theirs.get_parameter(model.architecture.stored_name(key)).grad
        assert (gradient - reference).norm() < 1e-3 * reference.norm(), key
