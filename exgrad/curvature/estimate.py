"""Estimates with standard errors, from the samples of a diagonal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.curvature.matrices import BOTH, EXAMPLES, DiagonalPart, Matrices
from exgrad.curvature.progress import Progress
from exgrad.first_order.sketch import random_signs
from exgrad.first_order.trees import Layout, Tree

_SLICE_ENTRIES = 2**19  # of dense samples at once, so that they stay in the cache


class Estimate(NamedTuple):
    """``value`` has the shape of the exact quantity, and so has its standard error."""

    value: Tree
    stderr: Tree


def probe_signs(layout: Layout, seed: int, probe: int) -> list[Tensor]:
    return [
        random_signs(leaf.shape, (seed, probe, position), leaf.dtype, leaf.device)
        for position, leaf in enumerate(layout.leaves)
    ]


def estimate_diagonal(
    matrices: Matrices, probes: int, seed: int, values: Sequence[Tensor], errors: Sequence[Tensor]
) -> None:
    """Into zeros of shape ``(N, *shape)``, for each parameter."""
    exact, drawn, _ = matrices.samples(probes, seed)
    for parts in drawn:
        for position, summands in _by_position(parts).items():
            value, squares, width = values[position], errors[position], summands[0].right.shape[0]
            step = max(1, _SLICE_ENTRIES // value.numel())
            for start in range(0, width, step):
                columns = range(start, min(width, start + step))
                for sample in _added(summands, columns, BOTH, value.dtype).reshape(-1, *value.shape):
                    value += sample
                    squares.addcmul_(sample, sample)
    for value, squares in zip(values, errors, strict=True):  # now their scatter about the mean
        rounding = _rounding(squares.dtype)
        squares.mul_(1 + rounding).addcmul_(value, value, value=-1 / probes).clamp_min_(0)
    for part in exact:
        part.add_to(values[part.position], BOTH)
    for value, scatter in zip(values, errors, strict=True):
        _to_standard_error(scatter, value, probes)


def estimate_traces(matrices: Matrices, probes: int, seed: int, per_parameter: bool) -> tuple[Tensor, Tensor]:
    """Values and standard errors, each ``(N, parameters)``, or ``(N, 1)``."""
    exact, drawn, is_deep = matrices.samples(probes, seed)
    samples, done = matrices.zeros(len(matrices.tensors), probes), 0
    for parts in drawn:
        columns = range(parts[0].right.shape[0] if parts else 0)
        for position, summands in _by_position(parts).items():
            dtype = matrices.layout.leaves[position].working
            samples[:, position, done : done + len(columns)] = _added(summands, columns, EXAMPLES, dtype).T
        done += len(columns)
    known = matrices.traces_of(exact)
    if is_deep and probes > 2:
        samples = _blended(samples, (_quadratic_forms(matrices, probes, ~seed) - known[:, :, None]) / probes)
    values = known + samples.sum(2)
    if not per_parameter:
        values, samples = values.sum(1, keepdim=True), samples.sum(1, keepdim=True)
    scatter = (samples - samples.mean(2, keepdim=True)).square().sum(2)
    return values, _to_standard_error(scatter, values, probes)


def _quadratic_forms(matrices: Matrices, probes: int, seed: int) -> Tensor:
    """Hutchinson's v·Hv, as (example, parameter, probe).

    The curvatures of a deep model's nodes largely cancel, and their noise does not. In the first layers, a whole
    parameter's trace can then be less noisy this way, though its entries are not.
    """
    forms = matrices.zeros(len(matrices.tensors), probes)
    with Progress(probes, "Estimating curvature") as progress:
        for (probe,) in progress.over(probes, 1):
            signs = probe_signs(matrices.layout, seed, probe)
            arrays = matrices.products(signs)
            for position in matrices.everything:
                own = [array if at == position else None for at, array in enumerate(arrays)]
                forms[:, position, probe] = matrices.inner(own, 1, signs)
    return forms


def _blended(first: Tensor, second: Tensor) -> Tensor:
    """Weighted by their inverse variances. Each probe's weight comes from the other probes, so that it adds no bias."""

    def scatter_of_others(samples: Tensor) -> Tensor:
        squares, probes = (samples - samples.mean(2, keepdim=True)).square(), samples.shape[2]
        return (squares.sum(2, keepdim=True) - squares * (probes / (probes - 1))).clamp_min(0)

    ours, theirs = scatter_of_others(first), scatter_of_others(second)
    return first.lerp(second, (ours / (ours + theirs)).nan_to_num(0))


def _by_position(parts: Sequence[DiagonalPart]) -> dict[int, list[DiagonalPart]]:
    found = defaultdict(list)
    for part in parts:
        found[part.position].append(part)
    return found


def _added(parts: Sequence[DiagonalPart], columns: range, keep: slice, dtype: torch.dtype) -> Tensor:
    first, *others = (part.by_column(columns, keep, dtype) for part in parts)
    return sum((other.reshape(first.shape) for other in others), first)


def _rounding(dtype: torch.dtype) -> float:
    return 8 * torch.finfo(dtype).eps


def _to_standard_error(scatter: Tensor, value: Tensor, probes: int) -> Tensor:
    """In place, from the scatter of the probes' shares. It covers the rounding of a value that has no noise."""
    if probes == 1:
        return scatter.add_(torch.inf)
    # The spread of few, skewed draws is itself uncertain. With this factor, two errors hold squares of normal
    # draws, the worst common case, nine times out of ten.
    scatter.mul_(probes / (probes - 1)).sqrt_().mul_(1 + 2.5 / (probes - 1))
    return torch.maximum(scatter, value.abs().mul_(_rounding(value.dtype)), out=scatter)
