"""`ExactAdam(statistic=...)`."""

import pytest
import torch

from exgrad import ExgradError
from exgrad.optim import ExactAdam
from tests.optim.problems import assert_near, assert_same, batches, forward, fresh, snapshot, train
from tests.optim.test_formulas import LR, average, by_formula, rows


def mean_product_of_pairs(g):
    others = ~torch.eye(len(g), dtype=torch.bool)
    return (g[:, None] * g)[others].mean(0)


@pytest.mark.parametrize(
    ("statistic", "estimate", "longest"),
    [("squared_mean", mean_product_of_pairs, 3), ("variance", lambda g: g.var(0), 100)],
)
def test_formula(statistic, estimate, longest):
    seen = []

    def direction(model, losses, outputs):
        seen.append(rows(model, losses))
        root = average([estimate(g) for g in seen], 0.9).clamp(min=0).sqrt()
        return (average([g.mean(0) for g in seen], 0.7) / (root + 1e-3)).clamp(-longest, longest)

    actual = train(*fresh(ExactAdam, lr=LR, betas=(0.7, 0.9), eps=1e-3, statistic=statistic), batches(5))
    assert_near(actual, by_formula(direction, batches(5)))


@pytest.mark.parametrize(
    ("statistic", "expected"), [("mean_square", 4.25), ("squared_mean", 0.25), ("variance", 4)]
)
def test_the_estimates_are_unbiased_at_batch_size_two(statistic, expected):
    weight = torch.zeros(200_000, requires_grad=True)
    g = 0.5 + 2 * torch.randn(2, len(weight), generator=torch.Generator().manual_seed(0))
    optimizer = ExactAdam([weight], betas=(0, 0), statistic=statistic)
    optimizer.step(lambda: g @ weight)
    assert optimizer.state[weight]["exp_avg_sq"].mean().item() == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize(
    ("statistic", "g", "moved"), [("squared_mean", [-1.0, 2.0], -3), ("variance", [2.0, 2.0], -100)]
)
def test_an_estimate_of_zero_or_less_gives_a_bounded_step(statistic, g, moved):
    weight = torch.zeros(1, requires_grad=True)
    ExactAdam([weight], lr=1.0, statistic=statistic).step(lambda: weight * torch.tensor(g))
    assert weight.item() == moved


@pytest.mark.parametrize("statistic", ["squared_mean", "variance"])
def test_what_cannot_be_estimated_is_refused(statistic):
    with pytest.raises(ExgradError, match="per_example=False"):
        fresh(ExactAdam, statistic=statistic, per_example=False)
    model, optimizer = fresh(ExactAdam, statistic=statistic)
    optimizer.backward(*forward(model, batches(1, 1)[0]))
    before = snapshot(model, optimizer)
    with pytest.raises(ExgradError, match="drop_last"):
        optimizer.step()
    assert_same(snapshot(model, optimizer), before)
