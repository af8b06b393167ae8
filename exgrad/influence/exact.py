"""Scores from the exact gradients. Those of the queries are formed, and those of the training set stay factored."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

import exgrad
from exgrad.checks import require_finite_rows, require_memory
from exgrad.data import Batch, Stream
from exgrad.influence.blocks import Block, default_damping, over_norms
from exgrad.influence.ekfac import EKFAC, Bases

Tree = dict[str, Tensor]


def exact_blocks(
    train: Stream,
    queries: Stream,
    parameters: Mapping[str, Tensor],
    curvature: EKFAC | None,
    damping: float | None,
    normalize: bool,
    max_bytes: int,
) -> Iterator[Block]:
    """One pass over this rank's share of `train` for each `max_bytes` of queries."""
    metric = _Metric(parameters, curvature, damping, normalize)
    for places, vectors in _query_stacks(queries, metric, max_bytes):
        for batch in train:
            scores = metric.scores(metric.gradients(train, batch, "losses"), vectors).cpu()
            require_finite_rows(scores.isfinite().all(1), "gradients", batch.rows)
            yield Block(places, batch.rows, scores.T)


class _Metric:
    """The inner product aᵀ (F + damping·I)⁻¹ b. In F's eigenbasis, it weights each entry."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        curvature: EKFAC | None,
        damping: float | None,
        normalize: bool,
    ) -> None:
        self.parameters, self._normalize = parameters, normalize
        self._unchanged: Bases = dict.fromkeys(parameters)
        self._bases = self._unchanged if curvature is None else curvature.bases
        self._roots: Tree | None = None  # of the weights
        if curvature is not None:
            values = curvature.eigenvalues
            if damping is None:
                total = sum(float(part.sum()) for part in values.values())
                damping = default_damping(total, curvature._examples, sum(map(torch.numel, values.values())))
            self._roots = {
                name: (values[name].to(p.device) + damping).rsqrt_() for name, p in parameters.items()
            }

    def gradients(self, stream: Stream, batch: Batch, what: str) -> exgrad.Gradients:
        losses = stream.forward(batch)[0]
        require_finite_rows(losses.isfinite(), what, batch.rows)
        return exgrad.gradients(losses, self.parameters).in_basis(self._bases)

    def write(self, gradients: exgrad.Gradients, out: Tree) -> Tensor:
        """Write the vectors that give the queries' scores as plain inner products. Returns the queries' norms."""
        gradients.stack(out=out)
        self._weigh(out)
        parts = [torch.linalg.vector_norm(part.reshape(len(part), -1), dim=1).cpu() for part in out.values()]
        norms: Tensor = torch.stack(parts).norm(dim=0)
        self._weigh(out)
        for part in out.values() if self._normalize else ():
            over_norms(part.view(len(part), -1), norms.to(part)[:, None])
        return norms

    def scores(self, gradients: exgrad.Gradients, vectors: Tree) -> Tensor:
        products = gradients.dots(vectors)
        if not self._normalize:
            return products
        return over_norms(products, gradients.in_basis(self._unchanged, self._roots).norms()[:, None])

    def _weigh(self, stacks: Tree) -> None:
        for name, root in (self._roots or {}).items():
            stacks[name].mul_(root)


def _query_stacks(queries: Stream, metric: _Metric, max_bytes: int) -> Iterator[tuple[Tensor, Tree]]:
    """The queries' places and vectors, as many at a time as fit. One stack overwrites the last."""
    dtypes = {name: torch.promote_types(p.dtype, torch.float32) for name, p in metric.parameters.items()}
    each = sum(p.numel() * dtypes[name].itemsize for name, p in metric.parameters.items())
    room = max(1, min(queries.size, max_bytes // max(1, each)))
    remedy = "Pass a smaller max_bytes, fewer layers, or a GradientStore as train."
    require_memory(room * each, queries.device, "Holding the queries' gradients", remedy)
    stack = {name: p.new_empty((room, *p.shape), dtype=dtypes[name]) for name, p in metric.parameters.items()}
    places, used = torch.empty(room, dtype=torch.int64), 0
    for batch in queries:
        gradients, start = metric.gradients(queries, batch, "queries' losses"), 0
        while start < len(batch.rows):
            rows = batch.rows[start : start + room - used]
            window = {name: part[used : used + len(rows)] for name, part in stack.items()}
            norms = metric.write(gradients[start : start + len(rows)], window)
            require_finite_rows(norms.isfinite(), "queries' gradients", rows)
            places[used : used + len(rows)] = rows
            start, used = start + len(rows), (used + len(rows)) % room
            if used == 0:
                yield places.clone(), stack
        del gradients
    if used:
        yield places[:used], {name: part[:used] for name, part in stack.items()}
