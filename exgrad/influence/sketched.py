"""Scores from a store: s_qᵀ (SᵀS / N + damping·I)⁻¹ s_i, with the queries sketched by the store's map."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from exgrad.checks import require_finite_rows
from exgrad.data import Batch, Ranks, Runner, progress_bar
from exgrad.errors import ExgradError
from exgrad.influence.blocks import InfluenceOptions, ScoreBlock, default_damping, over_norms
from exgrad.store import GradientStore
from exgrad.store.rows import Records, losses_differ, measure, rounding_of
from exgrad.store.sketches import Parameters

_SCORES_AT_ONCE = 2**22


def sketched_blocks(
    store: GradientStore, queries: Runner, parameters: Parameters, options: InfluenceOptions
) -> Iterator[ScoreBlock]:
    """One pass over the store, whose blocks the ranks take in turn."""
    ranks, dtype = Ranks(options.group), store.norms.dtype
    vectors = _sketches(queries, parameters, store, has_its_loss=options.query_loss is None).double()
    factor = None if options.curvature is None else _cholesky(store, options.damping)
    vectors = _whitened(vectors, factor)
    if options.normalize:
        vectors = over_norms(vectors, vectors.norm(dim=1, keepdim=True))
    if factor is not None:
        vectors = torch.linalg.solve_triangular(factor, vectors, upper=False, left=False)
        factor = factor.to(dtype)
    vectors, places = vectors.to(dtype), torch.arange(queries.size)
    step = max(1, _SCORES_AT_ONCE // max(vectors.shape))
    with progress_bar("Searching", len(store), enabled=options.progress and ranks.rank == 0) as advance:
        for at, (rows, block) in enumerate(store.chunks(step)):
            if at % ranks.size == ranks.rank:
                scores = (block @ vectors.T).T
                if options.normalize:
                    scores = over_norms(scores, _whitened(block, factor).norm(dim=1))
                yield ScoreBlock(places, rows, scores)
            advance(len(rows))


def _sketches(queries: Runner, parameters: Parameters, store: GradientStore, has_its_loss: bool) -> Tensor:
    def sketch(batch: Batch) -> list[Tensor]:
        losses, outputs = queries.forward(batch)
        rounding = rounding_of([losses, outputs])
        del outputs
        columns = measure(batch, losses, parameters, store._about)
        if has_its_loss and store._probe is None:
            _require_stored_losses(columns, store, rounding)
        return [torch.from_numpy(columns["sketches"])]

    (sketches,) = queries.collect(sketch)
    require_finite_rows(sketches.isfinite().all(1), "queries' gradients")
    return sketches


def _require_stored_losses(queries: Records, store: GradientStore, rounding: float) -> None:
    """A store without a probe can only be checked by the queries that are among its examples."""
    _, ours, theirs = np.intersect1d(queries["digests"], store._digests, return_indices=True)
    by_chance = len(queries["digests"]) * len(store) / 2**32
    differing = losses_differ(torch.from_numpy(queries["losses"][ours]), store.losses[theirs], rounding)
    if differing.sum() > 1e5 * by_chance:
        raise ExgradError(
            "The store was made with another forward pass or another loss: a query is its row "
            f"{theirs[differing.numpy()][0]}, but has another loss than is stored. Pass the model and the loss that it "
            "was made with, or make a new one."
        )


def _cholesky(store: GradientStore, damping: float | None) -> Tensor:
    """L, with L Lᵀ = SᵀS / N + damping·I."""
    matrix = store._second_moment.clone()
    diagonal = matrix.diagonal()
    entries = min(len(diagonal), store._about.entries)  # the rest is padding
    usual = default_damping(float(diagonal.sum()), len(store), entries)
    diagonal += usual if damping is None else damping
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed:
        raise ExgradError(
            f"damping={damping!r} is lost in the rounding of the sketches' curvature, where the default is "
            f"{usual:.3g}. Pass a larger one, or leave it out."
        )
    result: Tensor = factor
    return result


def _whitened(sketches: Tensor, factor: Tensor | None) -> Tensor:
    """The rows L⁻¹ s."""
    if factor is None:
        return sketches
    result: Tensor = torch.linalg.solve_triangular(factor.T, sketches, upper=True, left=False)
    return result
