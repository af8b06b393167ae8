import pytest
import torch
from torch import nn

import exgrad
from exgrad.einsum import lazy
from tests.support import oracle
from tests.support.checks import check_curvature, check_every_quantity


def new_function():
    class Project(torch.autograd.Function):
        @staticmethod
        def forward(ctx, scale, x, weight):
            ctx.save_for_backward(x, weight)
            ctx.scale = scale
            return scale * x @ weight

        @staticmethod
        def backward(ctx, delta):
            x, weight = ctx.saved_tensors
            return None, ctx.scale * delta @ weight.T, ctx.scale * x.flatten(0, -2).T @ delta.flatten(0, -2)

    return Project


def factored(ctx, delta):
    return None, None, lazy("nti,nto->nio", ctx.saved_tensors[0], ctx.scale * delta)


def dense(ctx, delta):
    return None, None, ctx.scale * ctx.saved_tensors[0].mT @ delta


def run(function, time_major=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4)).double()
    model.weight = nn.Parameter(torch.randn(4, 2).double())
    hidden = model(torch.randn(5, 5, 3).double()).tanh()
    outputs = function.apply(0.5, hidden, model.weight)
    outputs = outputs.transpose(0, 1) if time_major else outputs
    return model, outputs.sin().sum((1, 2)), outputs


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("rule", [factored, dense])
def test_a_rule_makes_a_function_fast(rule, time_major):
    function = new_function()
    model, losses, outputs = run(function, time_major)
    with pytest.warns(exgrad.SlowPathWarning, match="'weight': Project has no rule"):
        assert exgrad.gradients(losses, model).slow_parameters == ["weight"]
    assert exgrad.register_rule(function)(rule) is rule
    g = exgrad.gradients(losses, model, strict=True)
    check_every_quantity(g, oracle.loop(losses, model), model, 1e-9)
    assert "Project" in g.explain()
    check_curvature(
        exgrad.gauss_newton(losses, outputs, model), oracle.gauss_newton(losses, outputs, model), model, 1e-8
    )


def test_hessians_need_the_promise_of_a_second_derivative():
    function = new_function()
    model, losses, _ = run(function)
    exgrad.register_rule(function)(factored)
    with pytest.raises(exgrad.ExgradError, match="twice_differentiable"):
        exgrad.hessians(losses, model)
    exgrad.register_rule(function, twice_differentiable=True)(factored)
    check_curvature(exgrad.hessians(losses, model), oracle.hessians(losses, model), model, 1e-8)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda ctx, delta: (None, delta), "3 arguments"),
        (lambda ctx, delta: (None, None, dense(ctx, delta)[2].sum(0)), r"\(5, 4, 2\)"),
    ],
)
def test_a_rule_that_returns_the_wrong_thing(rule, message):
    function = new_function()
    model, losses, _ = run(function)
    exgrad.register_rule(function)(rule)
    with pytest.raises(exgrad.ExgradError, match=message):
        exgrad.gradients(losses, model)


def test_check_finds_a_wrong_rule():
    function = new_function()
    model, losses, _ = run(function)
    exgrad.register_rule(function)(lambda ctx, delta: (None, None, 2 * dense(ctx, delta)[2]))
    result = exgrad.check(losses, model)
    assert not result.ok and result.errors["weight"] == pytest.approx(1) and result.errors["0.weight"] < 1e-12
    assert "FAILED" in str(result)


def test_only_functions_take_rules():
    with pytest.raises(exgrad.ExgradError, match=r"autograd\.Function"):
        exgrad.register_rule(nn.Linear)
