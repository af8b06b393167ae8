"""Three differential equations and a regression, each as residuals of a small tanh network in float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

VISCOSITY = 0.1 / math.pi


@dataclass(frozen=True)
class Problem:
    widths: tuple[int, ...]
    points: Callable[[], tuple[Tensor, ...]]  # one tensor per block of residuals
    residuals: Callable[..., list[Tensor]]  # of the model and the points
    solution: Callable[[Tensor], Tensor]
    seconds: float

    def network(self) -> nn.Module:
        layers = [layer for sizes in pairwise(self.widths) for layer in (nn.Linear(*sizes), nn.Tanh())]
        return nn.Sequential(*layers[:-1], nn.Flatten(0)).double()

    def closure(self, model, points):
        """Half the sum of squares of its residuals is half the sum of the blocks' mean squares."""
        return lambda: [block / len(block) ** 0.5 for block in self.residuals(model, *points)]

    @torch.no_grad()
    def error(self, model) -> float:
        """The relative L2 error on points that training has not seen."""
        x, expected = _test_set(self)
        return ((model(x) - expected).norm() / expected.norm()).item()


@cache
def _test_set(problem):
    x = _uniform(10_000, problem.widths[0], torch.Generator().manual_seed(12345))
    return x, problem.solution(x)


def _uniform(count, dimensions, generator=None):
    return torch.rand(count, dimensions, dtype=torch.float64, generator=generator)


def _cube(dimensions, inside, on_faces):
    faces, rows = _uniform(on_faces, dimensions), torch.arange(on_faces)
    faces[rows, rows % dimensions] = (rows // dimensions % 2).double()
    return _uniform(inside, dimensions), faces


def derivative(values, x):
    return torch.autograd.grad(values.sum(), x, create_graph=True)[0]


def poisson(widths, inside, on_faces, solution, eigenvalue, seconds):
    """−Δu = eigenvalue · solution in the unit cube, and u = solution on its faces."""

    def residuals(model, x, faces):
        x = x.detach().requires_grad_()
        slopes = derivative(model(x), x)
        laplacian = sum(derivative(slopes[:, axis], x)[:, axis] for axis in range(widths[0]))
        return [laplacian + eigenvalue * solution(x.detach()), model(faces) - solution(faces)]

    return Problem(widths, lambda: _cube(widths[0], inside, on_faces), residuals, solution, seconds)


def _burgers_points():
    edges = _uniform(200, 2)
    edges[:100, 0], edges[100:150, 1], edges[150:, 1] = 0, 0, 1
    return _uniform(1500, 2), edges


def _burgers_residuals(model, points, edges):
    """u_t + u u_x = ν u_xx for x in (−1, 1), from u = −sin πx. A point is (t, (x + 1) / 2)."""
    points = points.detach().requires_grad_()
    u = model(points)
    slopes = derivative(u, points)
    u_t, u_x, u_xx = slopes[:, 0], slopes[:, 1] / 2, derivative(slopes[:, 1], points)[:, 1] / 4
    return [u_t + u * u_x - VISCOSITY * u_xx, model(edges) + torch.sin(math.pi * (2 * edges[:, 1] - 1))]


def _burgers_solution(points):
    """The Cole-Hopf transform, by Gauss-Hermite quadrature."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite.hermgauss(200))
    y = math.pi * (2 * points[:, 1:] - 1 - (4 * VISCOSITY * points[:, :1]).sqrt() * nodes)
    heat = weights * torch.exp(-y.cos() / (2 * math.pi * VISCOSITY))
    return -(heat * y.sin()).sum(1) / heat.sum(1)


def _franke(points):
    x, y = 9 * points.T
    return (
        0.75 * torch.exp(-((x - 2) ** 2 + (y - 2) ** 2) / 4)
        + 0.75 * torch.exp(-((x + 1) ** 2) / 49 - (y + 1) / 10)
        + 0.5 * torch.exp(-((x - 7) ** 2 + (y - 3) ** 2) / 4)
        - 0.2 * torch.exp(-((x - 4) ** 2) - (y - 7) ** 2)
    )


def _regression_points():
    x = _uniform(1000, 2)
    return x, _franke(x)


PROBLEMS = {
    "poisson-2d": poisson((2, 32, 1), 900, 120, lambda x: (math.pi * x).sin().prod(1), 2 * math.pi**2, 7),
    "poisson-5d": poisson((5, 64, 1), 1500, 500, lambda x: (math.pi * x).cos().sum(1), math.pi**2, 20),
    "burgers": Problem((2, 16, 16, 1), _burgers_points, _burgers_residuals, _burgers_solution, 12),
    "regression": Problem((2, 16, 16, 1), _regression_points, lambda model, x, y: [model(x) - y], _franke, 5),
}
