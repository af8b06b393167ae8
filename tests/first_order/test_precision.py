"""Factored forms square the rounding error, so float32 needs care wherever terms cancel."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.oracle import assert_close, flatten


def in_both_precisions(model, losses):
    """exgrad in float32, and the loop in float64 on the very same numbers."""
    expected = flatten(oracle.loop(losses(model.float().double(), torch.float64), model))
    return exgrad.gradients(losses(model.float(), torch.float32), model), expected


@pytest.mark.parametrize("layer", ["linear", "used_twice", "convolution", "tied_embedding"])
def test_norms_when_contributions_nearly_cancel(k, layer):
    """Contributions cancel to a part in 300: a dense float32 gradient keeps five digits, its square two."""
    m = k.model(w=(96, 96))
    x, signal, ids = k.randn(k.n, 1, 96), k.randn(k.n, 1, 96), k.randint(96, k.n)
    gap = torch.tensor([3e-3, 1, 3e-3, 1e-2, 1], device=k.device)[:, None, None]
    if layer == "tied_embedding":
        x, signal = signal, F.one_hot(ids, 96)[:, None]
    x, signal = (
        torch.cat([x, x + gap * k.randn(k.n, 1, 96)], 1).float(),
        torch.cat([signal, -signal], 1).float(),
    )

    def losses(m, dtype):
        inputs, weights = x.to(dtype), signal.to(dtype)
        if layer == "tied_embedding":
            return (F.embedding(ids, m.w) * inputs[:, 0] + F.linear(inputs[:, 1], m.w) * weights[:, 1]).sum(1)
        outputs = {
            "linear": lambda: F.linear(inputs, m.w),
            "used_twice": lambda: torch.stack([F.linear(part, m.w) for part in inputs.unbind(1)], 1),
            "convolution": lambda: F.conv1d(inputs.mT, m.w[:, :, None]).mT,
        }[layer]()
        return (outputs * weights).sum((1, 2))

    g, expected = in_both_precisions(m, losses)
    norms = expected.norm(dim=1)
    for what, actual in {
        "norms": g.norms(),
        "norms per parameter": g.norms(per_parameter=True)["w"],
        "gram": g.gram().diagonal().sqrt(),
        "clip": g.clip(1e-3).flat().norm(dim=1) * norms / 1e-3,
    }.items():
        assert (actual / norms - 1).abs().max() < 1e-4, what
    assert_close(g[[0, 2]].second_moment()["w"].flatten(), expected[[0, 2]].square().mean(0), 1e-4)


def test_contributions_that_cancel_exactly_give_no_nan(k):
    m = k.adopt(nn.Linear(96, 96)).float()
    outputs = m(k.randn(64, 1, 96).float().repeat(1, 3, 1))
    weights = k.randn(64, 1, 96).float() * torch.tensor([[1.0], [-0.25], [-0.75]], device=k.device)
    norms = exgrad.gradients((outputs * weights).sum((1, 2)), m).norms()
    assert ((norms >= 0) & (norms < 1e-4)).all()  # each token's own contribution has a norm near 100


@pytest.mark.parametrize("positions", [(), (3,)], ids=["vectors", "sequences"])
def test_variance_of_similar_gradients(k, positions):
    m = k.adopt(nn.Linear(32, 16))
    x, signal = (
        (k.randn(*positions, size) + 3e-3 * k.randn(33, *positions, size)).float() for size in (32, 16)
    )
    g, expected = in_both_precisions(
        m, lambda m, dtype: (m(x.to(dtype)) * signal.to(dtype)).flatten(1).sum(1)
    )
    assert_close(g.variance(), oracle.unflatten(expected.var(0, correction=0), m), 1e-4)


def test_variance_of_equal_gradients_is_zero_and_never_negative(k):
    m = k.adopt(nn.Linear(32, 16)).float()
    g = exgrad.gradients((m(k.randn(1, 32).float().repeat(7, 1)) * k.randn(16).float()).sum(1), m)
    variance = flatten(g.variance(), 0)
    assert variance.min() >= 0
    assert variance.max() < 1e-10 * flatten(g.second_moment(), 0).max()


def test_norms_of_lopsided_factors(k):
    """The gradient is of ordinary size, but the square of one factor overflows and the other's underflows."""
    m = k.adopt(nn.Linear(32, 32, bias=False))
    x, signal = (1e22 * k.randn(k.n, 32)).float(), (1e-24 * k.randn(k.n, 32)).float()
    g, expected = in_both_precisions(m, lambda m, dtype: (m(x.to(dtype)) * signal.to(dtype)).sum(1))
    assert_close(g.norms(), expected.norm(dim=1), 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_parameters(k, dtype):
    m = k.chain(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, k.c)).to(dtype)
    losses = 10 * m(k.randn(k.n, 8, 64).to(dtype)).sum((1, 2))  # squared norms exceed float16's range
    g, expected = exgrad.gradients(losses, m), flatten(oracle.loop(losses, m)).double()
    assert_close(g.flat(), expected, 3e-2)
    assert_close(g.norms(), expected.norm(dim=1), 3e-2)
