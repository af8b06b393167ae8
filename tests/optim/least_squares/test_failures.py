"""A Levenberg-Marquardt step that fails leaves everything as it was, and its state can be stored."""

import io
from contextlib import contextmanager
from functools import partial
from itertools import count

import pytest
import torch

from exgrad import ConvergenceWarning, ExgradError
from exgrad.optim import LevenbergMarquardt
from tests.optim.least_squares.problems import half_square, points, poisson, regression, tanh_network
from tests.optim.problems import assert_same, snapshot, weights

X = points(30)


def started(steps=1, dtype=torch.float64, **options):
    model = tanh_network(dtype=dtype)
    optimizer = LevenbergMarquardt(model.parameters(), **options)
    for _ in range(steps):
        optimizer.step(partial(regression, model, X.to(dtype)))
    return model, optimizer


@contextmanager
def unchanged(model, optimizer):
    before = snapshot(model, optimizer), optimizer.param_groups[0]["damping"]
    yield
    assert_same((snapshot(model, optimizer), optimizer.param_groups[0]["damping"]), before)


@pytest.mark.parametrize("failing_call", [0, 1, 2])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_exception_in_the_closure(failing_call, error, dtype):
    (model, optimizer), calls = started(dtype=dtype, momentum=0.5), count()

    def closure():
        if next(calls) == failing_call:
            raise error
        return regression(model, X.to(dtype))

    with unchanged(model, optimizer), pytest.raises(error):
        optimizer.step(closure)
    assert optimizer.step(closure) > half_square(closure())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda r: r * torch.nan, "residual is not finite"),
        (lambda r: [r, r[:1] + torch.inf], "residual is not finite"),
        (lambda r: (r - r.detach()).sqrt(), "gradient or square is not finite"),
        (lambda r: r * 1e200, "gradient or square is not finite"),
        (lambda r: None, "returned NoneType"),
        (lambda r: r.tolist(), "returned list"),
        (lambda r: r.long(), "torch.int64"),
        (lambda r: r * 1j, "view_as_real"),
        (lambda r: r.detach(), "graph"),
        (lambda r: regression(tanh_network(), X), "another model"),
        (lambda r: [], "no residuals"),
        (lambda r: r[:0], "no residuals"),
        (lambda r: (r.sum().backward(inputs=[r]), r.square().sum().backward(), r)[-1], "freed"),
    ],
)
@pytest.mark.parametrize("steps", [0, 1])
def test_bad_residuals(spoil, message, steps):
    model, optimizer = started(steps)
    before = weights(model)
    with pytest.raises(ExgradError, match=message):
        optimizer.step(lambda: spoil(regression(model, X)))
    assert_same(weights(model), before)


def test_a_step_into_nan_is_shortened():
    p = torch.tensor([9.0], dtype=torch.float64, requires_grad=True)
    optimizer = LevenbergMarquardt([p], 1e-9)
    for _ in range(30):
        optimizer.step(lambda: p.log() + 2)
    assert p.log().item() == pytest.approx(-2)


@pytest.mark.parametrize("geodesic", [True, False])
def test_nan_after_every_step_warns(geodesic):
    (model, optimizer), calls = started(geodesic=geodesic), count()
    before = weights(model)
    with pytest.warns(ConvergenceWarning, match="not finite after any step"):
        optimizer.step(lambda: regression(model, X) * (torch.nan if next(calls) else 1))
    assert_same(weights(model), before)


@pytest.mark.parametrize(
    ("draw", "message"),
    [(lambda call: points(30, call), "different residuals"), (lambda call: X[call:], "shapes")],
)
def test_a_closure_that_changes_its_points(draw, message):
    (model, optimizer), calls = started(0), count()
    with unchanged(model, optimizer), pytest.raises(ExgradError, match=message):
        optimizer.step(lambda: regression(model, draw(next(calls))))


def test_no_closure_and_no_trainable_parameter():
    model, optimizer = started()
    for closure in (None, regression(model, X)):
        with unchanged(model, optimizer), pytest.raises(ExgradError, match="Pass a function"):
            optimizer.step(closure)
    with pytest.raises(ExgradError, match="No parameter requires"):
        optimizer.step(partial(regression, model.requires_grad_(False), X))


def test_a_problem_too_large_for_memory():
    p = torch.zeros(2_000_000, requires_grad=True)
    with pytest.raises(
        ExgradError, match=r"3,000,000 residuals and 2,000,000 parameter entries.*fewer points"
    ):
        LevenbergMarquardt([p]).step(lambda: p.sum() + torch.ones(3_000_000))


@pytest.mark.parametrize(
    ("name", "value"),
    [("damping", 0), ("damping", "1"), ("momentum", 1), ("geodesic", "yes"), ("lr", -1), ("max_bytes", 0)],
)
def test_invalid_hyper_parameters(name, value):
    with pytest.raises(ExgradError, match=f"{name} is "):
        started(0, **{name: value})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_state_dict_resumes_bit_for_bit(dtype):
    def train(model, optimizer):
        for seed in range(4):
            optimizer.step(partial(poisson, model, points(18, seed, dtype)))
        return weights(model)

    (model, optimizer), (twin, resumed) = started(2, dtype, momentum=0.8), started(0, dtype)
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    file.seek(0)
    for owner, saved in zip((twin, resumed), torch.load(file, weights_only=True), strict=True):
        owner.load_state_dict(saved)
    assert_same(train(twin, resumed), train(model, optimizer))
