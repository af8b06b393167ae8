"""Levenberg-Marquardt's steps against dense linear algebra, and its minima against SciPy's."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares
from torch import nn

from exgrad import SlowPathWarning
from exgrad.optim import LevenbergMarquardt
from tests.optim.least_squares.problems import (
    assert_relatively_near,
    damped_step,
    derivative,
    flat,
    half_square,
    linearize,
    movement,
    points,
    poisson,
    regression,
    tanh_network,
    wave,
)
from tests.optim.problems import assert_same, weights

BOTH_SIDES = pytest.mark.parametrize("count", [9, 60], ids=["wide", "tall"])


@pytest.mark.parametrize("count", [1, 9, 24, 25, 26, 60])  # the network has 25 parameter entries
@pytest.mark.parametrize("residuals", [regression, poisson])
@pytest.mark.parametrize("max_bytes", [2**28, 1400])
def test_a_step_is_the_damped_gauss_newton_step(count, residuals, max_bytes):
    model = tanh_network()
    closure = partial(residuals, model, points(count))
    r, jacobian = linearize(model, closure)
    optimizer = LevenbergMarquardt(model.parameters(), 0.7, geodesic=False, max_bytes=max_bytes)
    before = weights(model)
    with torch.no_grad():
        loss = optimizer.step(closure)
    assert isinstance(loss, float) and loss == pytest.approx(half_square(r), rel=1e-12)
    assert_relatively_near(weights(model) - before, damped_step(jacobian, r, 0.7))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_many_parameters_are_summed_in_bands():
    model = tanh_network(width=70)
    closure = partial(regression, model, points(300))
    r, jacobian = linearize(model, closure)
    moved = movement(model, LevenbergMarquardt(model.parameters(), 5.0, geodesic=False), closure)
    assert_relatively_near(moved, damped_step(jacobian, r, 5.0))


def _with_derivative(model, x):
    x = x.clone().requires_grad_()
    u = model(x)
    return torch.stack([derivative(u[:, 0], x)[:, 0] + u[:, 1], u[:, 2] - 1], dim=1)


FORMS = {
    "vectors": regression,
    "transposed": lambda model, x: regression(model, x).T,
    "flattened": lambda model, x: regression(model, x).flatten(),
    "end to end": lambda model, x: torch.cat(regression(model, x).unbind(1)),
    "grid": lambda model, x: regression(model, x.view(3, -1, 2)),
    "tuple": lambda model, x: regression(model, x).unbind(1),
    "product": lambda model, x: model[:2](x) @ model[2](x.repeat(1, 3)[:2]).repeat(1, 2).T - 1,
    "derivatives": _with_derivative,
    "one number": lambda model, x: regression(model, x).mean(),
    "penalty and empty": lambda model, x: [regression(model, x), 0.1 * model[0].weight, model(x[:0])],
    "part of the model": lambda model, x: [model[:2](x)[:, 0], regression(model, x)],
}


@pytest.mark.parametrize("count", [3, 42])
@pytest.mark.parametrize("form", FORMS)
def test_residuals_of_any_shape_take_the_fast_path(form, count):
    model = tanh_network(outputs=3)
    closure = partial(FORMS[form], model, points(count))
    optimizer = LevenbergMarquardt(model.parameters(), 2.0, geodesic=False, adapt_damping=False)
    for _ in range(2):
        r, jacobian = linearize(model, closure)
        assert_relatively_near(movement(model, optimizer, closure), damped_step(jacobian, r, 2.0))


@BOTH_SIDES
def test_blocks_that_no_parameter_reaches_only_add_to_the_loss(count):
    model, x = tanh_network(), points(count)
    r, jacobian = linearize(model, partial(regression, model, x))
    optimizer, before = LevenbergMarquardt(model.parameters(), 1.0, geodesic=False), weights(model)
    loss = optimizer.step(
        lambda: [torch.ones(2), regression(model, x), 2 * torch.ones(3, requires_grad=True)]
    )
    assert loss == pytest.approx(half_square(r) + 7)
    assert_relatively_near(weights(model) - before, damped_step(jacobian, r, 1.0))


def test_residuals_that_mix_points_are_exact_and_warn():
    model = tanh_network()

    def closure():
        return regression(model, points(29))[:, 0].cumsum(0)

    r, jacobian = linearize(model, closure)
    with pytest.warns(SlowPathWarning):
        moved = movement(model, LevenbergMarquardt(model.parameters(), 50.0, geodesic=False), closure)
    assert_relatively_near(moved, damped_step(jacobian, r, 50.0))


@BOTH_SIDES
def test_geodesic_acceleration(count):
    model = tanh_network()
    twin, x = copy.deepcopy(model), points(count)
    r, jacobian = linearize(model, partial(poisson, model, x))
    velocity = damped_step(jacobian, r, 3.0)
    nn.utils.vector_to_parameters(weights(model) + 0.1 * velocity, twin.parameters())
    bend = 2 / 0.1 * ((flat(poisson(twin, x)).detach() - r) / 0.1 - jacobian @ velocity)
    moved = movement(model, LevenbergMarquardt(model.parameters(), 3.0), partial(poisson, model, x))
    assert_relatively_near(moved - velocity, damped_step(jacobian, bend, 3.0) / 2, 1e-7)


@BOTH_SIDES
def test_momentum_is_that_of_spring(count):
    model, direction = tanh_network(), torch.zeros(25, dtype=torch.float64)
    options = {"geodesic": False, "adapt_damping": False, "momentum": 0.6, "lr": 0.2}
    optimizer = LevenbergMarquardt(model.parameters(), 2.0, **options)
    for seed in range(3):
        closure = partial(poisson, model, points(count, seed))
        r, jacobian = linearize(model, closure)
        gram = jacobian @ jacobian.T + 2.0 * torch.eye(count)
        direction = 0.6 * direction - jacobian.T @ torch.linalg.solve(gram, r + 0.6 * jacobian @ direction)
        assert_relatively_near(movement(model, optimizer, closure), 0.2 * direction)


@BOTH_SIDES
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_groups_have_their_own_damping_and_rate(count, dtype):
    model, twin = tanh_network(dtype=dtype), tanh_network()
    r, jacobian = linearize(twin, partial(regression, twin, points(count)))
    groups = [{"params": model[0].parameters(), "damping": 4.0, "lr": 0.5}, {"params": model[2].parameters()}]
    optimizer = LevenbergMarquardt(groups, 0.5, geodesic=False)
    moved = movement(model, optimizer, partial(regression, model, points(count, dtype=dtype)))
    in_first = torch.arange(25) < 18
    expected = damped_step(jacobian, r, torch.where(in_first, 4.0, 0.5)) * torch.where(in_first, 0.5, 1)
    assert_relatively_near(moved, expected, 1e-8 if dtype == torch.float64 else 1e-5)
    first, second = (group["damping"] for group in optimizer.param_groups)
    assert first != 4 and first / second == pytest.approx(8)


def test_frozen_unused_and_added_parameters():
    model, spare = tanh_network(), torch.ones(2, dtype=torch.float64, requires_grad=True)
    closure = partial(regression, model, points(30))
    model[2].bias.requires_grad_(False)
    optimizer = LevenbergMarquardt([spare, *model[2].parameters()])
    assert movement(model, optimizer, closure).nonzero().flatten().tolist() == list(range(18, 24))
    optimizer.add_param_group({"params": model[0].parameters()})
    assert movement(model, optimizer, closure).nonzero().flatten().tolist() == list(range(24))
    assert (spare == 1).all()


def test_a_million_parameters_are_solved_over_the_residuals():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 1000), nn.Tanh(), nn.Linear(1000, 1000), nn.Tanh(), nn.Linear(1000, 1))
    optimizer = LevenbergMarquardt(model.double().parameters())
    losses = [optimizer.step(partial(regression, model, points(5))) for _ in range(6)]
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("count", [16, 200])
def test_float32_steps_are_accurate_on_unscaled_inputs(count):
    x = (points(count) * torch.tensor([1e3, 1e-1])).float()
    targets, moves = wave(points(count)).float(), []
    for dtype in (torch.float32, torch.float64):
        model = nn.Linear(2, 1).to(dtype) if count > 100 else tanh_network(dtype=dtype, width=12)
        nn.utils.vector_to_parameters(
            torch.linspace(-1e-3, 1e-3, len(weights(model)), dtype=dtype), model.parameters()
        )
        optimizer = LevenbergMarquardt(model.parameters(), 1.0, geodesic=False, lr=0.01)
        moves.append(movement(model, optimizer, lambda m=model, t=dtype: m(x.to(t)) - targets))
    assert_relatively_near(*moves, 1e-3)


def _times(count):
    return torch.arange(1, count + 1, dtype=torch.float64)


def _brown_dennis(p):
    t = _times(20) / 5
    return (p[0] + t * p[1] - t.exp()) ** 2 + (p[2] + p[3] * t.sin() - t.cos()) ** 2


def _noisy(values):
    return values * (1 + 0.01 * torch.randn(len(values), generator=torch.Generator().manual_seed(0)))


# Most are from Moré, Garbow and Hillstrom (1981), with their starting points. The last two have made-up data.
CLASSICS = {
    "rosenbrock": (lambda p: [10 * (p[1] - p[0] ** 2), 1 - p[0]], [-1.2, 1]),
    "freudenstein-roth": (
        lambda p: [p[0] - 13 + ((5 - p[1]) * p[1] - 2) * p[1], p[0] - 29 + ((p[1] + 1) * p[1] - 14) * p[1]],
        [0.5, -2],
    ),
    "powell-badly-scaled": (lambda p: [1e4 * p[0] * p[1] - 1, (-p).exp().sum() - 1.0001], [0, 1]),
    "brown-badly-scaled": (lambda p: torch.stack([p[0] - 1e6, p[1] - 2e-6, p[0] * p[1] - 2]), [1, 1]),
    "beale": (lambda p: torch.tensor([1.5, 2.25, 2.625]) - p[0] * (1 - p[1] ** _times(3)), [1, 1]),
    "jennrich-sampson": (lambda p: 2 + 2 * _times(10) - (_times(10)[:, None] * p).exp().sum(1), [0.3, 0.4]),
    "powell-singular": (
        lambda p: [
            p[0] + 10 * p[1],
            5**0.5 * (p[2] - p[3]),
            (p[1] - 2 * p[2]) ** 2,
            10**0.5 * (p[0] - p[3]) ** 2,
        ],
        [3, -1, 0, 1],
    ),
    "brown-dennis": (_brown_dennis, [25, 5, -5, -1]),
    "thermistor": (
        lambda p: (
            p[0] * (p[1] / (45 + 5 * _times(16) + p[2])).exp()
            - _noisy(0.0056 * (6181 / (390 + 5 * _times(16))).exp())
        ),
        [0.02, 4000, 250],
    ),
    "saturation": (
        lambda p: (
            p[0] * (1 - (-p[1] * 50 * _times(14)).exp()) - _noisy(240 * (1 - (-0.0275 * _times(14)).exp()))
        ),
        [500, 1e-4],
    ),
}


@pytest.mark.parametrize("geodesic", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", CLASSICS)
def test_classic_minima_match_scipy(name, geodesic):
    residuals, start = CLASSICS[name]
    tolerances = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    expected = least_squares(
        lambda p: flat(residuals(torch.from_numpy(p))).numpy(), start, "3-point", max_nfev=5000, **tolerances
    )
    p = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    fit = LevenbergMarquardt([p], geodesic=geodesic).minimize(lambda: residuals(p))
    assert fit.converged and fit.steps < (100 if geodesic else 400), fit
    assert fit.cost == pytest.approx(expected.cost, rel=1e-9, abs=1e-20)
    np.testing.assert_allclose(p.detach(), expected.x, rtol=1e-5, atol=1e-4 if "singular" in name else 0)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-4), (torch.float32, 3e-4)])
def test_defaults_solve_poisson(dtype, bound):
    model, x = tanh_network(dtype=dtype, width=24), points(300, dtype=dtype)
    optimizer = LevenbergMarquardt(model.parameters())
    losses = [optimizer.step(partial(poisson, model, x)) for _ in range(60)]
    assert losses == sorted(losses, reverse=True)
    assert regression(model, points(500, seed=1, dtype=dtype)).abs().max() < bound


def test_corrections_keep_steps_long():
    """After as many Jacobians, the loss is far below that of plain steps."""

    def final_loss(geodesic):
        model = tanh_network(width=16)
        optimizer = LevenbergMarquardt(model.parameters(), geodesic=geodesic)
        return [optimizer.step(partial(regression, model, points(150))) for _ in range(50)][-1]

    assert final_loss(True) < final_loss(False) / 100


def test_points_drawn_inside_the_closure_stay_the_same_within_a_step():
    def run(inside):
        torch.manual_seed(0)
        model = tanh_network(width=16)
        optimizer = LevenbergMarquardt(model.parameters(), momentum=0.9)
        for _ in range(40):
            x = None if inside else torch.rand(30, 2, dtype=torch.float64)
            optimizer.step(
                lambda x=x: regression(model, torch.rand(30, 2, dtype=torch.float64) if inside else x)
            )
        assert regression(model, points(200)).abs().mean() < 0.01
        return weights(model)

    assert_same(run(True), run(False))


@pytest.mark.parametrize(("damping", "lr"), [(1e-40, 1), (1e25, 1), (1e-6, 2.5)])
def test_any_first_damping_recovers(damping, lr):
    model = tanh_network()
    optimizer = LevenbergMarquardt(model.parameters(), damping, lr=lr)
    losses = [optimizer.step(partial(regression, model, points(40))) for _ in range(60)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / (100 if lr == 1 else 2)


def test_steps_at_the_minimum_stay_there_and_can_leave_it():
    p = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = LevenbergMarquardt([p])
    assert [optimizer.step(lambda: p.sinh()) for _ in range(40)] == [0] * 40
    for _ in range(30):
        optimizer.step(lambda: p.sinh() - 20)
    assert_relatively_near(p.detach().sinh(), torch.full((2,), 20.0))
