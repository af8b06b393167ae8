"""What a sampler gains over uniform sampling, known before training with it."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

import exgrad
from exgrad.checks import require_count, require_finite_rows
from exgrad.cluster.clustering import require_same_examples
from exgrad.cluster.sampler import StratifiedSampler
from exgrad.data import Data, Group, Loss, Runner
from exgrad.data.layers import chosen_parameters
from exgrad.errors import ExgradError
from exgrad.flat import FlatSpace
from exgrad.store.sketches import for_each_part

_ENTRIES_AT_ONCE = 2**21


@dataclass(frozen=True)
class GradientVariance:
    """E|batch gradient − full gradient|², for a `uniform` batch and for a `stratified` one of equal size.

    >>> GradientVariance(uniform=6.0, stratified=2.0).reduction
    3.0
    """

    uniform: float
    stratified: float

    @property
    def reduction(self) -> float:
        """`uniform / stratified`. A uniform batch has to be about this many times as large to match."""
        if self.stratified == 0:
            return math.inf if self.uniform else 1.0
        return self.uniform / self.stratified

    def __str__(self) -> str:
        return f"uniform {self.uniform:.4g}, stratified {self.stratified:.4g}: reduction {self.reduction:.3g}"


def gradient_variance(
    model: nn.Module,
    data: Data,
    sampler: StratifiedSampler,
    *,
    loss: Loss | None = None,
    max_bytes: int = 2**30,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = False,
    group: Group = None,
) -> GradientVariance:
    """The exact variance of a batch's gradient, drawn uniformly without replacement and by `sampler`.

    The sampler draws example i from its stratum s with probability p_i, one from each of B strata, so

        uniform    = (N − B) / (B (N − 1)) · (mean |g_i|² − |mean g_i|²)
        stratified = (Σ_i |g_i|² / p_i − Σ_s |Σ_{i ∈ s} g_i|²) / N²

    This uses the true gradients at the model's present weights and no sketch, so it also shows how stale a
    clustering has become. The B sums of P numbers take several passes if they exceed `max_bytes`.

    >>> from exgrad.cluster import Clustering
    >>> data = torch.ones(6, 1), torch.tensor([0, 0, 0, 0, 1, 1])  # two kinds of gradient
    >>> variance = gradient_variance(nn.Linear(1, 2), data, StratifiedSampler(Clustering(data[1]), 2))
    >>> round(variance.uniform, 4), round(variance.stratified, 4)
    (0.3556, 0.0)
    """
    runner = Runner(model, data, loss, chunk_size, seed, progress, group, ordered=True)
    runner.description = "Summing gradients"
    with runner.measuring():
        if not isinstance(sampler, StratifiedSampler):
            raise ExgradError(
                f"sampler is a {type(sampler).__name__}, whose probabilities are unknown. "
                "Pass a StratifiedSampler(clustering, batch_size)."
            )
        require_same_examples("The sampler", len(sampler.weights), runner.size)
        space = FlatSpace(chosen_parameters(runner.model, None), torch.float64, torch.device("cpu"))
        strata = torch.from_numpy(sampler._strata.labels)
        size, count = runner.size, sampler.batch_size
        at_once = max(1, require_count(max_bytes, "max_bytes") // (8 * space.size))

        squared_norms = torch.zeros(size, dtype=torch.float64)
        total, squared_sums = space.zeros(), 0.0
        for first in range(0, count, at_once):
            sums = space.zeros(min(at_once, count - first))
            _add_gradients(runner, space, strata - first, sums, squared_norms)
            runner.ranks.sum_([sums])
            total += sums.sum(0)
            squared_sums += float(sums.norm()) ** 2
        runner.ranks.sum_([squared_norms])
    require_finite_rows(squared_norms.isfinite(), "gradients")

    spread = _difference(float(squared_norms.mean()), float(total.norm() / size) ** 2)
    weighted = float((squared_norms / torch.from_numpy(sampler._strata.probabilities)).sum())
    return GradientVariance(
        uniform=spread * (size - count) / (count * max(size - 1, 1)),
        stratified=_difference(weighted, squared_sums) / size**2,
    )


def _add_gradients(
    runner: Runner, space: FlatSpace, places: Tensor, sums: Tensor, squared_norms: Tensor
) -> None:
    """Add each example's gradient to `sums[places[row]]`, if that exists.

    The variance is a difference of these two results, so both come from the same numbers, in float64.
    """
    wanted = (places >= 0) & (places < len(sums))
    blocks = space.views(sums)

    def add(rows: Tensor, part: exgrad.Gradients, names: list[str]) -> None:
        step = max(1, _ENTRIES_AT_ONCE // max(1, sum(space.parameters[name].numel() for name in names)))
        for some in wanted[rows].nonzero()[:, 0].split(step):
            for name, stack in part[some].stack().items():
                wide = stack.cpu().double()
                blocks[name].index_add_(0, places[rows[some]], wide)
                squared_norms.index_add_(0, rows[some], wide.reshape(len(some), -1).norm(dim=1).square())

    for batch in runner:
        if wanted[batch.rows].any():
            for_each_part(runner.forward(batch)[0], space.parameters, partial(add, batch.rows))


def _difference(larger: float, smaller: float) -> float:
    """`larger − smaller`, or 0 where only rounding tells them apart."""
    return larger - smaller if larger - smaller > 1e-13 * larger else 0.0
