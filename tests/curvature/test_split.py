"""`gauss_newton(mixing="split")`, against the shares that hooks would give."""

import pytest
import torch
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import check_curvature, check_every_curvature_quantity


@pytest.mark.parametrize("width", [3, 300], ids=["few outputs", "more than one pass takes"])
def test_each_column_is_shared_out_by_rows(k, width):
    m, x = k.chain(nn.Linear(k.d, 3), nn.BatchNorm1d(3), nn.Tanh()), k.vectors()
    hidden = m[0](x)
    outputs = m[1:](hidden) @ k.randn(3, width)
    deltas = torch.stack([torch.autograd.grad(z, hidden, retain_graph=True)[0] for z in outputs.sum(0)], 1)
    columns = (deltas[..., None] * x[:, None, None]).flatten(2)
    wrt = {"weight": m[0].weight}
    h = exgrad.gauss_newton(outputs.square().sum(1) / 2, outputs, wrt, mixing="split")
    check_every_curvature_quantity(h, columns.mT @ columns, wrt, 1e-8, 1e-5)


@pytest.mark.parametrize("samples", [None, 1])
def test_convolutions_before_a_batch_norm_have_kronecker_factors(k, samples):
    layers = [
        nn.Conv2d(2, 2, 3, padding=1),
        nn.BatchNorm2d(2),
        nn.ReLU(),
        nn.Conv2d(2, 2, 1),
        nn.BatchNorm2d(2),
    ]
    m, x = k.chain(*layers, nn.Flatten(), nn.Linear(32, k.c)), k.randn(k.n, 2, 4, 4)
    logits = m[5:](x + m[:5](x))
    u, _ = exgrad.gauss_newton(k.cross_entropy(logits), logits, m, samples=samples, mixing="split").columns()
    factors = u.kronecker_factors()
    assert [tuple(map(len, factors[f"{at}.weight"])) for at in (0, 3, 6)] == [(2, 18), (2, 2), (k.c, 32)]


def test_it_changes_nothing_in_eval_mode(k):
    m = k.chain(nn.Linear(k.d, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, k.c)).eval()
    losses = k.cross_entropy(logits := m(k.vectors()))
    h = exgrad.gauss_newton(losses, logits, m, mixing="split")
    check_curvature(h, oracle.gauss_newton(losses, logits, m), m, 1e-8)
