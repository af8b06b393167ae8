"""`estimate("fro", outputs=...)`, against dense Hessians."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed, count_passes
from tests.support.oracle import assert_close
from tests.zoo import CASES

LOSSES = {
    "cross-entropy": lambda k, y: k.cross_entropy(y),
    "not convex": lambda k, y: (3 * (y - k.randn(*y.shape))).square().log1p().sum(1),
    "no closed form": lambda k, y: 1 - F.cosine_similarity(y, k.randn(*y.shape)),
    "some ignored": lambda k, y: F.cross_entropy(y, k.arange(k.n) % 2, reduction="none", ignore_index=1),
}


def norms(losses, model):
    return oracle.hessians(losses, model).flatten(1).norm(dim=1)


def draws(h, seeds, **options):
    return map(torch.stack, zip(*(h.estimate("fro", seed=s, **options) for s in range(seeds)), strict=True))


@pytest.mark.parametrize("probes", [2, 16])
@pytest.mark.parametrize("loss", LOSSES)
def test_it_is_exact_where_the_hessian_is_the_gauss_newton_matrix(k, loss, probes):
    m = k.chain(nn.Linear(k.d, k.c))
    losses = LOSSES[loss](k, logits := m(k.vectors()))
    value, stderr = exgrad.hessians(losses, m).estimate("fro", probes=probes, outputs=logits)
    assert_close(value, norms(losses, m), 1e-8)
    assert stderr.max() < 1e-8 * value.max()


@pytest.mark.parametrize("classes", [4, 40], ids=["exact columns", "sampled columns"])
def test_the_error_is_far_smaller_and_the_bars_hold(k, classes):
    m = k.chain(nn.Linear(k.d, 8), nn.Tanh(), nn.Linear(8, classes))
    x, labels, optimizer = k.randn(24, k.d), k.randint(3, 24), torch.optim.Adam(m.parameters(), 0.05)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(m(x), labels).backward()
        optimizer.step()
    losses = F.cross_entropy(logits := m(x[:6]), labels[:6], reduction="none")
    h, exact = exgrad.hessians(losses, m), norms(losses, m)
    (plain, _), (values, stderrs) = draws(h, 8, probes=16), draws(h, 24, probes=16, outputs=logits)
    errors = values / exact - 1
    assert errors.square().mean().sqrt() < (plain / exact - 1).square().mean().sqrt() / 5
    assert errors.mean().abs() < errors.std() / 2
    assert ((values - exact).abs() <= 2 * stderrs).double().mean() > 0.8
    assert 0.7 < (stderrs / exact).norm() / errors.norm() < 1.4


@pytest.mark.parametrize(
    "name", ["cnn", "tied_head", "time_major", "frozen_and_unused", "self_attention_fused", "rows_permuted"]
)
@pytest.mark.parametrize("batch_size", [1, 3])
def test_other_models(device, name, batch_size):
    model, losses, outputs = CASES[name].build(batch_size, device=device)
    twin, reference, _ = CASES[name].build(batch_size, device=device, primitive=True)
    value, stderr = exgrad.hessians(losses, model).estimate("fro", probes=24, outputs=outputs)
    exact = norms(reference, twin)
    assert ((value - exact).abs() <= 5 * stderr + 1e-9 * exact).all() and (stderr < 0.15 * exact).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("twist", ["examples mix", "a penalty around the outputs", "earlier outputs"])
def test_it_stays_unbiased_where_gauss_newton_is_a_poor_guide(k, twist):
    m = k.chain(
        nn.Linear(k.d, 3), nn.BatchNorm1d(3) if twist == "examples mix" else nn.Tanh(), nn.Linear(3, k.c)
    )
    hidden = m[0](k.vectors())
    losses = k.cross_entropy(logits := m[1:](hidden))
    losses = losses + m[0].weight.square().sum() * (twist == "a penalty around the outputs")
    with any_speed():
        outputs = hidden if twist == "earlier outputs" else logits
        value, stderr = exgrad.hessians(losses, m).estimate("fro", probes=48, outputs=outputs)
    exact = norms(losses, m)
    assert ((value - exact).abs() <= 5 * stderr).all() and (stderr < 0.15 * exact).all()


def test_a_broken_example_stays_in_its_row(k):
    m, x = k.chain(nn.Linear(k.d, 3), nn.Tanh(), nn.Linear(3, k.c)), k.vectors()
    x[2, 0] = torch.nan
    losses = k.cross_entropy(logits := m(x))
    value, _ = exgrad.hessians(losses, m).estimate("fro", probes=8, outputs=logits)
    assert value.isnan().tolist() == [False, False, True, False, False]


def test_a_convolution_needs_one_pass_for_each_product(k):
    """Wide enough for the kernel that folds the examples into groups, which would hide whose rows are whose."""
    m = k.chain(nn.Conv2d(16, 16, 1), nn.Tanh(), nn.Conv2d(16, 16, 3, padding=1)).float()
    hidden = m[0](k.randn(8, 16, 8, 8).float())
    h, passes = exgrad.hessians(m[1:](hidden).mean((2, 3)).logsumexp(1), m), count_passes(hidden)
    h.estimate("fro", probes=4)
    assert len(passes) == 1 + 4


def test_bad_use(k):
    m = k.chain(nn.Linear(k.d, k.c))
    losses = k.cross_entropy(logits := m(k.vectors()))
    h = exgrad.hessians(losses, m)
    for curvature, what, outputs, message in [
        (exgrad.gauss_newton(losses, logits, m), "fro", logits, "from exgrad.hessians"),
        (h, "fro", logits.detach(), "without a graph"),
        (h, "fro", logits.softmax(1), "not computed from outputs"),
    ]:
        with pytest.raises(exgrad.ExgradError, match=message):
            curvature.estimate(what, probes=4, outputs=outputs)
    assert h.estimate("fro", probes=1, outputs=logits).stderr.isinf().all()
    losses.sum().backward()
    with pytest.raises(exgrad.ExgradError, match="backward"):
        h.estimate("fro", probes=4, outputs=logits)
