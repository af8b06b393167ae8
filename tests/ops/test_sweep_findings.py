"""What the sweep over torch's database of operations has found."""

import pytest
import torch

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed, check_curvature, check_gradients

pytestmark = pytest.mark.usefixtures("seeded_float64")


@pytest.mark.parametrize(
    "function",
    [lambda x, w: x[:, :0] @ w.narrow(1, 0, 0).flatten(), lambda x, w: (x @ w.T).sgn().sum(1)],
    ids=["empty_shared_tensor", "immutable_zero_gradient"],
)
def test_a_gradient_that_is_nothing(function):
    x, wrt = torch.randn(3, 4), {"w": torch.randn(2, 4, requires_grad=True)}
    losses = (function(x, wrt["w"]) + x @ wrt["w"][0]).sin()
    check_gradients(exgrad.gradients(losses, wrt), oracle.loop(losses, wrt), wrt, 1e-9)


@pytest.mark.parametrize("dim", [0, 1])
def test_hessians_through_logcumsumexp_where_a_gradient_is_zero(dim):
    x, wrt = torch.randn(5, 5, 2), {"w": torch.randn(2, requires_grad=True)}
    losses = (x @ wrt["w"]).logcumsumexp(dim)[:, :3].sin().sum(1)
    written_out = (x @ wrt["w"]).exp().cumsum(dim).log()[:, :3].sin().sum(1)
    with any_speed():
        check_curvature(exgrad.hessians(losses, wrt), oracle.hessians(written_out, wrt), wrt, 1e-8)


@pytest.mark.parametrize(
    "place",
    [
        lambda rows, scalar: rows.select_scatter(scalar, 0, 2),
        lambda rows, scalar: rows.index_put((torch.tensor(2),), scalar),
        lambda rows, scalar: torch.stack([*rows[:2], scalar, *rows[3:]]),
        lambda rows, scalar: rows.where(torch.arange(5) != 2, scalar),
    ],
    ids=["select_scatter", "index_put", "stack", "where"],
)
def test_a_scalar_that_one_example_owns(place):
    wrt = {"w": torch.randn(2, requires_grad=True), "v": torch.randn(2, requires_grad=True)}
    losses = place(torch.randn(5, 2) @ wrt["w"], (torch.randn(2) * wrt["v"]).sum().tanh()).sin()
    with any_speed():
        check_gradients(exgrad.gradients(losses, wrt), oracle.loop(losses, wrt), wrt, 1e-9)
        check_curvature(exgrad.hessians(losses, wrt), oracle.hessians(losses, wrt), wrt, 1e-8)
