"""A part's loss and metrics are the same however a step is cut, recomputed or compiled."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lmexp import Llama, Objective, UserError, add_loss, load_model
from lmexp.models.base import target_log_probs
from lmexp.runtime.hardware import Hardware
from lmexp.training.halves import suits_halves
from lmexp.training.objectives.base import NextToken
from lmexp.training.objectives.distillation import Distillation
from lmexp.training.settings import Settings
from lmexp.training.trainer import Trainer
from tests.launching import assert_same, torchrun
from tests.other_architectures import checkpoint
from tests.parts import GatedAttention, OwnSwiGLU, Routed
from tests.samples import small_model
from tests.trainers import Fixed


class PerDocument(Objective):
    def loss(self, model, hidden, batch):
        return {"objective": -target_log_probs(model, hidden, batch).sum()}

    def count(self, batch):
        return len(batch.lengths)


def step_of(model, objective, source, compile=False, **hardware):
    """The step's metrics and gradients. SGD at a rate of 1 moves each weight by its gradient."""
    trained = copy.deepcopy(model)
    settings = Settings(grad_clip=0, compile=compile, lr=1.0)
    sgd = partial(torch.optim.SGD, lr=1.0)
    trainer = Trainer(trained, sgd, objective, source, settings, Hardware("cpu", **hardware))
    metrics = trainer.step(1, 1.0)
    pairs = zip(model.parameters(), trained.parameters(), strict=True)
    return trainer, metrics, [before - after for before, after in pairs]


def by_hand(model, objective, batch):
    """From the routers' logits, as hooks see them in one plain pass."""
    logits, twin = [], copy.deepcopy(model)
    for block in twin.blocks:
        block.mlp.router.register_forward_hook(lambda _, x, y: logits.append(y))
    main = objective.loss(twin, twin.hidden_states(batch), batch)["objective"] / objective.count(batch)
    router_z = torch.cat(logits).logsumexp(1).square().mean()
    total = main + Routed.weight * len(twin.blocks) * router_z
    means = {"router_z": router_z.item(), "gate": torch.cat(logits).softmax(1).amax(1).mean().item()}
    return means, torch.autograd.grad(total, list(twin.parameters()), materialize_grads=True)


def assert_right(model, objective, source, **options):
    trainer, metrics, gradients = step_of(model, objective, source, **options)
    means, expected = by_hand(model, objective, source.whole)
    assert metrics["parts"] == pytest.approx(means, rel=1e-4)
    torch.testing.assert_close(gradients, list(expected), atol=1e-4, rtol=1e-3)
    return trainer


@pytest.mark.parametrize("name", ["llama", "xonelm"])
@pytest.mark.parametrize(
    "hardware", [{}, {"micro_batch_tokens": 20}, {"activation_checkpointing": True}], ids=str
)
def test_the_loss_is_a_mean_over_the_steps_tokens(name, hardware):
    assert_right(small_model(name, mlp=Routed), NextToken(0.0), Fixed(), **hardware)


@pytest.mark.parametrize("name", ["llama", "xonelm"])
def test_on_two_threads(name, two_threads):
    assert assert_right(small_model(name, mlp=Routed), NextToken(0.0), Fixed()).in_halves


def test_under_other_objectives_and_with_a_shared_prompt():
    model, teacher = small_model("llama", mlp=Routed), small_model("llama", mlp=Routed)
    assert_right(model, Distillation(teacher, 64, 0.5, 0.0), Fixed())
    pairs = Fixed(shared=(0, 3, 0, 0), examples=(0, 0, 1, 1))
    assert_right(model, PerDocument(), pairs, micro_batch_tokens=35)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_compiled(recompute):
    model = small_model("llama", mlp=Routed, attention=GatedAttention)
    options = {"micro_batch_tokens": 35, "activation_checkpointing": recompute}
    trainer = assert_right(model, NextToken(0.0), Fixed(), compile=True, **options)
    assert trainer.model.blocks[0].compiled


