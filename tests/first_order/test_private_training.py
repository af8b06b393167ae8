"""What differentially private training needs: a bound for each parameter, and batches with no example."""

import pytest
import torch
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.oracle import assert_close, flatten
from tests.zoo import CASES


@pytest.mark.parametrize(
    "name", ["cnn", "tied_head", "frozen_and_unused", "experts_chosen_by_mask", "gpt2_eval"]
)
def test_a_bound_for_each_parameter(device, name):
    model, losses, _ = CASES[name].build(5, device=device)
    loop = oracle.loop(losses, model)
    norms = {name: value.reshape(5, -1).norm(dim=1) for name, value in loop.items()}
    bounds = {name: 1.01 * float(value.median()) for name, value in norms.items()}
    bounds[next(iter(bounds))] = float("inf")
    scales = {name: torch.where(n > bounds[name], bounds[name] / n, 1) for name, n in norms.items()}
    expected = {name: torch.einsum("n,n...->n...", scales[name], value) for name, value in loop.items()}
    clipped = exgrad.gradients(losses, model).clip(bounds)
    assert_close(clipped.stack(), expected, 1e-9)
    assert_close(clipped.sum(), {name: value.sum(0) for name, value in expected.items()}, 1e-9)
    in_order = exgrad.gradients(losses, list(oracle.parameters_of(model).values())).clip(
        list(bounds.values())
    )
    assert_close(in_order.flat(), flatten(expected), 1e-9)


@pytest.mark.parametrize(
    ("bounds", "pattern"),
    [
        ({"weight": 1}, "lacks the keys"),
        ({"weight": 1, "bias": -1}, "negative"),
        ([1, 1], "mirror wrt"),
        (torch.ones(3), "Pass a number"),
    ],
)
def test_bad_bounds(bounds, pattern):
    model = nn.Linear(2, 1)
    with pytest.raises(exgrad.ExgradError, match=pattern):
        exgrad.gradients(model(torch.randn(3, 2)), model).clip(bounds)


@pytest.mark.parametrize("how", ["forward pass", "no graph", "mask"])
def test_an_empty_batch(k, how):
    m, x = k.chain(nn.Linear(k.d, k.c), nn.LayerNorm(k.c)), k.vectors()
    full = exgrad.gradients(k.cross_entropy(m(x)), m)
    if how == "mask":
        g = full[torch.zeros(k.n, dtype=torch.bool)]
    else:
        g = exgrad.gradients(k.cross_entropy(m(x[:0])) if how == "forward pass" else x[:0, 0], m)
    zeros = {name: torch.zeros_like(p) for name, p in m.named_parameters()}
    assert len(g) == 0 and list(g.chunks()) == []
    assert {name: value.shape for name, value in g.stack().items()} == {
        n: (0, *z.shape) for n, z in zeros.items()
    }
    assert g.flat().shape == (0, len(flatten(zeros, 0)))
    assert g.norms().shape == g.dot(zeros).shape == g.norms(per_parameter=True)["0.bias"].shape == (0,)
    assert (g.gram().shape, g.gram(full).shape, full.gram(g).shape) == ((0, 0), (0, k.n), (k.n, 0))
    assert g.sketch(7).shape == g.sketch(7, kind="kronecker").shape == (0, 7)
    for total in (g.sum(), g.sum(x[:0, 0]), g.clip(1).sum(), g.clip(dict.fromkeys(zeros, 1)).sum()):
        torch.testing.assert_close(total, zeros, rtol=0, atol=0)
    for mean in ("mean", "second_moment", "moments", "variance", "outer_moments", "kronecker_factors"):
        with pytest.raises(exgrad.ExgradError, match="empty"):
            getattr(g, mean)()
    assert "0.weight" in g.explain()
