import math
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.stats import wasserstein_distance
from torch import nn

from exgrad import Curvature, ExgradError
from exgrad.sharpness import gradient_noise_scale, hessian_trace, spectral_density
from tests.sharpness import dense


@pytest.mark.parametrize("name", dense.NAMES)
def test_exact_trace_and_noise_scale_match_dense(name):
    model, data, loss = problem = dense.problem(name)
    trace = hessian_trace(model, data, loss=loss, chunk_size=4)
    assert (trace.value, trace.stderr) == (approx(dense.moments(name)[0].trace().item(), rel=1e-10), 0)
    gradients = problem.gradients()
    noise_scale = gradients.var(0, correction=0).sum() / gradients.mean(0).square().sum()
    measured = gradient_noise_scale(model, data, loss=loss, chunk_size=4, unbiased=False)
    assert measured == approx(noise_scale.item(), rel=1e-10)


def test_error_bars_cover_the_trace_at_the_stated_rate():
    (model, data, _), (mean, _) = dense.problem("tanh"), dense.moments("tanh")
    estimates = [hessian_trace(model, data, probes=30, seed=seed) for seed in range(200)]
    values, stderrs = np.array([(estimate.value, estimate.stderr) for estimate in estimates]).T
    misses = np.abs(values - mean.trace().item()) / stderrs
    # 68% and 95%, each give or take three standard deviations of a count out of 200.
    assert 0.58 <= np.mean(misses <= 1) <= 0.78
    assert 0.90 <= np.mean(misses <= 2) <= 0.99
    variance_of_one_probe = 2 * (mean.square().sum() - mean.diag().square().sum()).item()
    assert np.mean(stderrs**2) == approx(variance_of_one_probe / 30, rel=0.1)


def test_noise_scale_of_nearly_equal_float32_gradients():
    inputs = 100 + 0.01 * torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
    truth = inputs.double().var(0).sum() / inputs.double().mean(0).square().sum()
    model, data = nn.Linear(4, 1, bias=False), (inputs, torch.zeros(50))
    measured = gradient_noise_scale(model, data, loss=lambda outputs, _: outputs, chunk_size=8)
    assert measured == approx(truth.item(), rel=1e-3)


def test_the_unbiased_noise_scale_of_a_sample_can_exceed_its_size():
    gradients = torch.randn(50, 4000, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 0.1
    model, data = nn.Linear(4000, 1, bias=False).double(), (gradients, torch.zeros(50))
    measure = partial(gradient_noise_scale, model, loss=lambda outputs, _: outputs, chunk_size=16)
    gram = gradients @ gradients.T
    expected = gradients.var(0).sum() / ((gram.sum() - gram.trace()) / (50 * 49))
    assert measure(data) == approx(expected.item(), rel=1e-10)
    assert measure(data, unbiased=False) < 50 and expected == approx(1 / 0.1**2, rel=0.2)
    assert measure((torch.stack([gradients[0], -gradients[0] / 2]), torch.zeros(2))) == math.inf
    with pytest.raises(ExgradError, match="two or more"):
        measure((gradients[:1], torch.zeros(1)))


def test_noise_scale_of_some_layers():
    model, data, _ = problem = dense.problem("tanh")
    name, last = list(model.named_parameters())[-1]
    gradients = problem.gradients()[:, -last.numel() :]
    expected = gradients.var(0, correction=0).sum() / gradients.mean(0).square().sum()
    assert gradient_noise_scale(model, data, layers=name, unbiased=False) == approx(expected.item())


def test_noise_scale_without_a_mean_gradient():
    model, data, loss = dense.toy(scales=(1.0, -1.0))
    assert gradient_noise_scale(model, data, loss=torch.mul) == math.inf
    with pytest.raises(ExgradError, match="0/0"):
        gradient_noise_scale(model, data, loss=loss)


def test_density_of_a_diagonal_hessian_is_exact():
    """Signs weigh each eigenvector of a diagonal matrix equally, so no sampling error is left."""
    scales = torch.tensor([0, 0, 1, 1, 1, 2, 3, 5]).double()
    model, data = nn.Linear(8, 1, bias=False).double(), (scales.diag(), torch.zeros(8, 1).double())
    density = spectral_density(model, data, loss=dense.squared_error, probes=3, chunk_size=3)
    for eigenvalue, copies in zip(*(scales**2 / 4).unique(return_counts=True), strict=True):
        weight = density.weights[(density.nodes - eigenvalue).abs() < 1e-9].sum()
        assert weight.item() == approx(copies.item() / 8, abs=1e-10)


@pytest.mark.parametrize("max_bytes", [2**30, 24 * 24 * 8 * 7])
def test_density_matches_dense(max_bytes):
    (model, data, _), (mean, _) = dense.problem("tanh"), dense.moments("tanh")
    eigenvalues = torch.linalg.eigvalsh(mean)
    density = spectral_density(model, data, probes=30, max_bytes=max_bytes)
    assert density.weights.sum() == approx(1, abs=1e-12)
    assert (density.nodes[:, None] - eigenvalues).abs().amin(1).max() < 1e-8
    distance = wasserstein_distance(density.nodes, eigenvalues, density.weights)
    assert distance < 0.02 * (eigenvalues[-1] - eigenvalues[0])
    same_probes = hessian_trace(model, data, probes=30).value
    assert 24 * (density.weights @ density.nodes) == approx(same_probes, rel=1e-10)


def test_plot_has_unit_area_and_peaks_at_the_eigenvalue():
    from matplotlib.figure import Figure

    model, data, loss = dense.toy()
    ax = Figure().subplots()
    assert spectral_density(model, data, loss=loss).plot(ax) is ax
    x, y = ax.lines[0].get_data()
    assert (np.sum(np.diff(x) * y[1:]), x[y.argmax()]) == approx((1, 2), rel=1e-3)


def test_the_trace_holds_the_graph_of_one_batch_at_a_time(monkeypatch):
    alive, counts, trace = weakref.WeakSet(), [], Curvature.trace

    def counted(curvature):
        alive.add(curvature._matrices)
        counts.append(len(alive))
        return trace(curvature)

    monkeypatch.setattr(Curvature, "trace", counted)
    hessian_trace(nn.Linear(3, 2), (torch.randn(6, 3), torch.arange(6) % 2), chunk_size=2)
    assert counts == [1, 1, 1]
