"""The distribution of the Hessian's eigenvalues, by stochastic Lanczos quadrature."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from exgrad.checks import require_count, require_size
from exgrad.data import Data, Group, Loss, require
from exgrad.sharpness.landscape import Landscape, Layers
from exgrad.sharpness.products import Hessians, OperatorFactory
from exgrad.solvers import MAX_BYTES, quadrature

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLOT_POINTS = 2000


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
    landscape = Landscape(model, data, loss, chunk_size, seed, progress, group, layers=layers)

    def solve(operators: OperatorFactory) -> SpectralDensity:
        # Probes share their passes over the data, as far as their bases fit.
        together = max(1, max_bytes // (operators().vector_bytes * (steps + 3)))
        generator, rules = torch.Generator().manual_seed(landscape.seed), []
        for done in range(0, probes, together):
            starts = torch.stack([landscape.signs(generator) for _ in range(min(together, probes - done))])
            rules.append(
                quadrature(operators(linear=1, count=len(starts)), starts, steps, max_bytes=max_bytes)
            )
        nodes, weights = (torch.cat(part).flatten() for part in zip(*rules, strict=True))
        return SpectralDensity(nodes, weights / probes)

    with landscape:
        return Hessians(landscape).solve(solve)
