"""The trace of the Hessian, exact or by Hutchinson's estimator."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from exgrad import Curvature
from exgrad.checks import require_count
from exgrad.data import Data, Group, Loss
from exgrad.sharpness.landscape import Landscape, Layers
from exgrad.sharpness.products import Hessians


@dataclass(frozen=True)
class HessianTrace:
    """The result of `hessian_trace`. ``stderr`` is 0 when ``value`` is exact.

    >>> from torch import nn
    >>> data = torch.ones(2, 1), torch.zeros(2, 1)
    >>> hessian_trace(nn.Linear(1, 1), data, loss=nn.MSELoss(reduction="none")).stderr
    0.0
    """

    value: float
    stderr: float


def hessian_trace(
    model: nn.Module,
    data: Data,
    *,
    probes: int | None = None,
    layers: Layers = None,
    loss: Loss | None = None,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = False,
    group: Group = None,
) -> HessianTrace:
    """tr H: exact, or the mean of vᵀHv over ``probes`` vectors v of random signs, with its standard error.

    >>> model, data = nn.Linear(2, 1), (torch.tensor([[1.0, 2.0], [3.0, 0.0]]), torch.zeros(2, 1))
    >>> round(hessian_trace(model, data, loss=nn.MSELoss(reduction="none")).value, 3)
    16.0
    """
    if probes is not None:
        probes = require_count(probes, "probes", least=2, why=", since a standard error needs two draws")
    with Landscape(
        model, data, loss, chunk_size, seed, progress, group, layers=layers, passes=1
    ) as landscape:
        totals = torch.zeros(probes or 1, dtype=torch.float64, device="cpu")
        for examples, curvature in Hessians(landscape):
            if probes is None:
                totals += curvature.trace().detach().cpu().double().sum()
            else:
                totals += examples * _probe(landscape, curvature, probes)
        draws = landscape.mean_over_examples(totals, "The Hessian")
    return HessianTrace(float(draws.mean()), float(draws.std()) / math.sqrt(probes) if probes else 0.0)


def _probe(landscape: Landscape, curvature: Curvature, probes: int) -> Tensor:
    # Every batch on every rank redraws the same probes, which keeps none of them in memory.
    generator, mean = torch.Generator().manual_seed(landscape.seed), curvature.mean()
    vectors = (landscape.signs(generator) for _ in range(probes))
    forms = [
        (landscape.flatten(mean.matvec(landscape.unflatten(vector))) * vector).sum() for vector in vectors
    ]
    return torch.stack(forms).cpu().double()
