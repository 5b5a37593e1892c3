import pytest
import torch

from lmexp.optim.roles import build_optimizer, parameter_groups, parameter_roles
from tests.samples import small_model
from tests.trainers import step_gradient


class ByRole(torch.optim.SGD):
    groups_by_role = True

    def __init__(self, groups, lr=0.5):
        super().__init__(
            [group | ({"lr": lr / 10} if group["role"] == "embedding" else {}) for group in groups], lr
        )


@pytest.mark.parametrize("tied", [True, False])
def test_roles(tied):
    model = small_model("llama", tie_embeddings=tied)
    model.blocks[0].mlp.up_proj.parameter_role = "adapter"
    model.blocks[1].requires_grad_(False)
    roles = parameter_roles(model)
    assert roles[model.embedding.weight] == "embedding" and roles[model.norm.weight] == "vector"
    assert roles[model.head.weight] == ("embedding" if tied else "head")
    assert roles[model.blocks[0].mlp.up_proj.weight] == "adapter"
    assert roles[model.blocks[0].mlp.down_proj.weight] == "matrix"

    trained = [param for param in model.parameters() if param.requires_grad]
    matrices, vectors = parameter_groups(model)
    assert list(map(id, matrices["params"])) == [id(param) for param in trained if param.ndim == 2]
    assert vectors["weight_decay"] == 0 and "role" not in matrices
    groups = build_optimizer(ByRole, model).param_groups
    assert sum(len(group["params"]) for group in groups) == len(trained)
    assert all(roles[param] == group["role"] for group in groups for param in group["params"])


def test_the_schedule_scales_each_groups_own_rate(texts):
    model = small_model("llama", 324)
    gradient, change = step_gradient(model, texts)[1], step_gradient(model, texts, optimizer=ByRole)[1]
    table = model.embedding.weight.numel()
    torch.testing.assert_close(change[:table], gradient[:table] / 10)
    torch.testing.assert_close(change[table:], gradient[table:])
