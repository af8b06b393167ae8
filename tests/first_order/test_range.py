"""Results are finite where the loop's are: past masked NaN, and with factors near the ends of float32's range."""

import pytest
import torch
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed, check_gradients

MASKED = {
    "masked_fill": lambda scores, mask, m: scores.masked_fill(mask, -torch.inf),
    "where": lambda scores, mask, m: torch.where(mask, -torch.inf, scores),
    "scaled": lambda scores, mask, m: scores.masked_fill(mask, -torch.inf) / 2,
    "filled from a parameter": lambda scores, mask, m: torch.where(mask, scores.detach() - torch.inf, m.w[0]),
}


@pytest.mark.parametrize("mask_with", MASKED)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    "scores", [lambda m, h: m.w, lambda m, h: h @ h.T, lambda m, h: h + m.w], ids=["w", "hh", "h+w"]
)
@pytest.mark.parametrize(
    "then", [lambda p, h: p, lambda p, h: p @ h, lambda p, h: h @ p], ids=["p", "ph", "hp"]
)
def test_a_fully_masked_softmax_row(k, mask_with, dim, scores, then):
    m = k.model(fc=nn.Linear(k.d, k.n), w=(k.n, k.n))
    hidden, mask = m.fc(k.vectors()), (k.randn(k.n, k.n) > 0.5).index_fill(1 - dim, k.arange(1), True)
    weights = MASKED[mask_with](scores(m, hidden), mask, m).softmax(dim).nan_to_num()
    losses = then(weights, hidden).sin().sum(1)
    expected = oracle.loop(losses, m)
    assert oracle.flatten(expected).isfinite().all()
    with any_speed():
        check_gradients(exgrad.gradients(losses, m), expected, m, 1e-9)


@pytest.mark.parametrize("positions", [1, 2])
@pytest.mark.parametrize(("inputs", "deltas"), [(1e20, 1e-25), (1e-25, 1e20), (1e15, 1e-24), (1e12, 1e-21)])
def test_factors_whose_squares_leave_the_range(device, positions, inputs, deltas):
    torch.manual_seed(0)
    layer = nn.Linear(200, 200, bias=False, device=device)
    x, slopes = (
        inputs * torch.randn(4, positions, 200).to(device),
        deltas * torch.randn(4, positions, 200).to(device),
    )
    exact = slopes.double().mT @ x.double()
    flat, g = exact.flatten(1), exgrad.gradients((layer(x) * slopes).sum((1, 2)), layer.weight)
    pairs = [
        (g.gram(), flat @ flat.T),
        (g[:2].gram(g), flat[:2] @ flat.T),
        (g.norms(), flat.norm(dim=1)),
        (g.second_moment(), exact.square().mean(0)),
        (g.variance(), exact.var(0, correction=0)),
        (g.outer_moments()[0], (exact @ exact.mT).mean(0)),
    ]
    for actual, expected in pairs:
        oracle.assert_close(actual, expected, 1e-4)


def test_gauss_newton_with_such_factors(device):
    torch.manual_seed(0)
    layer, x = nn.Linear(200, 200, bias=False, device=device), 1e20 * torch.randn(4, 200, device=device)
    outputs = (layer(x) * 1e-22)[:, :3]
    h = exgrad.gauss_newton(outputs.square().sum(1) / 2, outputs, layer.weight)
    squares = (x.double() * 1e-22).square()
    oracle.assert_close(h.trace(), 3 * squares.sum(1), 1e-4)
    oracle.assert_close(h.norms(), 3**0.5 * squares.sum(1), 1e-4)
    oracle.assert_close(h.diagonal()[:, 0], squares, 1e-4)


def test_faint_gradients_with_ordinary_factors_keep_the_factored_route(device):
    layer = nn.Linear(200, 200, bias=False, device=device)
    weights = torch.tensor([1, 1e-12, 0, 1e-30], device=device)
    g = exgrad.gradients(layer(torch.randn(4, 200, device=device)).sum(1) * weights, layer)
    assert g.norms()[2] == 0 and "factored" in g.explain("gram")
