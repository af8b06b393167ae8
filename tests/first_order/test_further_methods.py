"""`select`, `squared_matvec`, the planner's choice as users see it, and progress on long exact calls."""

import pytest
import torch
from torch import nn

import exgrad
from exgrad import progress
from tests.support import oracle
from tests.support.checks import any_speed, curvature, dense_matrices, noise
from tests.support.oracle import assert_close, unflatten
from tests.zoo import CASES


def test_select_keeps_some_parameters(device):
    model, losses, _ = CASES["mlp_tanh"].build(5, device=device)
    g, expected = exgrad.gradients(losses, model), oracle.loop(losses, model)
    assert_close(
        g.select(["2.bias", "0.weight"]).stack(), {n: expected[n] for n in ("2.bias", "0.weight")}, 1e-9
    )
    with pytest.raises(exgrad.ExgradError, match=r"0\.weight"):
        g.select(["nothing"])


@pytest.mark.parametrize("kind", ["hessians", "gauss_newton"])
@pytest.mark.parametrize("name", ["cnn", "tied_head", "layer_used_twice", "batch_norm_training"])
def test_squared_matvec(name, kind, device):
    run = CASES[name].build(3, device=device)
    dense = dense_matrices(kind, *run)
    vector = noise(dense, dense.shape[1])
    with any_speed():
        actual = curvature(kind, *run).squared_matvec(unflatten(vector, run.model))
    assert_close(actual, unflatten((dense @ dense @ vector).sum(0), run.model), 1e-8)


def test_the_plan_flips_from_factored_to_formed_as_sequences_grow():
    layer = nn.Linear(64, 64, bias=False)
    plans = [exgrad.gradients(layer(torch.randn(8, t, 64)).sum((1, 2)), layer).explain() for t in (1, 4, 256)]
    assert ["factored" in plan for plan in plans] == [True, True, False]


@pytest.mark.parametrize(("patience", "shown"), [(0.0, True), (1e9, False)])
def test_a_long_exact_call_shows_progress_and_points_to_estimate(patience, shown, monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", patience)
    monkeypatch.setenv("COLUMNS", "200")
    model, losses, _ = CASES["mlp_deep_tanh"].build(3)
    exgrad.hessians(losses, model).norms()
    assert ("estimate()" in capsys.readouterr().err) == shown


def test_the_sketch_map_never_changes():
    """Saved trackers hold sketches, and later ones are compared with them."""
    weight, bias = torch.zeros(2, 3, requires_grad=True), torch.zeros(2, requires_grad=True)
    loss = (weight * torch.arange(6.0).view(2, 3)).sum() + (bias * torch.tensor([10.0, 20.0])).sum()
    sketch = exgrad.gradients(loss[None], [weight, bias]).sketch(400, seed=7)
    assert (20 * sketch[0, [0, 1, 2, 3, 300, 399]]).tolist() == pytest.approx([-27, 45, 27, 5, 35, 25])


def test_the_kronecker_map_never_changes():
    """Stores hold such sketches."""
    weight, bias = torch.zeros(2, 3, requires_grad=True), torch.zeros(2, requires_grad=True)
    loss = (weight * torch.arange(6.0).view(2, 3)).sum() + (bias * torch.tensor([10.0, 20.0])).sum()
    sketch = exgrad.gradients(loss[None], [weight, bias]).sketch(400, seed=7, kind="kronecker")
    assert (20 * sketch[0, [0, 1, 2, 3, 300, 399]]).tolist() == pytest.approx([15, -5, -5, 5, 5, -33])
