"""A training step under torch.compile gives what the plain step gives, and exgrad's own code is not traced."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from exgrad.optim import ExactAdam
from exgrad.sharpness import Monitor
from tests.support.checks import any_speed


def losses_of(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


def reading(read):
    return lambda model, forward: lambda x, y: read(exgrad.gradients(forward(model, x, y), model))


def eigenvalues(model, forward):
    return lambda x, y: exgrad.hessians(forward(model, x, y), model).mean().eigenvalues()


def lazy_norms(model, forward):
    return lambda x, y: exgrad.einsum.lazy("ni,nj->nij", x, x).norm("n")


def optimizing(backward):
    def build(model, forward):
        optimizer = ExactAdam(model.parameters(), lr=0.01)

        def step(x, y):
            optimizer.zero_grad()
            backward(optimizer, forward(model, x, y))
            optimizer.step()
            return [parameter.detach().clone() for parameter in model.parameters()]

        return step

    return build


def monitoring(model, forward):
    monitor = Monitor(model)

    def step(x, y):
        losses = forward(model, x, y)
        readings = monitor.observe(losses)
        losses.mean().backward()
        return {**readings}

    return step


STEPS = {
    "norms": reading(lambda g: g.norms()),
    "clip": reading(lambda g: g.clip(0.1).sum()),
    "parts": reading(lambda g: g[1:3].select(["0.weight"]).gram()),
    "chunks": reading(lambda g: list(g.chunks(2))),
    "explain": reading(lambda g: "0.weight" in g.explain()),
    "eigenvalues": eigenvalues,
    "lazy": lazy_norms,
    "backward": optimizing(lambda optimizer, losses: optimizer.backward(losses)),
    "reduce": optimizing(lambda optimizer, losses: optimizer.reduce(losses).backward()),
    "monitor": monitoring,
}


def compare(build, forward):
    torch.manual_seed(0)
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    plain = build(copy.deepcopy(model), losses_of)
    compiled = torch.compile(build(model, forward), backend="aot_eager")
    for _ in range(3):
        x, y = torch.randn(5, 4, dtype=torch.float64), torch.randint(3, (5,))
        torch.testing.assert_close(compiled(x, y), plain(x, y))


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("name", STEPS)
def test_a_compiled_step_with_an_uncompiled_forward_pass_is_exact_and_fast(name):
    compare(STEPS[name], torch.compiler.disable(losses_of))


@pytest.mark.parametrize("name", ["norms", "backward", "monitor"])
def test_a_step_that_is_compiled_whole_is_exact(name):
    with any_speed():
        compare(STEPS[name], losses_of)


def test_curvature_in_a_step_that_is_compiled_whole_is_refused():
    with pytest.raises(exgrad.ExgradError, match="uncompiled model"):
        compare(eigenvalues, losses_of)


def test_gauss_newton_in_a_compiled_step_names_the_compiler_and_a_remedy_that_works():
    def both(model, x, y):
        logits = model(x)
        return F.cross_entropy(logits, y, reduction="none"), logits

    def trace_with(forward):
        return lambda model, _: lambda x, y: exgrad.gauss_newton(*forward(model, x, y), model).trace()

    with pytest.raises(exgrad.ExgradError, match=r"torch\.compile.*torch\.compiler\.disable"):
        compare(trace_with(both), None)
    compare(trace_with(torch.compiler.disable(both)), None)
