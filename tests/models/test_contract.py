"""What holds for both models."""

import pytest
import torch
import torch.nn.functional as F

from lmexp.checks import UserError
from lmexp.data.batch import Batch
from lmexp.kernels import matmul
from lmexp.models import loss
from tests.samples import small_model

pytestmark = pytest.mark.parametrize("name", ["xonelm", "llama"])
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def gradients(model, value):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(value, list(model.parameters()))])


@pytest.mark.parametrize("position", [1, 7, 8, 9, 23])
def test_causal(name, position):
    model, x = small_model(name), torch.randint(63, (2, 30))
    changed = x.clone()
    changed[:, position] += 1
    before, after = model(x).logits, model(changed).logits
    torch.testing.assert_close(before[:, :position], after[:, :position], atol=1e-6, rtol=0)
    assert (before - after)[:, position:].abs().amax(-1).min() > 0


@pytest.mark.parametrize("seed", range(4))
def test_logits_do_not_change_with_the_neighbours(name, seed):
    torch.manual_seed(seed)
    model = small_model(name)
    documents = [torch.randint(64, (int(length),)).tolist() for length in torch.randint(1, 90, (7,))]
    alone = torch.cat([model(torch.tensor([document])).logits[0] for document in documents])
    torch.testing.assert_close(model(Batch.from_documents(documents)).logits, alone, **CLOSE)


def test_end_of_document_token_isolates(name):
    model, x = small_model(name), torch.randint(5, 64, (1, 40))
    x[0, 12] = 4
    torch.testing.assert_close(model(x, eod_token_id=4).logits[:, 13:], model(x[:, 13:]).logits, **CLOSE)
    parts = 12 * model(x[:, :13], labels=x[:, :13]).loss + 26 * model(x[:, 13:], labels=x[:, 13:]).loss
    torch.testing.assert_close(model(x, labels=x, eod_token_id=4).loss, parts / 38)


@pytest.mark.parametrize("z_weight", [0, 0.1])
def test_sliced_loss_equals_cross_entropy_of_the_logits(name, z_weight, monkeypatch):
    monkeypatch.setitem(loss.SLICE_LOGITS, "cpu", 64 * 8)
    model, x = small_model(name), torch.randint(64, (3, 20))
    labels = x.masked_fill(torch.rand(x.shape) < 0.4, -100)
    logits, targets = model(x).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    entropy, z = F.cross_entropy(logits, targets), logits[targets >= 0].logsumexp(-1).square().mean()
    expected = gradients(model, entropy + z_weight * z)

    out = model(x, labels=labels)
    assert out.logits is None
    torch.testing.assert_close((out.loss, out.z_loss), (entropy, z))
    torch.testing.assert_close(gradients(model, out.loss + z_weight * out.z_loss), expected, **CLOSE)
    batch = Batch.from_rows(x, labels)
    fused, _ = model.summed_loss(model.hidden_states(batch), batch, z_weight)
    torch.testing.assert_close(gradients(model, fused / len(batch.targets)), expected, **CLOSE)
    with torch.no_grad():
        torch.testing.assert_close(model(x, labels=labels)[1:], (entropy, z))


def test_dropout_acts_in_training_only_and_survives_recomputation(name):
    model, x, outcomes = small_model(name, dropout=0.3), torch.randint(64, (2, 20)), []
    assert torch.equal(model(x).logits, model(x).logits)
    assert not torch.equal(model.train()(x).logits, model(x).logits)
    for recompute in (False, True):
        for block in model.blocks:
            block.recompute = recompute
        torch.manual_seed(1)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, saved=saved: saved.append(t.numel()) or t, lambda t: t
        ):
            value = model(x, labels=x).loss
        outcomes.append((gradients(model, value), sum(saved)))
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0])
    assert outcomes[1][1] < outcomes[0][1] / 2


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_both_matrix_libraries_agree(name, monkeypatch):
    monkeypatch.setattr(matmul, "MIN_WORK", 1)
    monkeypatch.setattr(matmul, "has_avx512", lambda: True)
    model, x, outcomes = small_model(name), torch.randint(64, (3, 23)), []
    for onednn in (False, True):
        monkeypatch.setattr(matmul, "_prefers_onednn", lambda onednn=onednn: onednn)
        outcomes.append(gradients(model, model(x, labels=x).loss))
    torch.testing.assert_close(*outcomes, **CLOSE)


def test_width_that_the_heads_do_not_divide(name):
    with pytest.raises(UserError, match="multiple of model.num_heads"):
        small_model(name, dim=30)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_on_a_gpu_follows_the_cpu(name, dtype):
    model, x = small_model(name, dim=64), torch.randint(64, (4, 100))
    expected = gradients(model, model(x, labels=x, eod_token_id=4).loss)
    with torch.autocast("cuda", dtype):
        value = model.cuda()(x.cuda(), labels=x.cuda(), eod_token_id=4).loss
    assert F.cosine_similarity(gradients(model, value).cpu(), expected, dim=0) > 0.98