@pytest.mark.slow
def test_ddp_and_fsdp_equal_one_process(script, chat_args):
    # At times a process has no document, and so uses only one expert.
    job = [*chat_args, "data.max_documents=14", "max_steps=8", "eval_interval=4", "log_interval=1"]
    job += ["model=llama", "optimizer=muon", "model.mlp=tests.parts.Routed", "model.logit_softcap=5"]
    job += ["model._target_=tests.models.test_subclasses.Tempered"]
    alone = script("train", *job)
    for parallel in "ddp", "fsdp":
        options = [
            f"hardware.parallel={parallel}",
            "hardware.micro_batch_tokens=50",
            f"hydra.run.dir={parallel}",
        ]
        codes, log = torchrun(*job, *options)
        assert codes == [0], log
        assert_same(parallel, alone)
        shared = type(alone)(0, "", "", alone.folder.with_name(parallel))
        assert shared.metrics[-1]["parts"] == pytest.approx(alone.metrics[-1]["parts"], rel=1e-3)


class Noisy(OwnSwiGLU):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.1, self.training)


class Counting(OwnSwiGLU):
    def __init__(self, dim, hidden_dim):
        super().__init__(dim, hidden_dim)
        self.seen = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.seen.data += len(x)
        return super().forward(x)


class Remembering(OwnSwiGLU):
    def forward(self, x):
        self.last = x
        return super().forward(x)


def test_only_a_part_without_state_or_noise_runs_on_two_threads(two_threads):
    def suits(model):
        return suits_halves(model, NextToken(0.0), Settings(), Hardware("cpu"))

    models = [small_model("llama", mlp=mlp) for mlp in (OwnSwiGLU, Noisy, Counting, Remembering)]
    state = torch.get_rng_state()
    assert list(map(suits, models)) == [True, False, False, False]
    assert torch.equal(state, torch.get_rng_state()) and not models[2].blocks[0].mlp.seen
    assert not suits(type("Unknown", (Llama,), {})(64, 32, 1, 4))
    assert suits(type("Declared", (Llama,), {"is_thread_safe": True})(64, 32, 1, 4))


def test_one_number_for_all_tokens_is_refused_with_the_fix():
    class Scalar(OwnSwiGLU):
        def forward(self, x):
            add_loss("size", x.square().mean())
            return super().forward(x)

    with pytest.raises(UserError, match="expand"):
        step_of(small_model("llama", mlp=Scalar), NextToken(0.0), Fixed())


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoehybrid"])
@pytest.mark.parametrize(
    "hardware", [{}, {"micro_batch_tokens": 30, "activation_checkpointing": True}], ids=str
)
def test_experts_of_transformers_get_their_own_balance_loss(family, hardware, tokenizer):
    theirs, source = checkpoint(family, tokenizer, router_aux_loss_coef=0.5), Fixed()
    batch = source.whole
    documents = batch.tokens.split(batch.lengths)
    outputs = [theirs(tokens[None], output_router_logits=True, use_cache=False) for tokens in documents]
    balance = sum(each.aux_loss * each.logits.shape[1] for each in outputs) / len(batch.tokens)
    logits = torch.cat([each.logits[0] for each in outputs])
    loss = F.cross_entropy(logits[batch.supervised], batch.targets) + 0.5 * balance
    [expected] = torch.autograd.grad(loss, theirs.get_input_embeddings().weight)

    _, metrics, gradients = step_of(load_model("theirs"), NextToken(0.0), source, **hardware)
    assert metrics["parts"] == pytest.approx({"balance": balance.item()}, rel=1e-4)
    torch.testing.assert_close(gradients[0], expected, atol=1e-4, rtol=1e-3)


def test_a_config_with_a_balance_weight_and_no_experts_trains(tokenizer):
    checkpoint(
        "granitemoehybrid", tokenizer, num_local_experts=0, num_experts_per_tok=0, router_aux_loss_coef=0.5
    )
    _, metrics, _ = step_of(load_model("theirs"), NextToken(0.0), Fixed())
    assert "parts" not in metrics and not metrics["skipped"]
