"""Centres, variances and principal axes of all clusters at once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_POWER_STEPS = 6


class Moments(NamedTuple):
    sizes: Tensor
    centers: Tensor
    variances: Tensor  # mean squared distance from the centre

    @property
    def costs(self) -> Tensor:
        """n_k √v_k. Under the best allocation, a batch's variance is (Σ costs / N)² / batch size."""
        return self.sizes * self.variances.sqrt()


def sum_by_cluster(values: Tensor, labels: Tensor, count: int) -> Tensor:
    return values.new_zeros((count, *values.shape[1:])).index_add_(0, labels, values)


def residuals(points: Tensor, labels: Tensor, centers: Tensor) -> Tensor:
    return centers.index_select(0, labels).neg_().add_(points)


def moments(points: Tensor, labels: Tensor, count: int) -> Moments:
    sizes = torch.bincount(labels, minlength=count)
    centers = sum_by_cluster(points, labels, count) / sizes.clamp(min=1)[:, None]
    distances = residuals(points, labels, centers).norm(dim=1)
    return Moments(sizes, centers, sum_by_cluster(distances.square(), labels, count) / sizes.clamp(min=1))


def principal_positions(centered: Tensor) -> Tensor:
    """Where the rows of one cluster lie along the axis of their greatest spread, by power iteration."""
    axis = centered[centered.norm(dim=1).argmax()]
    for _ in range(_POWER_STEPS):
        axis = (centered @ directions(axis)) @ centered
    return centered @ directions(axis)


def directions(points: Tensor) -> Tensor:
    """Unit vectors along the last axis; zero stays zero."""
    return points.div(points.norm(dim=-1, keepdim=True).clamp(min=torch.finfo(points.dtype).tiny))


def unit_scale(points: Tensor) -> tuple[Tensor, float]:
    """`points` over a power of two, so that their squares neither overflow nor vanish; and that power."""
    scale = 2.0 ** (math.frexp(float(max(points.max(), -points.min())))[1] - 1)
    return points / scale, scale


def members(labels: Tensor) -> tuple[Tensor, ...]:
    """The rows of each cluster."""
    return torch.split(labels.argsort(stable=True), torch.bincount(labels).tolist())
