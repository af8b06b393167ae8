"""The diagonal of a data set's Fisher or Hessian, which weighs each parameter's importance, and the Hessian's trace."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from exgrad import gauss_newton, gradients, hessians
from exgrad.checks import describe, require_count
from exgrad.data import Batch, Data, Group, Loss
from exgrad.data.layers import Layers
from exgrad.data.logits import with_logits
from exgrad.errors import ExgradError
from exgrad.sharpness.landscape import Landscape
from exgrad.sharpness.products import HessianBatches


def diagonal(
    model: nn.Module,
    data: Data,
    *,
    matrix: Literal["fisher", "empirical", "hessian"] = "fisher",
    probes: int | None = None,
    layers: Layers = None,
    loss: Loss | None = None,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = False,
    group: Group = None,
) -> dict[str, Tensor]:
    """The diagonal of a matrix that is averaged over the examples, by parameter.

    Args:
        matrix: ``"fisher"`` is the Gauss-Newton matrix J_iᵀ·(∂²loss_i/∂logits_i²)·J_i, as elastic weight
            consolidation needs it. ``"empirical"`` is g_i·g_iᵀ, and ``"hessian"`` the true Hessian H_i.
        probes: estimate it without bias, from so many draws for each example, as ``Curvature.estimate`` does. The
            draws depend on how the data is cut into batches. The empirical Fisher takes one pass, and is always exact.

    >>> model, data = nn.Linear(2, 1), (torch.tensor([[1.0, 2.0], [3.0, 0.0]]), torch.zeros(2, 1))
    >>> diagonal(model, data, loss=nn.MSELoss(reduction="none"))["weight"].round()
    tensor([[10.,  4.]])
    """
    if matrix not in ("fisher", "empirical", "hessian"):
        raise ExgradError(f"matrix is {matrix!r}. Pass 'fisher', 'empirical' or 'hessian'.")
    if probes is not None:
        probes = require_count(probes, "probes")
    landscape = Landscape(model, data, loss, chunk_size, seed, group, layers)
    parameters = landscape.parameters

    def mean_of(batch: Batch) -> dict[str, Tensor]:
        losses, outputs = landscape.runner.forward(batch)
        if matrix == "empirical":
            return dict(gradients(losses, parameters).second_moment())
        if matrix == "hessian":
            each = hessians(losses, parameters)
        elif isinstance(outputs, Tensor):
            loss_of = partial(landscape.runner.losses, batch=batch)
            each = gauss_newton(*with_logits(losses, outputs, loss_of), parameters)
        else:
            raise ExgradError(
                f"The model returned {describe(outputs)}, but the Fisher needs its outputs as one tensor. "
                "Wrap the model so that it returns the logits, or pass matrix='empirical'."
            )
        # Other draws for each batch, so that the errors average out.
        return dict(each.mean().diagonal(probes=probes, seed=(landscape.seed << 40) + int(batch.rows[0])))

    with landscape.measuring(progress, one_pass=True):
        landscape.check_gradients_repeat()
        total = landscape.zeros()
        for batch in landscape.batches():
            landscape.add_(total, mean_of(batch), len(batch.rows))
        return landscape.unflatten(landscape.mean_over_examples(total, "The diagonal"))


@dataclass(frozen=True)
class HessianTrace:
    """The result of `hessian_trace`. ``stderr`` is 0 when ``value`` is exact.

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
    landscape = Landscape(model, data, loss, chunk_size, seed, group, layers)
    with landscape.measuring(progress, one_pass=True):
        totals = torch.zeros(probes or 1, dtype=torch.float64, device="cpu")
        for examples, curvature in HessianBatches(landscape):
            if probes is None:
                totals += curvature.trace().cpu().double().sum()
            # Every batch on every rank redraws the same probes, which keeps none of them in memory.
            generator, mean = torch.Generator().manual_seed(landscape.seed), curvature.mean()
            for probe in range(probes or 0):
                vector = landscape.signs(generator)
                product = landscape.flatten(mean.matvec(landscape.unflatten(vector)))
                totals[probe] += examples * float(product.mul_(vector).sum())
            del curvature, mean  # or this batch's graph would lie beside the next one's
        draws = landscape.mean_over_examples(totals, "The Hessian")
    return HessianTrace(float(draws.mean()), float(draws.std()) / math.sqrt(probes) if probes else 0.0)
