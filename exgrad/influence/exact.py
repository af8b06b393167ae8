"""Scores from the exact gradients. Those of the queries are formed, and those of the training set stay factored."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from exgrad import Gradients
from exgrad.checks import require_finite_rows, require_memory, working_dtype
from exgrad.data import Batch, Runner
from exgrad.flat import FlatSpace
from exgrad.influence.blocks import InfluenceOptions, ScoreBlock, default_damping, over_norms
from exgrad.influence.ekfac import EKFAC
from exgrad.store.sketches import Parameters, for_each_part

Tree = dict[str, Tensor]


def exact_blocks(
    train: Runner, queries: Runner, parameters: Parameters, curvature: EKFAC | None, options: InfluenceOptions
) -> Iterator[ScoreBlock]:
    """One pass over this rank's share of `train` for each `max_bytes` of queries."""
    metric = _Metric(parameters, curvature, options)
    for places, vectors in _query_stacks(queries, metric, options.max_bytes):
        for batch in train:
            scores = metric.scores(_losses(train, batch, "losses"), vectors)
            require_finite_rows(scores.isfinite().all(1), "gradients", batch.rows)
            yield ScoreBlock(places, batch.rows, scores.T)


class _Metric:
    """The inner product aᵀ (F + damping·I)⁻¹ b. In F's eigenbasis, it weights each entry."""

    def __init__(self, parameters: Parameters, curvature: EKFAC | None, options: InfluenceOptions) -> None:
        self.parameters, self._normalize = parameters, options.normalize
        self._bases: dict[str, Any] = dict.fromkeys(parameters)
        self._roots: Tree = {}  # of the weights
        if curvature is not None:
            values = curvature.eigenvalues
            if (damping := options.damping) is None:
                total = sum(float(part.sum()) for part in values.values())
                damping = default_damping(total, curvature._examples, sum(map(torch.numel, values.values())))
            # By position, since a wrapper may have changed the names.
            self._bases = dict(zip(parameters, curvature.bases.values(), strict=True))
            pairs = zip(parameters.items(), values.values(), strict=True)
            self._roots = {name: (value.to(p.device) + damping).rsqrt_() for (name, p), value in pairs}

    def write(self, losses: Tensor, rows: slice, out: Tree) -> Tensor:
        """Write the vectors that give the queries' scores as plain inner products. Returns the queries' norms."""

        def stack(part: Gradients, names: list[str]) -> None:
            part.in_basis(_only(names, self._bases))[rows].stack(out=_only(names, out))

        for_each_part(losses, self.parameters, stack)
        self._weigh(out)
        parts = [torch.linalg.vector_norm(part.reshape(len(part), -1), dim=1).cpu() for part in out.values()]
        norms: Tensor = torch.stack(parts).norm(dim=0)
        self._weigh(out)
        for part in out.values() if self._normalize else ():
            over_norms(part.view(len(part), -1), norms.to(part)[:, None])
        return norms

    def scores(self, losses: Tensor, vectors: Tree) -> Tensor:
        dtype, count = FlatSpace(self.parameters).dtype, len(next(iter(vectors.values())))
        products = torch.zeros(len(losses), count, dtype=dtype, device="cpu")
        squares = products.new_zeros(len(losses))

        def add(part: Gradients, names: list[str]) -> None:
            rotated = part.in_basis(_only(names, self._bases))
            products.add_(rotated.dots(_only(names, vectors)).cpu())
            if self._normalize:
                scales = _only(names, self._roots) if self._roots else None
                squares.add_(rotated.in_basis(dict.fromkeys(names), scales).norms().square().cpu())

        for_each_part(losses, self.parameters, add)
        return over_norms(products, squares.sqrt()[:, None]) if self._normalize else products

    def _weigh(self, stacks: Tree) -> None:
        for name, root in self._roots.items():
            stacks[name].mul_(root)


def _only(names: list[str], tree: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tree[name] for name in names}


def _losses(runner: Runner, batch: Batch, what: str) -> Tensor:
    losses = runner.forward(batch)[0]
    require_finite_rows(losses.isfinite(), what, batch.rows)
    return losses


def _query_stacks(queries: Runner, metric: _Metric, max_bytes: int) -> Iterator[tuple[Tensor, Tree]]:
    """The queries' places and vectors, as many at a time as fit. One stack overwrites the last."""
    dtypes = {name: working_dtype(p.dtype) for name, p in metric.parameters.items()}
    each = sum(p.numel() * dtypes[name].itemsize for name, p in metric.parameters.items())
    room = max(1, min(queries.size, max_bytes // max(1, each)))
    remedy = "Pass a smaller max_bytes, fewer layers, or a GradientStore as train."
    require_memory(room * each, queries.device, "Holding the queries' gradients", remedy)
    stack = {name: p.new_empty((room, *p.shape), dtype=dtypes[name]) for name, p in metric.parameters.items()}
    places, used = torch.empty(room, dtype=torch.int64), 0
    for batch in queries:
        losses, start = _losses(queries, batch, "queries' losses"), 0
        while start < len(batch.rows):
            rows = batch.rows[start : start + room - used]
            window = {name: part[used : used + len(rows)] for name, part in stack.items()}
            norms = metric.write(losses, slice(start, start + len(rows)), window)
            require_finite_rows(norms.isfinite(), "queries' gradients", rows)
            places[used : used + len(rows)] = rows
            start, used = start + len(rows), (used + len(rows)) % room
            if used == 0:
                yield places.clone(), stack
        del losses
    if used:
        yield places[:used], {name: part[:used] for name, part in stack.items()}
