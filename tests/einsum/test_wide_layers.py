"""Factored routes, slices and the convolution kernels, which tiny models never reach."""

import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import LargestTensor, any_speed, check_every_quantity, check_gradients
from tests.support.oracle import assert_close, flatten, unflatten
from tests.support.plain_matrices import jacobian, score
from tests.support.wide_layers import WIDE, standardised, with_weight

pytestmark = pytest.mark.usefixtures("seeded_float64")


@pytest.mark.parametrize("name", WIDE)
def test_every_quantity_in_float32(name):
    torch.set_default_dtype(torch.float32)
    losses, wrt = WIDE[name](5)
    check_every_quantity(exgrad.gradients(losses, wrt), oracle.loop(losses, wrt), wrt, 1e-4)


@pytest.mark.parametrize("name", ["convolution", "grouped", "weight_norm", "lora", "joined", "experts"])
def test_in_small_slices(name):
    losses, wrt = WIDE[name](2)
    check_gradients(exgrad.gradients(losses, wrt, max_bytes=30_000), oracle.loop(losses, wrt), wrt, 1e-9)


@pytest.mark.parametrize("name", WIDE)
def test_survives_a_step_and_pickling(name):
    losses, wrt = WIDE[name](3)
    g, expected = exgrad.gradients(losses, wrt), oracle.loop(losses, wrt)
    with torch.no_grad():
        for parameter in oracle.parameters_of(wrt).values():
            parameter.add_(1)
    assert_close(pickle.loads(pickle.dumps(g)).stack(), expected, 1e-9)


# Torch's own second derivative of the fused weight norm is wrong, so it is no reference.
@pytest.mark.parametrize("name", [name for name in WIDE if not name.startswith("weight_norm")])
def test_second_derivatives(name):
    losses, wrt = WIDE[name](3)
    flat = flatten(oracle.loop(losses, wrt, create_graph=True))
    norms, vector = exgrad.gradients(losses, wrt, create_graph=True).norms(), torch.randn(flat.shape[1])
    assert_close(jacobian(norms.sum(), wrt), jacobian(flat.norm(dim=1).sum(), wrt), 1e-8)
    # The orthogonal map has no rule, so each example's gradient has a graph of its own, and takes a pass of its own.
    with any_speed() if name == "orthogonal" else nullcontext():
        products = exgrad.hessians(losses, wrt).matvec(unflatten(vector, wrt))
    assert_close(flatten(products), jacobian(flat @ vector, wrt), 1e-8)


@pytest.mark.parametrize("make", [F.normalize, standardised])
def test_a_normalised_weight_needs_no_dense_gradients(make):
    count, width = 32, 128
    losses, wrt = with_weight(lambda w: make(w), 1, w=(width, width))(count)
    with LargestTensor() as largest:
        norms = exgrad.gradients(losses, wrt, max_bytes=2**20).norms()
    assert_close(norms, jacobian(losses, wrt).norm(dim=1), 1e-9)
    assert largest.bytes < count * width**2 * 8 / 2


def test_one_forward_pass_per_example_keeps_little():
    model = nn.Linear(32, 32)
    losses = torch.stack([score(model(torch.randn(3 + row % 4, 32))).mean() for row in range(48)])
    g = exgrad.gradients(losses, model)
    assert_close(g.stack(), oracle.loop(losses, model), 1e-9)
    assert len(pickle.dumps(g)) < 1.5 * g.flat().nbytes


LAYOUTS = {
    "plain": lambda: torch.randn(256, 384),
    "transposed": lambda: torch.randn(384, 256).T,
    "window": lambda: torch.randn(256, 500)[:, 7:391],
    "strided": lambda: torch.randn(256, 768)[:, ::2],
    "equal_rows": lambda: torch.randn(384).expand(256, 384),
    "overlapping": lambda: torch.randn(639).unfold(0, 384, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_products_of_any_layout(layout):
    """A plain sum as the loss gives a δ whose strides are zero."""
    torch.set_default_dtype(torch.float32)
    inputs, weight = LAYOUTS[layout](), torch.randn(384, 320, requires_grad=True)
    g = exgrad.gradients((inputs @ weight).sum(1), weight)
    assert_close(g.gram(), 320 * inputs @ inputs.T, 1e-4)
    assert_close(g.sum(), inputs.sum(0)[:, None].expand(-1, 320), 1e-4)
    assert_close(g.dot(weight.detach()), (inputs @ weight).sum(1), 1e-4)
