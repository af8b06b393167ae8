"""The Jacobian's time beside torch.func's, and where the rest of a step's time goes. On one thread."""

import argparse
import statistics
import time
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import torch
from torch.func import functional_call, grad, jacfwd, jacrev, vmap

import exgrad
from exgrad.optim import LevenbergMarquardt
from exgrad.optim.least_squares.residuals import Residuals
from exgrad.optim.linalg.damped_system import DampedSystem
from exgrad.optim.linalg.rows import FormedRows
from experiments.least_squares.problems import PROBLEMS, VISCOSITY
from experiments.least_squares.report import print_table

PARTS = {
    "closure": [(Residuals, "_call")],
    "Jacobian": [(Residuals, "linearize"), (FormedRows, "__init__")],
    "JᵀJ": [(FormedRows, "normal_matrix")],
    "factorizations": [(DampedSystem, "damp")],
    "solves and products": [(DampedSystem, "_divide"), (FormedRows, "times"), (FormedRows, "combine")],
}


def ours(problem, model, points):
    return torch.cat([exgrad.jacobians(block, model).flat() for block in problem.residuals(model, *points)])


def torch_func(name, model, points, outer):
    """vmap(grad) of one point's residual, whose second derivatives come from `outer` over `grad`."""
    parameters = {key: parameter.detach() for key, parameter in model.named_parameters()}

    def u(weights, x):
        return functional_call(model, weights, x[None])[0]

    def slopes_twice(weights, x):
        slopes = grad(u, 1)(weights, x)
        return slopes, slopes

    def inside(weights, x):
        hessian, slopes = outer(slopes_twice, 1, has_aux=True)(weights, x)
        if name == "burgers":
            return slopes[0] + u(weights, x) * slopes[1] / 2 - VISCOSITY * hessian[1, 1] / 4
        return hessian.diagonal().sum()

    blocks = [(u, points[0])] if name == "regression" else zip((inside, u), points, strict=True)
    trees = [vmap(grad(residual), (None, 0))(parameters, x) for residual, x in blocks]
    return torch.cat([torch.cat([part.flatten(1) for part in tree.values()], 1) for tree in trees])


def seconds(function):
    started = time.process_time()
    function()
    return time.process_time() - started


def jacobian_row(name, model, points, rounds):
    contenders = [
        lambda: ours(PROBLEMS[name], model, points),
        lambda: torch_func(name, model, points, jacfwd),
        lambda: torch_func(name, model, points, jacrev),
    ]
    jacobian, *others = (contender() for contender in contenders)
    for other in others:
        torch.testing.assert_close(jacobian, other)
    turns = [[seconds(contender) for contender in contenders] for _ in range(rounds)]
    own, *theirs = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
    return [
        name,
        "{:,} x {:,}".format(*jacobian.shape),
        f"{own:.1f}",
        f"{min(theirs):.1f}",
        f"{min(theirs) / own:.1f}",
    ]


def step_row(name, model, points, steps):
    spent, calls = Counter(), Counter()

    def timed(part, method):
        def wrapper(*arguments):
            started = time.process_time()
            result = method(*arguments)
            spent[part] += time.process_time() - started
            calls[part] += 1
            return result

        return wrapper

    optimizer, closure = LevenbergMarquardt(model.parameters()), PROBLEMS[name].closure(model, points)
    with ExitStack() as patches:
        for part, methods in PARTS.items():
            for owner, method in methods:
                patches.enter_context(mock.patch.object(owner, method, timed(part, getattr(owner, method))))
        total = sum(seconds(lambda: optimizer.step(closure)) for _ in range(steps))
    shares = [f"{part / total:.0%}" for part in (*map(spent.get, PARTS), total - spent.total())]
    return [name, f"{1e3 * total / steps:.0f}", f"{calls['closure'] / steps:.1f}", *shares]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one problem, and one step")
    quick = parser.parse_args().quick
    rounds, steps = (1, 1) if quick else (15, 60)
    torch.set_num_threads(1)
    torch.manual_seed(1)
    cases = [(name, problem.network(), problem.points()) for name, problem in PROBLEMS.items()]
    cases = cases[:1] if quick else cases
    print_table(
        ["problem", "N x P", "exgrad, ms", "torch.func, ms", "ratio"],
        [jacobian_row(*case, rounds) for case in cases],
    )
    print_table(
        ["problem", "step, ms", "closure calls", *PARTS, "rest"], [step_row(*case, steps) for case in cases]
    )


if __name__ == "__main__":
    main()
