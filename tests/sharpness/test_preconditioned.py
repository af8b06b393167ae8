"""`top_eigenvalue(optimizer=)`, against a dense Hessian and the diagonal that the optimizer's own step shows."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import exgrad
from exgrad import sharpness
from tests.support import oracle

# Each with the factor besides lr and D that its 8th step applies, when it has no momentum.
RHO, LIMIT = 19 - 16 * 0.9**8 / (1 - 0.9**8), 19
OPTIMIZERS = {
    "SGD": (optim.SGD, 1),
    "Adam": (partial(optim.Adam, betas=(0.0, 0.9), eps=1e-3), 1),
    "AMSGrad": (partial(optim.AdamW, betas=(0.0, 0.5), weight_decay=0, amsgrad=True), 1),
    "NAdam": (partial(optim.NAdam, betas=(0.0, 0.9)), 1),
    "RAdam": (
        partial(optim.RAdam, betas=(0.0, 0.9), eps=1e-3),
        ((RHO - 4) * (RHO - 2) * LIMIT / ((LIMIT - 4) * (LIMIT - 2) * RHO)) ** 0.5,
    ),
    "RAdam in its plain steps": (partial(optim.RAdam, betas=(0.0, 0.5)), 1),
    "Adamax": (partial(optim.Adamax, betas=(0.0, 0.9)), 1),
    "RMSprop": (partial(optim.RMSprop, centered=True), 1),
    "Adagrad": (optim.Adagrad, 1),
    "ExactAdam": (partial(exgrad.optim.ExactAdam, betas=(0.0, 0.9)), 1),
    "ExactAdaGrad": (exgrad.optim.ExactAdaGrad, 12),
}


@pytest.fixture
def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    return model, (torch.randn(12, 3).double(), torch.randint(3, (12,)))


def losses_of(model, data):
    return F.cross_entropy(model(data[0]), data[1], reduction="none")


def shown_inverse(model, data, optimizer, steps=8):
    """The last step over its gradient."""
    for _ in range(steps):
        before = nn.utils.parameters_to_vector(model.parameters()).detach()
        model.zero_grad()
        getattr(optimizer, "backward", lambda losses: losses.mean().backward())(losses_of(model, data))
        gradient = nn.utils.parameters_to_vector([p.grad for p in model.parameters()])
        optimizer.step()
    return (before - nn.utils.parameters_to_vector(model.parameters()).detach()) / gradient


def dense_top(model, data, inverse):
    hessian = oracle.hessians(losses_of(model, data), model).mean(0)
    return float(torch.linalg.eigvalsh(inverse.sqrt()[:, None] * hessian * inverse.sqrt())[-1])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_diagonal_is_the_one_that_the_step_divides_by(problem, name):
    make, factor = OPTIMIZERS[name]
    optimizer = make(problem[0].parameters(), lr=0.01)
    inverse = shown_inverse(*problem, optimizer) / (0.01 * factor)
    value = sharpness.top_eigenvalue(*problem, optimizer=optimizer)
    assert value == pytest.approx(dense_top(*problem, inverse), rel=1e-6)


def test_parameters_outside_the_optimizer_or_the_layers_are_left_out(problem):
    model, _ = problem
    optimizer = optim.RMSprop(model[2].parameters(), lr=0.01)
    expected = dense_top(*problem, shown_inverse(*problem, optimizer).abs() / 0.01)
    for layers in (None, "2"):
        value = sharpness.top_eigenvalue(*problem, optimizer=optimizer, layers=layers)
        assert value == pytest.approx(expected, rel=1e-6)


def test_refusals(problem):
    model, _ = problem
    for optimizer, message in [
        (optim.Adam(model.parameters()), "Take a step first"),
        (optim.Adagrad(model.parameters(), initial_accumulator_value=0), "Take a step first"),
        (optim.LBFGS(model.parameters()), "LBFGS"),
        (exgrad.optim.KFAC(model.parameters()), "KFAC"),
        (optim.SGD(nn.Linear(1, 1).parameters()), "another model"),
        ("adam", "a str"),
    ]:
        with pytest.raises(exgrad.ExgradError, match=message):
            sharpness.top_eigenvalue(*problem, optimizer=optimizer)
