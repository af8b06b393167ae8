"""Every optimizer on every awkward model, against the plain loop."""

import os
import warnings
from functools import partial

import pytest
import torch

from exgrad import ExgradError, SlowPathWarning
from exgrad.optim import KFAC, ExactAdaGrad, ExactAdam, ExactShampoo, FullMatrixAdaGrad, NaturalGradient
from tests.support import oracle
from tests.zoo import CASES, Path, select

SIZE = 3
pytestmark = pytest.mark.filterwarnings("ignore:KFAC has no Kronecker")


def shampoo(g, model):
    steps = []
    for stacked in oracle.unflatten(g, model).values():
        sides = [len(g) * side + 0.1 for side in oracle.outer_moments(stacked, max_dim=0)]
        steps.append(stacked.sum(0).flatten() / torch.outer(*sides).flatten() ** 0.25)
    return torch.cat(steps)


def full_matrix(g, model):
    _, singular, right = torch.linalg.svd(g, full_matrices=False)
    return right.T @ (right @ g.sum(0) / (singular + 0.1))


def empirical(g, model):
    return g.T @ torch.linalg.solve(
        g @ g.T + 0.1 * len(g) * torch.eye(len(g), dtype=g.dtype), g.new_ones(len(g))
    )


# Each optimizer's first step at lr=1, from the (N, P) gradients. None: it must point downhill.
FIRST_STEPS = {
    "adagrad": (partial(ExactAdaGrad, eps=0.1), lambda g, _: g.sum(0) / (g.norm(dim=0) + 0.1)),
    "adam": (partial(ExactAdam, eps=0.1), lambda g, _: g.mean(0) / (g.square().mean(0).sqrt() + 0.1)),
    "adam-batch": (
        partial(ExactAdam, eps=0.1, per_example=False),
        lambda g, _: g.mean(0) / (g.mean(0).abs() + 0.1),
    ),
    "shampoo": (partial(ExactShampoo, eps=0.1, max_dim=1), shampoo),
    "full-matrix": (partial(FullMatrixAdaGrad, eps=0.1, window=16), full_matrix),
    "natural-empirical": (partial(NaturalGradient, damping=0.1, fisher="empirical"), empirical),
    "natural-exact": (NaturalGradient, None),
    "kfac-empirical": (partial(KFAC, fisher="empirical"), None),
    "kfac-exact": (KFAC, None),
}


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).double()


def pairings():
    """The optimizers take turns along the zoo, so all meet many kinds. OPTIM_ALL_PAIRS=1 runs all pairs."""
    names = select(lambda case: case.path not in (Path.ERROR, Path.RIGHT_OR_ERROR))
    for turn, name in enumerate(names):
        has_curvature = CASES[name].curvature and "gauss_newton" not in CASES[name].may_refuse
        methods = [method for method in FIRST_STEPS if has_curvature or not method.endswith("exact")]
        for method in methods if os.environ.get("OPTIM_ALL_PAIRS") else [methods[turn % len(methods)]]:
            yield name, method


@pytest.mark.parametrize(("name", "method"), list(pairings()))
def test_first_step(name, method):
    case, (build, formula) = CASES[name], FIRST_STEPS[method]
    model, losses, outputs = case.build(max(SIZE, case.min_batch), case.dtypes[0])
    tolerance = 10 * oracle.FIRST_ORDER[case.rounds_to or case.dtypes[0]]
    parameters = list(oracle.parameters_of(model).values())
    g, start = oracle.flatten(oracle.loop(losses, model)).double(), flat(parameters)
    optimizer = build(model.named_parameters(), lr=1.0)
    with warnings.catch_warnings():
        if case.path is not Path.FAST:
            warnings.simplefilter("ignore", SlowPathWarning)
        optimizer.backward(losses, outputs, retain_graph=False)
    mean = flat(torch.zeros_like(p) if p.grad is None else p.grad for p in parameters)
    assert (mean - g.mean(0)).norm() <= tolerance * g.norm()
    optimizer.step()
    step = start - flat(parameters)
    if formula is None:
        assert step.isfinite().all() and (step @ mean > 0 or mean.norm() < tolerance * g.norm())
    else:
        assert (step - formula(g, model)).norm() <= 10 * tolerance * (1 + step.norm())


@pytest.mark.parametrize("name", select(lambda case: case.path is Path.ERROR))
@pytest.mark.parametrize("per_example", [True, False])
def test_refused_models(name, per_example):
    model, losses, _ = CASES[name].build(SIZE)
    with pytest.raises(ExgradError, match=CASES[name].message):
        ExactAdaGrad(model.parameters(), per_example=per_example).backward(losses)


@pytest.mark.parametrize("options", [{"mixing": "split"}, {"per_example": False}])
def test_batch_norm_in_training_mode_has_fast_forms(options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
    ).double()
    losses = model(torch.randn(5, 3, dtype=torch.float64)).sin()
    ExactAdam(model.parameters(), **options).backward(losses)
    expected = oracle.flatten(oracle.loop(losses, model)).mean(0)
    torch.testing.assert_close(flat(p.grad for p in model.parameters()), expected)
