"""Sharpness and non-uniformity, as Wu, Ma and E (2018) define them."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from exgrad.data import Data, Group, Loss
from exgrad.errors import ExgradError
from exgrad.sharpness.landscape import Landscape, Layers
from exgrad.sharpness.preconditioner import preconditioner
from exgrad.sharpness.products import Hessians, OperatorFactory
from exgrad.solvers import (
    MAX_BYTES,
    MAX_STEPS,
    Limits,
    largest_eigenpairs,
    largest_eigenvalues,
    spectral_norms,
)


def top_eigenvalue(
    model: nn.Module,
    data: Data,
    *,
    optimizer: Optimizer | None = None,
    layers: Layers = None,
    loss: Loss | None = None,
    rtol: float | None = None,
    max_steps: int = MAX_STEPS,
    max_bytes: int = MAX_BYTES,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = False,
    group: Group = None,
) -> float:
    """The sharpness λmax(H), where H = mean H_i is the Hessian of the mean loss.

    With ``optimizer``, it is the *preconditioned* sharpness λmax(D^−½·H·D^−½), where the optimizer's step divides by
    the diagonal D. For Adam, D = √v̂ + eps. Entries that have had no gradient yet are left out.

    Here the two examples have H_i = 2·x_i², so H = (2 + 18) / 2:

    >>> model, data = nn.Linear(1, 1, bias=False), (torch.tensor([[1.0], [3.0]]), torch.zeros(2, 1))
    >>> round(top_eigenvalue(model, data, loss=nn.MSELoss(reduction="none")), 3)
    10.0
    """
    limits = Limits(rtol, max_steps=max_steps, max_bytes=max_bytes, seed=seed)
    with Landscape(model, data, loss, chunk_size, seed, progress, group, layers=layers) as landscape:
        scale = None if optimizer is None else preconditioner(optimizer, landscape)
        if optimizer is not None and scale is None:
            raise ExgradError(
                "The optimizer has seen no gradient of these parameters yet, so it has nothing to divide by. "
                "Take a step first, or load its state."
            )

        def solve(operators: OperatorFactory) -> float:
            hessian = operators(linear=1)

            def scaled(vectors: Tensor) -> Tensor:
                assert scale is not None
                return hessian.matvec(vectors * scale).mul_(scale)

            return float(
                largest_eigenvalues(hessian if scale is None else replace(hessian, matvec=scaled), 1, limits)
            )

        return Hessians(landscape).solve(solve)


def non_uniformity(
    model: nn.Module,
    data: Data,
    *,
    layers: Layers = None,
    loss: Loss | None = None,
    rtol: float | None = None,
    max_steps: int = MAX_STEPS,
    max_bytes: int = MAX_BYTES,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = False,
    group: Group = None,
) -> float:
    """√λmax(Σ), where Σ = mean H_i² − H² is the variance of the examples' Hessians.

    Here they are 2 and 18, each 8 away from their mean:

    >>> model, data = nn.Linear(1, 1, bias=False), (torch.tensor([[1.0], [3.0]]), torch.zeros(2, 1))
    >>> round(non_uniformity(model, data, loss=nn.MSELoss(reduction="none")), 3)
    8.0
    """
    limits = Limits(rtol, max_steps=max_steps, max_bytes=max_bytes, seed=seed)

    def solve(operators: OperatorFactory) -> float:
        rough_norm = float(spectral_norms(operators(linear=1), Limits(0.5, max_bytes=0, seed=limits.seed)))
        return widest_spread(operators, rough_norm, limits)[0]

    with Landscape(model, data, loss, chunk_size, seed, progress, group, layers=layers) as landscape:
        return Hessians(landscape).solve(solve)


def widest_spread(operators: OperatorFactory, hessian_norm: float, limits: Limits) -> tuple[float, Tensor]:
    """The non-uniformity and its direction."""
    variance = operators(spread=1)
    # Where all examples share one Hessian, Σ is rounding error of H², and no relative tolerance can be met.
    rounding = 4 * torch.finfo(variance.dtype).eps * hessian_norm**2
    values, vectors = largest_eigenpairs(variance, 1, replace(limits, atol=rounding))
    return math.sqrt(max(float(values), 0)), vectors[0, 0]
