"""Estimates with standard errors, from the samples of a diagonal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.curvature.cost import chunks
from exgrad.curvature.matrices import Matrices, Samples
from exgrad.curvature.summands import BOTH, EXAMPLES, Summand
from exgrad.first_order.sketch import random_signs
from exgrad.first_order.trees import Tree
from exgrad.progress import patient_bar

_SLICE_ENTRIES = 2**19  # of dense samples at once, so that they stay in the cache
_SMALLEST_BATCH = 8  # a batched pass is checked by a plain one, which fewer probes do not repay
_ROUNDING_UNITS = 8


class Estimate(NamedTuple):
    """``value`` has the shape of the exact quantity, and so has its standard error."""

    value: Tree
    stderr: Tree


def probe_signs(matrices: Matrices, seed: int, probe: int) -> dict[int, Tensor]:
    leaves = enumerate(matrices.leaves)
    return {at: random_signs(leaf.shape, (seed, probe, at), leaf.dtype, leaf.device) for at, leaf in leaves}


def probe_batches(probes: int, step: int = 1) -> Iterator[slice]:
    with patient_bar("Estimating curvature", probes) as advance:
        yield from chunks(probes, step if step >= _SMALLEST_BATCH else 1, advance)


def estimate_diagonal(
    samples: Samples, probes: int, values: Sequence[Tensor], errors: Sequence[Tensor]
) -> None:
    """Into zeros of shape ``(N, *shape)``, for each parameter."""
    for batch in probe_batches(probes, samples.step):
        for at, summands in _by_position(samples.draw(batch)).items():
            value, squares = values[at], errors[at]
            for columns in chunks(batch.stop - batch.start, max(1, _SLICE_ENTRIES // value.numel())):
                for sample in _added(summands, columns, BOTH, value.dtype).reshape(-1, *value.shape):
                    value += sample
                    squares.addcmul_(sample, sample)
    for value, squares in zip(values, errors, strict=True):  # now their scatter about the mean
        rounding = _ROUNDING_UNITS * torch.finfo(squares.dtype).eps
        squares.mul_(1 + rounding).addcmul_(value, value, value=-1 / probes).clamp_min_(0)
    for summand in samples.exact:
        summand.add_to(values[summand.position], BOTH)
    for value, scatter in zip(values, errors, strict=True):
        _to_standard_error(scatter, value, probes)


def estimate_traces(matrices: Matrices, probes: int, seed: int, per_parameter: bool) -> tuple[Tensor, Tensor]:
    """Values and standard errors, each ``(N, parameters)``, or ``(N, 1)``."""
    exact, draw, step, is_deep = matrices.samples(probes, seed)
    samples = matrices.zeros(len(matrices.tensors), probes)
    for batch in probe_batches(probes, step):
        columns = slice(0, batch.stop - batch.start)
        for at, summands in _by_position(draw(batch)).items():
            samples[:, at, batch] = _added(summands, columns, EXAMPLES, matrices.leaves[at].working).T
    known = matrices.traces_of(exact)
    if is_deep and probes > 2:
        samples = _blended(samples, (_quadratic_forms(matrices, probes, ~seed) - known[:, :, None]) / probes)
    values = known + samples.sum(2)
    if not per_parameter:
        values, samples = values.sum(1, keepdim=True), samples.sum(1, keepdim=True)
    return values, _to_standard_error(_squared_deviations(samples).sum(2), values, probes)


def _quadratic_forms(matrices: Matrices, probes: int, seed: int) -> Tensor:
    """Hutchinson's v·Hv, as (example, parameter, probe).

    The curvatures of a deep model's nodes largely cancel, and their noise does not. In the first layers, a whole
    parameter's trace can then be less noisy this way, though its entries are not.
    """
    forms = matrices.zeros(len(matrices.tensors), probes)
    for probe in probe_batches(probes):
        signs = probe_signs(matrices, seed, probe.start)
        for at, array in matrices.products(signs).items():
            forms[:, at, probe.start] = matrices.inner({at: array}, {at: signs[at]})
    return forms


def _blended(first: Tensor, second: Tensor) -> Tensor:
    """Weighted by their inverse variances. Each probe's weight comes from the other probes, so that it adds no bias."""

    def scatter_of_others(samples: Tensor) -> Tensor:
        squares, probes = _squared_deviations(samples), samples.shape[2]
        return (squares.sum(2, keepdim=True) - squares * (probes / (probes - 1))).clamp_min(0)

    ours, theirs = scatter_of_others(first), scatter_of_others(second)
    return first.lerp(second, (ours / (ours + theirs)).nan_to_num(0))


def _squared_deviations(samples: Tensor) -> Tensor:
    return (samples - samples.mean(2, keepdim=True)).square()


def _by_position(summands: Sequence[Summand]) -> dict[int, list[Summand]]:
    found: dict[int, list[Summand]] = {}
    for summand in summands:
        found.setdefault(summand.position, []).append(summand)
    return found


def _added(summands: Sequence[Summand], columns: slice, keep: slice, dtype: torch.dtype) -> Tensor:
    first, *others = (summand.by_column(columns, keep, dtype) for summand in summands)
    return sum((other.reshape(first.shape) for other in others), first)


def _to_standard_error(scatter: Tensor, value: Tensor, probes: int) -> Tensor:
    """In place, from the scatter of the probes' shares. It covers the rounding of a value that has no noise."""
    if probes == 1:
        return scatter.add_(torch.inf)
    # The spread of few, skewed draws is itself uncertain. With this factor, two errors hold squares of normal
    # draws, the worst common case, nine times out of ten.
    scatter.mul_(probes / (probes - 1)).sqrt_().mul_(1 + 2.5 / (probes - 1))
    rounding = value.abs().mul_(_ROUNDING_UNITS * torch.finfo(value.dtype).eps)
    return torch.maximum(scatter, rounding, out=scatter)
