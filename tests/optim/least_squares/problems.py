"""Small least-squares problems, and the dense linear algebra that a step must match."""

import math

import torch
from torch import nn

from tests.optim.problems import weights


def tanh_network(outputs=1, dtype=torch.float64, width=6):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, outputs)).double().to(dtype)


def points(count, seed=0, dtype=torch.float64):
    return torch.rand(count, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(dtype)


def wave(x):
    return (math.pi * x).sin().prod(-1, keepdim=True)


def regression(model, x):
    return model(x) - wave(x)


def derivative(values, x):
    return torch.autograd.grad(values.sum(), x, create_graph=True)[0]


def poisson(model, x):
    """A third of the points are moved to the edges of the square."""
    edge, x = x[: len(x) // 3].clone(), x[len(x) // 3 :].clone().requires_grad_()
    rows = torch.arange(len(edge))
    edge[rows, rows % 2] = (rows // 2 % 2).to(edge)
    slopes = derivative(model(x), x)
    laplacian = sum(derivative(slopes[:, axis], x)[:, axis] for axis in range(2))
    return [laplacian / (2 * math.pi**2) + wave(x)[:, 0], model(edge)]


def flat(residuals):
    blocks = [residuals] if isinstance(residuals, torch.Tensor) else residuals
    return torch.cat([block.reshape(-1) for block in blocks])


def half_square(residuals):
    return flat(residuals).detach().double().square().sum().item() / 2


def linearize(model, closure):
    """r and J, by one backward pass per residual."""
    r, parameters = flat(closure()), list(model.parameters())
    rows = [
        flat(torch.autograd.grad(one, parameters, retain_graph=True, materialize_grads=True)) for one in r
    ]
    return r.detach(), torch.stack(rows)


def damped_step(jacobian, r, damping):
    """`damping` is one number, or one per column."""
    diagonal = torch.diag(damping * jacobian.new_ones(jacobian.shape[1]))
    return -torch.linalg.solve(jacobian.T @ jacobian + diagonal, jacobian.T @ r)


def movement(model, optimizer, closure):
    before = weights(model)
    optimizer.step(closure)
    return weights(model) - before


def assert_relatively_near(actual, expected, tolerance=1e-8):
    assert (actual - expected).norm() <= tolerance * expected.norm()
