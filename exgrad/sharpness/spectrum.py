"""The Hessian's eigenvalues: sharpness and non-uniformity, as Wu, Ma and E (2018) define them, and their density."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from exgrad.checks import require_count, require_size
from exgrad.data import Data, Group, Loss, require
from exgrad.data.layers import Layers
from exgrad.errors import ExgradError
from exgrad.sharpness.landscape import Landscape
from exgrad.sharpness.preconditioner import preconditioner
from exgrad.sharpness.products import OperatorFactory, solve_on
from exgrad.solvers import lanczos
from exgrad.solvers.lanczos import MAX_BYTES, MAX_STEPS, Limits

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLOT_POINTS = 2000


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
    landscape = Landscape(model, data, loss, chunk_size, seed, group, layers)
    with landscape.ranks.together():
        scale = None if optimizer is None else preconditioner(optimizer, landscape)
        if optimizer is not None and scale is None:
            raise ExgradError(
                "The optimizer has seen no gradient of these parameters yet, so it has nothing to divide by. "
                "Take a step first, or load its state."
            )

    def solve(operators: OperatorFactory) -> float:
        hessian = operators(linear=1)
        if scale is not None:
            times = hessian.matvec
            hessian = replace(hessian, matvec=lambda vectors: times(vectors * scale).mul_(scale))
        return float(lanczos.largest_eigenvalues(hessian, 1, limits))

    return solve_on(landscape, progress, solve)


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
        rough_norm = lanczos.spectral_norms(operators(linear=1), Limits(0.5, max_bytes=0, seed=seed))
        return widest_spread(operators, float(rough_norm), limits)[0]

    return solve_on(Landscape(model, data, loss, chunk_size, seed, group, layers), progress, solve)


def widest_spread(operators: OperatorFactory, hessian_norm: float, limits: Limits) -> tuple[float, Tensor]:
    """The non-uniformity and its direction."""
    variance = operators(spread=1)
    # Where all examples share one Hessian, Σ is rounding error of H², and no relative tolerance can be met.
    rounding = 4 * torch.finfo(variance.dtype).eps * hessian_norm**2
    values, vectors = lanczos.largest_eigenpairs(variance, 1, replace(limits, atol=rounding))
    return math.sqrt(max(float(values), 0)), vectors[0, 0]


@dataclass(frozen=True, eq=False)
class SpectralDensity:
    """The result of `spectral_density`: ``nodes``, probe after probe, and ``weights`` that add up to 1.

    ``(weights * f(nodes)).sum()`` estimates the mean of f over the eigenvalues. Both are float64 on the CPU.

    >>> density = SpectralDensity(torch.tensor([1.0, 9.0]), torch.tensor([0.5, 0.5]))
    >>> (density.weights * density.nodes).sum().item()  # the mean eigenvalue
    5.0
    """

    nodes: Tensor
    weights: Tensor

    def plot(
        self, ax: "Axes | None" = None, *, width: float | None = None, label: str | None = None
    ) -> "Axes":
        """Draw the density on a log scale, smoothed by a Gaussian of ``width`` (1/200 of the range)."""
        low, high = float(self.nodes.min()), float(self.nodes.max())
        if width is None:
            width = max(high - low, abs(high) / 100) / 200 or 1.0
        width = require_size(width, "width")
        if ax is None:
            ax = require("matplotlib.pyplot", extra="plot").subplots()[1]
        grid = torch.linspace(low - 5 * width, high + 5 * width, _PLOT_POINTS, dtype=torch.float64)
        # With the nodes on the grid, no peak is missed however narrow.
        grid = torch.cat([grid, self.nodes]).sort().values
        bumps = (torch.exp(-(((part[:, None] - self.nodes) / width) ** 2) / 2) for part in grid.split(256))
        density = torch.cat([bump @ self.weights for bump in bumps]) / (width * math.sqrt(2 * math.pi))
        ax.semilogy(grid.numpy(), density.clamp_min(density.max() * 1e-9).numpy(), label=label)
        ax.set(xlabel="eigenvalue of the Hessian", ylabel="density")
        return ax


def spectral_density(
    model: nn.Module,
    data: Data,
    *,
    steps: int = 64,
    probes: int = 8,
    layers: Layers = None,
    loss: Loss | None = None,
    max_bytes: int = MAX_BYTES,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = False,
    group: Group = None,
) -> SpectralDensity:
    """Estimate the spectrum of H from ``probes`` vectors v of random signs, ``steps`` Lanczos steps each.

    Σ_j weight_j · f(node_j) is the probes' mean of vᵀf(H)v / P, exactly for polynomials of degree below
    2 · ``steps``, and so estimates tr f(H) / P. Here H has the eigenvalues 1 and 9:

    >>> model, data = nn.Linear(2, 1, bias=False), (torch.tensor([[1.0, 0.0], [0.0, 3.0]]), torch.zeros(2, 1))
    >>> density = spectral_density(model, data, loss=nn.MSELoss(reduction="none"), probes=1)
    >>> density.nodes.round(decimals=3).tolist(), density.weights.round(decimals=3).tolist()
    ([1.0, 9.0], [0.5, 0.5])
    """
    steps, probes = require_count(steps, "steps"), require_count(probes, "probes")
    max_bytes = int(require_size(max_bytes, "max_bytes", zero=True))
    landscape = Landscape(model, data, loss, chunk_size, seed, group, layers)

    def solve(operators: OperatorFactory) -> SpectralDensity:
        # Probes share their passes over the data, as far as their bases fit.
        together = max(1, max_bytes // (operators().vector_bytes * (steps + 3)))
        generator, rules = torch.Generator().manual_seed(landscape.seed), []
        for done in range(0, probes, together):
            starts = torch.stack([landscape.signs(generator) for _ in range(min(together, probes - done))])
            hessians = operators(linear=1, count=len(starts))
            rules.append(lanczos.quadrature(hessians, starts, steps, max_bytes=max_bytes))
        nodes, weights = (torch.cat(part).flatten() for part in zip(*rules, strict=True))
        return SpectralDensity(nodes, weights / probes)

    return solve_on(landscape, progress, solve)
