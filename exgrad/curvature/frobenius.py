"""Frobenius norms from E‖Hv‖² = ‖H‖², for random signs v, with control variates from the Gauss-Newton matrices G.

After training, a few eigenvalues carry most of ‖H‖, and they make ‖Hv‖² noisy. For any vector y and random signs v,
‖y‖² − (y·v)² has mean zero, so adding it leaves the estimate unbiased. With y = Hq for a unit vector q, it replaces
the noisy part of ‖Hv‖² along q by its exact value, as Hutch++ does (Meyer et al., 2021). G's leading eigenvectors
are good q, and take first-order passes only. For its other eigenvectors, Gq stands in for Hq.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from exgrad.curvature.cost import chunks
from exgrad.curvature.estimate import Estimate, probe_signs
from exgrad.curvature.gauss_newton import GaussNewton
from exgrad.curvature.hessian import Hessians
from exgrad.curvature.loss_hessian import LossHessian
from exgrad.curvature.matrices import Matrices
from exgrad.einsum.cost import DEFAULT_MAX_BYTES
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.trees import Tree

_MOST_EXACT_COLUMNS, _SAMPLES = 16, 8  # with more outputs than the first, so many samples stand in for G


def plain_estimate(matrices: Matrices, probes: int, seed: int, offsets: Tensor | float = 0) -> Estimate:
    """``offsets`` (probe, example) are added to the samples, and have mean zero."""
    draws = (matrices.products_by_group(probe_signs(matrices, seed, probe)) for probe in range(probes))
    squares = torch.stack([_squared_norms(groups) for groups in draws]) + offsets
    mean = squares.mean(0)
    error = squares.std(0) / probes**0.5 if probes > 1 else torch.full_like(mean, torch.inf)
    # The root's slope has no bound at zero, so a square smaller than its own error counts as that error.
    slopes = 2 * torch.maximum(mean, error.nan_to_num(posinf=0)).sqrt()
    return Estimate(mean.clamp_min(0).sqrt(), error / slopes.masked_fill(slopes == 0, 1))


def deflated_estimate(hessians: Hessians, outputs: Tensor, probes: int, seed: int) -> Estimate:
    layout, loss = hessians.layout, LossHessian(hessians.losses, outputs)
    samples = None if loss.width <= _MOST_EXACT_COLUMNS else _SAMPLES
    ggn = GaussNewton(layout, hessians.tensors, loss, samples, ~seed)  # whose signs must not be the probes'
    deflated = min(probes // 4, ggn.width)
    draws = probes - deflated
    step = max(1, DEFAULT_MAX_BYTES // max(1, layout.size * ggn.dtype.itemsize))

    @lru_cache(maxsize=1)
    def stack(start: int, stop: int) -> Tree:
        signs = [probe_signs(ggn, seed, probe).values() for probe in range(start, stop)]
        return layout.build([torch.stack(parts) for parts in zip(*signs, strict=True)])

    offsets = ggn.zeros(draws)  # Σ ‖y‖² − (y·v)² over the controls y, one of which is held at a time
    for groups in _controls(hessians, ggn, deflated):
        offsets += _squared_norms(groups)[:, None]
        for chunk in chunks(draws, step):
            offsets[:, chunk] -= torch.cat([y.dots(stack(chunk.start, chunk.stop)) for y in groups]).square()
        del groups
    stack.cache_clear()
    value, stderr = plain_estimate(hessians, draws, seed, offsets.T)
    # The spread of few draws is itself uncertain: this is Student's quantile over the normal one, near 95%.
    return Estimate(value, stderr * (1 + 1.25 / max(1, draws - 1)))


def _controls(hessians: Hessians, ggn: GaussNewton, deflated: int) -> Iterator[list[Gradients]]:
    """For G's eigenvectors q, by falling size of their eigenvalues. Where that is rounding error, q is zero."""
    values, images = ggn.eigensystem(ggn.everything)
    sizes, order = values.abs().sort(1, descending=True)
    values, images = values.gather(1, order), images.gather(2, order[:, None].expand_as(images))
    noise = sizes <= sizes[:, :1] * torch.finfo(values.dtype).eps * 16
    weights = images / values.masked_fill(noise, torch.inf)[:, None]
    for rank in range(deflated):
        yield hessians.products_by_group(ggn.combined(weights[:, :, rank]))
    # A sampled matrix has all of G's trace in a few eigenvalues, so its products are unlike H's.
    for rank in range(deflated, ggn.width if ggn.is_exact else 0):
        yield [ggn.gradients(ggn.combined(weights[:, :, rank] * values[:, rank, None]))]


def _squared_norms(groups: list[Gradients]) -> Tensor:
    return torch.cat([group.norms().square() for group in groups])
