"""How large the examples' disagreement is beside their mean gradient."""

import math

from torch import Tensor, nn

import exgrad
from exgrad.data import Data, Group, Loss
from exgrad.data.layers import Layers
from exgrad.errors import ExgradError
from exgrad.sharpness.landscape import Landscape, finite


def gradient_noise_scale(
    model: nn.Module,
    data: Data,
    *,
    unbiased: bool = True,
    layers: Layers = None,
    loss: Loss | None = None,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = False,
    group: Group = None,
) -> float:
    """tr Cov(g_i) / ‖mean g_i‖², the batch size at which a gradient's noise is as large as its signal.

    ``data`` is taken as a sample, whose mean gradient holds noise too, so this is the ratio of unbiased estimates of
    tr Cov(g) and ‖E g‖². With ``unbiased=False`` it is the whole population, and the covariance has the divisor n.
    The result is infinite where no signal is left. Here the gradients are 1 and 3:

    >>> import torch
    >>> model, data = nn.Linear(1, 1, bias=False), (torch.tensor([[1.0], [3.0]]), torch.zeros(2))
    >>> round(gradient_noise_scale(model, data, loss=lambda outputs, _: outputs), 3)  # 2 / (1 · 3)
    0.667
    >>> gradient_noise_scale(model, data, loss=lambda outputs, _: outputs, unbiased=False)  # 1 / 2²
    0.25
    """
    landscape = Landscape(model, data, loss, chunk_size, seed, group, layers)
    count = landscape.runner.size
    if unbiased and count < 2:
        raise ExgradError("data holds one example, but noise is how examples differ. Pass two or more.")
    with landscape.measuring(progress, one_pass=True):
        landscape.check_gradients_repeat()
        # Each batch is centred on its own mean and then merged, so nothing large is ever subtracted.
        seen, mean, scatter = 0, landscape.zeros(), 0.0
        for batch in landscape.batches():
            with exgrad.stream(landscape.losses(batch), landscape.parameters) as g:
                variance, batch_mean = g.variance(), g.mean()
            added = len(batch.rows)
            scatter += added * float(finite(landscape.flatten(variance.result()), "The gradient").sum())
            shift = landscape.flatten(batch_mean.result()) - mean
            scatter += _squared_norm(shift) * seen * added / (seen + added)
            seen += added
            mean += shift * (added / seen)
        overall = landscape.mean_over_examples(seen * mean, "The gradient")
        scatter += seen * _squared_norm(mean - overall)
        noise = sum(landscape.ranks.gather_objects(scatter)) / (count - 1 if unbiased else count)
        signal = landscape.ranks.gather_objects(_squared_norm(overall))[0]
    if not noise and not signal:
        raise ExgradError(
            "Every example's gradient is zero, so the noise scale is 0/0: the model fits each example "
            "exactly. Measure at an earlier checkpoint, or use non_uniformity, which is made for such points."
        )
    if unbiased:
        signal -= noise / count
    return noise / signal if signal > 0 else math.inf


def _squared_norm(vector: Tensor) -> float:
    return float(vector.cpu().double().square().sum())
