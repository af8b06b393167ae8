"""The zoo and the oracle, checked without exgrad: a reference that is wrong would prove nothing."""

import pytest
import torch

from tests.support import oracle
from tests.zoo import CASES, select
from tests.zoo.registry import direction

STEP = 1e-6


@pytest.mark.parametrize(
    "name",
    select(lambda c: c.true_derivative and c.curvature and c.rounds_to is None and torch.float64 in c.dtypes),
)
@pytest.mark.one_in(3)
def test_oracle_agrees_with_finite_differences(name, device):
    below, run, above = (
        CASES[name].build(3, device=device, primitive=True, nudge=s) for s in (-STEP, 0, STEP)
    )
    parameters = oracle.parameters_of(run.model)
    along = oracle.flatten([direction(p) for p in parameters.values()], 0)
    slopes = oracle.flatten(oracle.loop(run.losses, parameters)) @ along
    oracle.assert_close(slopes, (above.losses - below.losses).flatten() / (2 * STEP), 1e-5, "slope")
    high, low = (oracle.flatten(oracle.loop(moved.losses, moved.model)) for moved in (above, below))
    products = oracle.hessians(run.losses, parameters) @ along
    oracle.assert_close(products, (high - low) / (2 * STEP), 1e-5, "Hessian product")


def test_dense_matrices_of_a_linear_softmax_model(device):
    model, losses, logits = CASES["bare_affine"].build(3, device=device)
    probabilities = logits.softmax(1)
    expected = probabilities.diag_embed() - probabilities[:, :, None] * probabilities[:, None]
    oracle.assert_close(oracle.hessians(losses, model.b), expected, 1e-12)
    oracle.assert_close(oracle.gauss_newton(losses, logits, model), oracle.hessians(losses, model), 1e-12)


def test_comparison_forgives_rounding_in_a_zero_gradient_and_nothing_else():
    expected = {"weight": torch.ones(3).double(), "bias": torch.full((3,), 1e-17).double()}
    oracle.assert_close({**expected, "bias": -expected["bias"]}, expected, 1e-9)
    for wrong in (
        {**expected, "bias": expected["bias"] + 1e-11},
        {**expected, "weight": expected["weight"] * (1 + 1e-8)},
        {**expected, "weight": expected["weight"] * torch.nan},
        {**expected, "weight": expected["weight"][None]},
        {"weight": expected["weight"]},
    ):
        with pytest.raises(AssertionError):
            oracle.assert_close(wrong, expected, 1e-9)
