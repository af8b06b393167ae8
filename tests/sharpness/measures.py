"""Every measure as a function of (model, data, **options) that returns a list of numbers."""

from dataclasses import astuple
from functools import partial

import torch

from exgrad import sharpness


def _numbers(measure, model, data, **options):
    result = measure(model, data, **options)
    if isinstance(result, sharpness.SpectralDensity):
        return [*result.nodes.tolist(), *result.weights.tolist()]
    if isinstance(result, dict):
        return torch.cat([value.flatten() for value in result.values()]).tolist()
    if isinstance(result, torch.Tensor):
        return result.tolist()
    return [result] if isinstance(result, float) else list(astuple(result))


MEASURES = {
    "top_eigenvalue": partial(_numbers, sharpness.top_eigenvalue),
    "non_uniformity": partial(_numbers, sharpness.non_uniformity),
    "stability": partial(_numbers, sharpness.stability, lr=0.3, batch_size=1),
    "exact trace": partial(_numbers, sharpness.hessian_trace),
    "estimated trace": partial(_numbers, sharpness.hessian_trace, probes=3),
    "diagonal": partial(_numbers, sharpness.diagonal, matrix="hessian"),
    "density": partial(_numbers, sharpness.spectral_density, steps=4, probes=2),
    "rise": partial(_numbers, sharpness.worst_case_rise, radius=0.1),
    "rise per example": partial(
        _numbers, sharpness.worst_case_rise, radius=0.1, per_example=True, one_step=True
    ),
    "noise scale": partial(_numbers, sharpness.gradient_noise_scale, unbiased=False),
}
