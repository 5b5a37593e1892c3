import pytest
import torch
import torch.nn.functional as F

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.models import loss
from lmexp.models.transforms import chosen_layers, keep_layers
from lmexp.training.objectives.base import NextToken
from lmexp.training.objectives.distillation import Distillation
from tests.samples import small_model

IDS = 60  # of the tokenizer; the models' vocabularies are padded differently


def some_batch():
    rows = torch.randint(IDS, (3, 21))
    return Batch.from_rows(rows, rows.masked_fill(torch.rand(3, 21) < 0.4, -100), eod_token_id=4)


def supervised_logits(model, batch):
    return model.head(model.hidden_states(batch))[batch.supervised]


def gradients(model, objective):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(objective, list(model.parameters()))])


@pytest.mark.parametrize("names", [("llama", "xonelm"), ("xonelm", "llama")])
@pytest.mark.parametrize(("label_weight", "z_weight"), [(0.0, 0.0), (0.3, 0.01)])
def test_the_sliced_loss_and_its_gradient_are_autograds(names, label_weight, z_weight, monkeypatch):
    monkeypatch.setitem(loss.SLICE_LOGITS, "cpu", 4 * 64 * 8)
    target, draft, batch = small_model(names[0], 70, dropout=0.5), small_model(names[1], 64), some_batch()
    teacher = supervised_logits(target, batch)[:, :IDS].softmax(1).detach()
    objective, rows = Distillation(target.train(), IDS, label_weight, z_weight), []
    target.head.register_forward_hook(lambda _, inputs, logits: rows.append(len(logits)))
    sums = draft(batch, readout=objective.loss)
    assert max(rows) == 8 and sum(rows) == len(batch.targets)

    logits = supervised_logits(draft, batch)
    kl = F.kl_div(logits.log_softmax(1)[:, :IDS], teacher, reduction="sum")
    cross_entropy, z = (
        F.cross_entropy(logits, batch.targets, reduction="sum"),
        logits.logsumexp(1).square().sum(),
    )
    expected = (1 - label_weight) * kl + label_weight * cross_entropy + z_weight * z
    torch.testing.assert_close(tuple(sums.values()), (expected, cross_entropy, z))
    torch.testing.assert_close(
        gradients(draft, 3 * sums["objective"]), gradients(draft, 3 * expected), atol=2e-4, rtol=1e-4
    )
    agreeing = (logits[:, :IDS].argmax(1) == teacher.argmax(1)).float().sum()
    measured = {"val_kl": kl.detach(), "val_top1_agreement": agreeing}
    torch.testing.assert_close(draft(batch, readout=objective.measure), measured)


def test_labels_alone_are_the_pretraining_objective():
    draft, batch = small_model("llama"), some_batch()
    objectives = Distillation(small_model("llama"), IDS, 1.0, 0.01), NextToken(0.01)
    ours, theirs = (gradients(draft, draft(batch, readout=each.loss)["objective"]) for each in objectives)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_a_batch_without_targets_gives_zero_gradients():
    draft, nothing = small_model("llama"), torch.zeros(0, dtype=torch.long)
    batch = Batch(torch.zeros(1, dtype=torch.long), (1,), nothing, nothing)
    sums = draft(batch, readout=Distillation(small_model("llama"), IDS, 0.0, 0.0).loss)
    assert sums["objective"] == 0 and not gradients(draft, sums["objective"]).any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixed_precision_points_the_same_way(device):
    target, draft = small_model("llama").to(device), small_model("llama").to(device)
    batch = some_batch().to(torch.device(device))
    exact = gradients(draft, draft(batch, readout=Distillation(target, IDS, 0.0, 0.0).loss)["objective"])
    with torch.autocast(device, torch.bfloat16):
        sums = draft(batch, readout=Distillation(target.bfloat16(), IDS, 0.0, 0.0).loss)
    assert F.cosine_similarity(gradients(draft, sums["objective"]), exact, dim=0) > 0.99


@pytest.mark.parametrize(("name", "options"), [("llama", {"windows": [None, 2, 5]}), ("xonelm", {})])
def test_a_draft_of_some_layers_is_the_target_with_the_others_silenced(name, options):
    target, tokens = small_model(name, num_layers=3, **options), torch.randint(64, (2, 20))
    draft = keep_layers(target, [0, 2], dropout=0.25)
    assert [block.dropout for block in draft.blocks] == [0.25, 0.25]
    assert draft.head.weight is draft.embedding.weight is not target.embedding.weight
    with torch.no_grad():
        target.blocks[1].attention.o_proj.weight.zero_()
        target.blocks[1].mlp.down_proj.weight.zero_()
    torch.testing.assert_close(draft.eval()(tokens).logits, target(tokens).logits)


def test_a_count_of_layers_is_spread_evenly():
    assert [chosen_layers(count, 7) for count in (1, 2, 3, 7)] == [[0], [0, 6], [0, 3, 6], list(range(7))]
    for wanted in (0, 8, [], [7], [-1], [1, 1]):
        with pytest.raises(UserError, match="task.target_layers"):
            chosen_layers(wanted, 7)
