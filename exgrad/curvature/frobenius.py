"""Frobenius norms from E‖Hv‖² = ‖H‖², for random signs v, with control variates from the Gauss-Newton matrices G.

After training, a few eigenvalues carry most of ‖H‖, and they make ‖Hv‖² noisy. For any vector y and random signs v,
‖y‖² − (y·v)² has mean zero, so adding it leaves the estimate unbiased. With y = Hq for a unit vector q, it replaces
the noisy part of ‖Hv‖² along q by its exact value, as Hutch++ does (Meyer et al., 2021). G's leading eigenvectors
are good q, and take first-order passes only. For its other eigenvectors, Gq stands in for Hq.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import TypeAlias

import torch
from torch import Tensor

from exgrad.curvature.estimate import Estimate, probe_signs
from exgrad.curvature.gauss_newton import GaussNewton
from exgrad.curvature.hessian import Hessians
from exgrad.curvature.loss_hessian import LossHessian
from exgrad.curvature.matrices import Vectors
from exgrad.einsum.cost import DEFAULT_MAX_BYTES
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.trees import Layout, Tree

Products: TypeAlias = Callable[[Vectors], list[Gradients]]  # H_i·v_i, for consecutive groups of examples
_MOST_EXACT_COLUMNS, _SAMPLES = 16, 8  # with more outputs than the first, so many samples stand in for G


def plain_estimate(
    products: Products, layout: Layout, probes: int, seed: int, offsets: Tensor | float = 0
) -> Estimate:
    """``offsets`` (probe, example) are added to the samples, and have mean zero."""
    draws = (products(probe_signs(layout, seed, probe)) for probe in range(probes))
    squares = (
        torch.stack([torch.cat([group.norms().square() for group in groups]) for groups in draws]) + offsets
    )
    mean = squares.mean(0)
    error = squares.std(0) / probes**0.5 if probes > 1 else torch.full_like(mean, torch.inf)
    # The root's slope has no bound at zero, so a square smaller than its own error counts as that error.
    slopes = 2 * torch.maximum(mean, error.nan_to_num(posinf=0)).sqrt()
    return Estimate(mean.clamp_min(0).sqrt(), error / slopes.masked_fill(slopes == 0, 1))


def deflated_estimate(
    hessians: Hessians, outputs: Tensor, products: Products, probes: int, seed: int
) -> Estimate:
    layout, tensors, loss = hessians.layout, hessians.tensors, LossHessian(hessians.losses, outputs)
    samples = None if loss.width <= _MOST_EXACT_COLUMNS else _SAMPLES
    # Its samples must not repeat the probes' signs.
    ggn = GaussNewton(layout, tensors, loss, loss.model(tensors), samples, ~seed)
    deflated = min(probes // 4, ggn.width)
    draws = probes - deflated
    offsets = _offsets(ggn, _controls(ggn, products, deflated), draws, seed)
    value, stderr = plain_estimate(products, layout, draws, seed, offsets)
    # The spread of few draws is itself uncertain: this is Student's quantile over the normal one, near 95%.
    return Estimate(value, stderr * (1 + 1.25 / max(1, draws - 1)))


def _offsets(ggn: GaussNewton, controls: Iterator[list[Gradients]], draws: int, seed: int) -> Tensor:
    """(probe, example): Σ ‖y‖² − (y·v)² over the controls y, one of which is held at a time."""
    layout, offsets = ggn.layout, ggn.zeros(draws)
    step = max(1, DEFAULT_MAX_BYTES // max(1, layout.size * layout.working.itemsize))
    chunks = [range(draws)[start : start + step] for start in range(0, draws, step)]

    @lru_cache(maxsize=1)
    def stack(probes: range) -> Tree:
        signs = [probe_signs(layout, seed, probe) for probe in probes]
        return layout.build([torch.stack(parts) for parts in zip(*signs, strict=True)])

    for groups in controls:
        for rows, y in zip(offsets.split(list(map(len, groups))), groups, strict=True):
            rows += y.norms().square()[:, None]
            rows -= torch.cat([y.dots(stack(chunk)) for chunk in chunks], 1).square()
    return offsets.T


def _controls(ggn: GaussNewton, products: Products, deflated: int) -> Iterator[list[Gradients]]:
    values, weights = ggn.eigenpairs()
    for rank in range(deflated):
        yield products(ggn.combined(weights[:, :, rank]))
    # A sampled matrix has all of G's trace in a few eigenvalues, so its products are unlike H's.
    for rank in range(deflated, ggn.width if ggn.is_exact else 0):
        arrays = ggn.combined(weights[:, :, rank] * values[:, rank, None])
        yield [Gradients._of(ggn.layout, arrays, ggn.count)]
