"""Steps do not depend on units, and `minimize` says "converged" at minima only."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares

from exgrad import ConvergenceWarning, ExgradError
from exgrad.optim import LevenbergMarquardt
from tests.optim.least_squares.problems import (
    half_square,
    movement,
    points,
    regression,
    tanh_network,
)

T = torch.linspace(0, 4, 21, dtype=torch.float64)
NOISE = 1 + 0.01 * torch.randn(21, generator=torch.Generator().manual_seed(0)).double()


def fitted(residuals, start, dtype=torch.float64, **limits):
    p = torch.tensor(start, dtype=dtype, requires_grad=True)
    return LevenbergMarquardt([p]).minimize(lambda: residuals(p), **limits), p.detach()


def _impedance(p):
    return (p[0] ** -2 + (10 ** (1.5 * T + 1) * p[1]) ** 2).rsqrt()


# A model, its true parameters and a start.
CURVES = {
    "ohms and farads": (_impedance, [1e9, 1e-12], [5e8, 2e-12]),
    "nanoseconds": (lambda p: p[0] * (-1e-9 * T / p[1]).exp() + p[2], [1e4, 2e-9, 300], [1e3, 1e-9, 0]),
    "arrhenius": (lambda p: p[0] * (-p[1] / 8.314 / (300 + 20 * T)).exp(), [1e13, 8e4], [1e12, 7e4]),
    "saturation": (lambda p: p[0] * (1 - (-p[1] * 200 * T).exp()), [240, 5e-4], [500, 1e-4]),
    "thermistor": (lambda p: p[0] * (p[1] / (50 + 19 * T + p[2])).exp(), [0.0056, 6181, 345], [2, 4e5, 25e3]),
    "linear from ones": (lambda p: p[0] * 1e-9 + p[1] * 1e9 * T, [3e9, 2e-9], [1, 1]),
    "linear from zeros": (lambda p: p[0] * 1e-20 + p[1] * 1e20 * T, [3e20, 2e-20], [0, 0]),
}


@pytest.mark.parametrize("name", CURVES)
def test_curves_in_their_own_units_have_no_false_plateau(name):
    model, truth, start = CURVES[name]
    truth = torch.tensor(truth, dtype=torch.float64)
    measured, costs = model(truth) * NOISE, []
    expected = least_squares(
        lambda q: (model(torch.from_numpy(q) * truth) - measured).numpy(),
        np.ones(len(truth)),
        "3-point",
        **dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15),
    )
    fit, p = fitted(lambda p: model(p) - measured, start, max_steps=400)
    assert fit.converged and fit.cost == pytest.approx(half_square(model(p) - measured), rel=1e-14)
    assert fit.cost == pytest.approx(expected.cost, rel=1e-9)
    np.testing.assert_allclose(p / truth, expected.x, rtol=1e-5)

    p = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimizer = LevenbergMarquardt([p])
    while len(costs) < 2 or costs[-2] - costs[-1] > 1e-8 * costs[-2]:
        costs.append(optimizer.step(lambda: model(p) - measured))
    assert costs[-1] == pytest.approx(expected.cost, rel=1e-6)


@pytest.mark.parametrize("count", [5, 20], ids=["wide", "tall"])
@pytest.mark.parametrize("max_bytes", [2**28, 700])
def test_each_entry_may_have_any_unit(count, max_bytes):
    def path(units):
        model = tanh_network(width=2)
        named = dict(model.named_parameters())
        unit = dict(zip(named, units.split([p.numel() for p in named.values()]), strict=True))
        own = {name: (p.detach().flatten() / unit[name]).requires_grad_() for name, p in named.items()}

        def residuals():
            weights = {name: (own[name] * unit[name]).view_as(p) for name, p in named.items()}
            return regression(partial(torch.func.functional_call, model, weights), points(count))

        optimizer = LevenbergMarquardt(own.values(), max_bytes=max_bytes)
        return [optimizer.step(residuals) for _ in range(4)]

    units = 10 ** torch.linspace(-30, 30, 9, dtype=torch.float64).roll(4)
    assert path(units) == pytest.approx(path(torch.ones_like(units)), rel=1e-6)


@pytest.mark.parametrize("count", [9, 200], ids=["wide", "tall"])
def test_a_coefficient_in_other_units_is_fitted_beside_a_network(count):
    model, x = tanh_network(width=40), points(count)
    coefficients = torch.tensor([1e15, 1e-15], dtype=torch.float64, requires_grad=True)
    optimizer = LevenbergMarquardt([*model.parameters(), coefficients])
    for _ in range(12):
        optimizer.step(
            lambda: [regression(model, x), coefficients / coefficients.new_tensor([3e15, 2e-15]) - 1]
        )
    assert coefficients.tolist() == pytest.approx([3e15, 2e-15], rel=1e-3, abs=0)


@pytest.mark.parametrize("count", [9, 500], ids=["wide", "tall"])
def test_a_network_is_damped_evenly(count):
    model = tanh_network(width=100)
    closure = partial(regression, model, points(count))
    twin = tanh_network(width=100)
    plain = LevenbergMarquardt(twin.parameters(), scaled=False)
    expected = movement(twin, plain, partial(regression, twin, points(count)))
    moved = movement(model, LevenbergMarquardt(model.parameters()), closure)
    assert (moved / expected - 1).abs().quantile(0.9) < 0.05


MINIMA = {
    "exact": (lambda p: p[0] * (p[1] * T).exp() - 3 * (-2 * T).exp(), [1, 1], 0),
    "at the start": (lambda p: p - 1, [1, 1], 0),
    "at zero": (lambda p: p.sinh(), [1, 2], 0),
    "singular at zero": (lambda p: p**2, [1e-70, 2e-70], 0),
    "a zero coefficient": (lambda p: p[0] + p[1] * (T - 2) - 0.3 * (T - 2), [0, 0], 0),
    "under a large offset": (lambda p: (1e6 + p[0] * T) - (1e6 + 0.3 * T + 1e-10 * NOISE), [1], 0),
    "underdetermined": (lambda p: p.prod() - 5, [1, 1e9, 1e-9], 0),
    "redundant": (lambda p: p.prod() - torch.tensor([1, 3]), [1, 7], 1),
    "an unused entry": (lambda p: p[0] - torch.tensor([1, 3]), [0, 5], 1),
    "an entry for one point": (lambda p: p[torch.tensor([0, 0, 1])] - torch.tensor([1, 3, 9]), [0, 0], 1),
    "a vanishing slope": (lambda p: p**2 + 1, [3], 0.5),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", MINIMA)
def test_minima_of_every_kind_converge(name, dtype):
    residuals, start, cost = MINIMA[name]
    fit, _ = fitted(residuals, start, dtype)
    assert fit.converged and fit.steps < 120, fit
    assert fit.cost == pytest.approx(cost, rel=1e-13, abs=1e-17 if dtype == torch.float64 else 1e-6)


def _peak(p):
    return p[0] * (-(((T - p[1]) / p[2]) ** 2)).exp() + p[3] - (-((T - 2) ** 2)).exp()


def _rise(p):
    return p[0] * (1 - (-p[1] * (T + 1)).exp())


PLATEAUS = {
    "a saturated rate": (lambda p: _rise(p) - _rise([200, 0.5]), [1, 100]),
    "an underflowed rate": (lambda p: _rise(p) - _rise([200, 0.5]), [1, 1000]),
    "a peak far from the data": (_peak, [1, 500, 1, 0]),
    "a peak on one point": (_peak, [1, 2.001, 0.01, 0]),
    "a growth that only the last point feels": (lambda p: p[0] * (p[1] * T * 10).exp() - T.exp(), [1e-60, 4]),
    "a saddle": (lambda p: p.prod() * T - T, [0, 0]),
    "a valley without end": (lambda p: _rise(p) - (T + 1) ** 1.1, [1, 1]),
    "a slope without end": (lambda p: p.exp() + 1, [0]),
}


@pytest.mark.parametrize("name", PLATEAUS)
def test_a_plateau_is_left_or_reported(name, recwarn):
    fit, _ = fitted(*PLATEAUS[name], max_steps=60)
    assert fit.converged == (fit.cost < 1e-20), fit
    assert [warning.category for warning in recwarn] == [ConvergenceWarning] * (not fit.converged)


def test_a_valley_without_end_is_reported_where_rounding_stops_the_fit():
    with pytest.warns(ConvergenceWarning, match="no step lowers the cost"):
        fitted(lambda p: p[0] * (1 - (-p[1] * T.float()).exp()) - T.float() ** 1.1, [1, 1], torch.float32)


def test_heavy_damping_is_not_convergence():
    p = torch.ones(1, dtype=torch.float64, requires_grad=True)
    fit = LevenbergMarquardt([p], 1e40).minimize(lambda: p * T - 3 * T * NOISE)
    assert fit.converged and p.item() == pytest.approx(3 * (T @ (T * NOISE) / (T @ T)).item())


def test_the_limits():
    def residuals(p):
        return p[0] * (p[1] * T).exp() - 3 * (-2 * T).exp() * NOISE

    with pytest.warns(ConvergenceWarning, match="max_steps"):
        short, p = fitted(residuals, [1, 1], max_steps=2)
    assert (short.steps, short.converged, short.cost) == (2, False, pytest.approx(half_square(residuals(p))))
    loose, tight = (fitted(residuals, [1, 1], tolerance=tolerance)[0] for tolerance in (1e-2, None))
    assert loose.converged and loose.steps < tight.steps and loose.cost < 1.01 * tight.cost
    for limits in ({"max_steps": 0}, {"max_steps": 2.5}, {"tolerance": -1}):
        with pytest.raises(ExgradError, match=next(iter(limits))):
            fitted(residuals, [1, 1], **limits)
