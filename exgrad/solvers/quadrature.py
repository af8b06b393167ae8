"""Gauss quadrature for the spectrum as one vector sees it."""

import math

from torch import Tensor

from exgrad.solvers.krylov import Limits, Recurrence
from exgrad.solvers.operators import Operators, orthonormalise


def quadrature(operators: Operators, starts: Tensor, steps: int, *, max_bytes: int) -> tuple[Tensor, Tensor]:
    """Nodes and weights, each ``(count, min(steps, size))``, in float64 on the CPU.

    For each start v, Σ_j weight_j · f(node_j) = vᵀf(A)v / vᵀv for polynomials f of degree below 2 · steps.
    Each new vector is orthogonalised against as many earlier ones as fit in ``max_bytes``, and at least two.
    A short memory repeats some nodes, but the copies share one weight, so the sum stays right.

    >>> import torch
    >>> diagonal = torch.tensor([1.0, 1.0, 1.0, 5.0])
    >>> operators = Operators(lambda v: diagonal * v, 1, 4, torch.float32)
    >>> [part.round(decimals=4).tolist() for part in quadrature(operators, torch.ones(1, 4), 2, max_bytes=99)]
    [[[1.0, 5.0]], [[0.75, 0.25]]]
    """
    steps = min(steps, operators.size)
    krylov = Recurrence(operators, max(2, operators.room_within(max_bytes, steps)), Limits(), None)
    orthonormalise(krylov.basis[:, 0].copy_(starts), krylov.basis[:, :0], krylov.generator)
    for _ in range(steps):
        krylov.make_room()
        krylov.extend()
    krylov.diagonalise()
    nodes = krylov.ritz_values.masked_fill(krylov.broken[:, None], math.nan)
    return nodes.flip(1), krylov.rotation[:, 0].square().flip(1)
