"""A partition of points that makes Σ n_k √v_k small.

k-means minimises Σ n_k v_k, and so spends its clusters on a few large gradients; it only gives the start.
Since √v ≤ (v / σ + σ) / 2, with equality at σ = √v, moving each point x to the cluster with the least
|x − μ_k|² / σ_k + σ_k and then updating μ and σ never raises the objective.
"""

import warnings

import torch
from torch import Tensor

from exgrad.cluster.geometry import Moments, directions, members, moments, principal_positions, unit_scale
from exgrad.cluster.strata import apportion

_KMEANS_STEPS = 10
_MAX_STEPS = 30
_TOLERANCE = 2e-3  # stop when a step gains less than this share of the objective
_SCORES_AT_ONCE = 2**20


def partition(
    points: Tensor, count: int, classes: Tensor | None, start: Tensor | None, *, polar: bool, seed: int
) -> Tensor:
    """Labels for `count` clusters, none empty and none across `classes`. `start` holds earlier labels."""
    points, _ = unit_scale(points)
    if classes is None:
        return _partition_one(points, count, start, polar, seed)
    by_class = moments(points, classes, int(classes.max()) + 1)
    counts = apportion(count, by_class.costs.tolist(), [1] * len(by_class.sizes), by_class.sizes.tolist())
    labels, used = torch.empty_like(classes), 0
    for rows, share in zip(members(classes), counts, strict=True):
        own_start = None if start is None else start[rows]
        labels[rows] = used + _partition_one(points[rows], share, own_start, polar, seed)
        used += share
    return labels


def _partition_one(points: Tensor, count: int, start: Tensor | None, polar: bool, seed: int) -> Tensor:
    if count in (1, len(points)):
        return torch.arange(len(points)) % count
    labels = _kmeans(points, count, polar, seed) if start is None else _carry_over(points, start, count)
    labels, current = _fill_empty(points, labels, count)
    for _ in range(_MAX_STEPS):
        moved, after = _fill_empty(points, _assign(points, current), count)
        cost, cost_after = current.costs.sum(), after.costs.sum()
        if cost_after < cost:  # rounding can undo the guarantee, where clusters are very tight
            labels, current = moved, after
        if cost_after >= cost * (1 - _TOLERANCE):
            break
    return labels


def _kmeans(points: Tensor, count: int, polar: bool, seed: int) -> Tensor:
    """With `polar`, on direction and log norm, weighted by norm: gradient norms span orders of magnitude."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    weights = None
    if polar:
        norms = points.norm(dim=1)
        norms += 1e-4 * norms.mean() + 1e-30
        points, weights = torch.cat([directions(points), norms.log()[:, None]], dim=1), norms / norms.mean()
    kmeans = KMeans(count, n_init=1, max_iter=_KMEANS_STEPS, random_state=seed % 2**32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # about empty clusters, which get filled
        kmeans.fit(points.numpy(), sample_weight=None if weights is None else weights.numpy())
    return torch.from_numpy(kmeans.labels_).long()


def _carry_over(points: Tensor, start: Tensor, count: int) -> Tensor:
    """Assign to the largest earlier clusters. One of a single point has σ = 0 and could never grow again."""
    earlier = moments(points, start, int(start.max()) + 1)
    kept = earlier.sizes.argsort(descending=True, stable=True)[:count]
    kept = kept[: max(1, int((earlier.sizes > 1).sum()))]
    return _assign(points, Moments(*(values[kept] for values in earlier)))


def _assign(points: Tensor, clusters: Moments) -> Tensor:
    # Distances by matrix product are only this accurate, and a smaller σ would magnify their error.
    squared_centers = clusters.centers.square().sum(1)
    resolution = 16 * torch.finfo(points.dtype).eps * squared_centers + 1e-30
    spreads = torch.maximum(clusters.variances, resolution).sqrt()
    slopes, offsets = (-2 * clusters.centers / spreads[:, None]).T, squared_centers / spreads + spreads
    labels = [
        torch.addmm(offsets, some, slopes).addr_(some.norm(dim=1).square(), 1 / spreads).min(1).indices
        for some in points.split(max(1, _SCORES_AT_ONCE // len(spreads)))
    ]
    return torch.cat(labels)


def _fill_empty(points: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Moments]:
    """Give each empty cluster half of the costliest one. Changes `labels`."""
    clusters = moments(points, labels, count)
    for empty in (clusters.sizes == 0).nonzero()[:, 0].tolist():
        worst = int(clusters.costs.masked_fill(clusters.sizes < 2, -1).argmax())
        rows = (labels == worst).nonzero()[:, 0]
        rows = rows[principal_positions(points[rows] - clusters.centers[worst]).argsort(stable=True)]
        in_second_half = (torch.arange(len(rows)) >= len(rows) // 2).long()
        pair = torch.tensor([worst, empty])
        labels[rows] = pair[in_second_half]
        for values, halves in zip(clusters, moments(points[rows], in_second_half, 2), strict=True):
            values[pair] = halves
    return labels, clusters
