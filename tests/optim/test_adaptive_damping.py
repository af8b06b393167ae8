import pytest
import torch

from exgrad.optim import NaturalGradient
from tests.optim.problems import batches, forward, fresh, train


@pytest.mark.parametrize(("lr", "exponent"), [(0.5, -0.75), (2.0, 0.0), (3.0, 0.5), (20.0, 1.0)])
def test_damping_follows_the_slope_at_the_end_of_the_last_step(lr, exponent):
    """On w²/2 with damping 1, a step goes from w = 1 to 1 − lr/2."""
    weight = torch.ones(1, dtype=torch.float64, requires_grad=True)
    optimizer = NaturalGradient([weight], lr=lr, damping=1.0, adapt_damping=True)
    for _ in range(2):
        outputs = 1 * weight
        optimizer.backward(outputs.square() / 2, outputs)
        optimizer.step()
    damping = 1.5**exponent
    assert optimizer.param_groups[0]["damping"] == pytest.approx(damping)
    assert weight.item() == pytest.approx((1 - lr / 2) * (1 - lr / (1 + damping)))


@pytest.mark.parametrize("options", [{"damping": 300.0}, {"damping": 0.01, "lr": 1.0}])
def test_adapting_recovers_from_a_bad_damping_on_small_batches(options):
    def held_out_loss(adapt):
        model, optimizer = fresh(NaturalGradient, adapt_damping=adapt, **options)
        train(model, optimizer, batches(60, 8))
        return forward(model, batches(1, 200, seed=1)[0])[0].mean()

    assert held_out_loss(adapt=True) < held_out_loss(adapt=False) / 1.5
