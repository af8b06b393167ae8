"""The diagonal of a data set's Fisher or Hessian, which weighs each parameter's importance."""

from functools import partial
from typing import Literal

from torch import Tensor, nn

from exgrad import gauss_newton, gradients, hessians
from exgrad.checks import describe, require_count
from exgrad.data import Batch, Data, Group, Loss
from exgrad.data.logits import with_logits
from exgrad.errors import ExgradError
from exgrad.sharpness.landscape import Landscape, Layers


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

    >>> import torch
    >>> model, data = nn.Linear(2, 1), (torch.tensor([[1.0, 2.0], [3.0, 0.0]]), torch.zeros(2, 1))
    >>> diagonal(model, data, loss=nn.MSELoss(reduction="none"))["weight"].round()
    tensor([[10.,  4.]])
    """
    if matrix not in ("fisher", "empirical", "hessian"):
        raise ExgradError(f"matrix is {matrix!r}. Pass 'fisher', 'empirical' or 'hessian'.")
    if probes is not None:
        probes = require_count(probes, "probes")
    landscape = Landscape(model, data, loss, chunk_size, seed, progress, group, layers=layers, passes=1)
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

    with landscape:
        total = landscape.zeros()
        for batch in landscape.batches():
            landscape.add_(total, mean_of(batch), len(batch.rows))
        return landscape.unflatten(landscape.mean_over_examples(total, "The diagonal"))
