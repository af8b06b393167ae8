"""The batch's mean matrix, as an operator."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from exgrad.checks import require_count
from exgrad.curvature.estimate import probe_batches
from exgrad.curvature.matrices import Matrices
from exgrad.curvature.summands import ENTRIES
from exgrad.eager import eager
from exgrad.errors import ExgradError
from exgrad.first_order.trees import Tree
from exgrad.flat import FlatSpace
from exgrad.graph.calls import no_side_effects
from exgrad.graph.freshness import Freshness
from exgrad.progress import patient_bar, progress_bar
from exgrad.solvers.lanczos import MAX_BYTES, Limits, largest_eigenpairs, largest_eigenvalues
from exgrad.solvers.operators import Operators

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


class MeanCurvature:
    """H = mean H_i, made by ``Curvature.mean()``. It is valid as long as that ``Curvature`` is.

    >>> import exgrad
    >>> weight = torch.ones(2, requires_grad=True)
    >>> mean = exgrad.hessians((torch.tensor([[3.0, 0.0], [0.0, 1.0]]) @ weight).square(), weight).mean()
    >>> values, vectors = mean.eigenpairs()
    >>> mean.diagonal().round(), values.round(), vectors.abs().round()
    (tensor([9., 1.]), tensor([9.]), tensor([[1., 0.]]))
    """

    def __init__(self, matrices: Matrices, freshness: Freshness) -> None:
        self._matrices, self._layout, self._freshness = matrices, matrices.layout, freshness
        self._space = FlatSpace(dict(enumerate(self._layout.leaves)))

    def matvec(self, v: Tree) -> Tree:
        """The tree H·v. The first call builds a graph that later ones reuse."""
        return self._layout.build([*self._times(dict(enumerate(self._layout.parse(v, "v")))).values()])

    @no_side_effects
    def diagonal(self, *, probes: int | None = None, seed: int = 0) -> Tree:
        """The tree of H's diagonal: exact, or unbiased from so many ``probes``, as in ``Curvature.estimate``."""
        leaves = self._layout.leaves
        sums = [leaf.zeros().to(leaf.working) for leaf in leaves]
        self._freshness.require()
        probes = None if probes is None else require_count(probes, "probes")
        for rows, group in self._matrices.groups():
            if probes is None:
                summands = group.diagonal()
            else:
                exact, draw, step, _ = group.samples(probes, seed + (rows.start << 32))
                summands = chain(exact, chain.from_iterable(map(draw, probe_batches(probes, step))))
            for summand in summands:
                summand.add_to(sums[summand.position], ENTRIES)
        count = self._matrices.count
        return self._layout.build([leaf.shaped(s / count) for leaf, s in zip(leaves, sums, strict=True)])

    @eager
    def eigenvalues(self, k: int = 1, *, max_bytes: int = MAX_BYTES, progress: bool | None = None) -> Tensor:
        """The k algebraically largest, descending and with repeats, by Lanczos iteration.

        Args:
            max_bytes: bounds the vectors that it holds, down to three for k = 1, and to 3k + 6 otherwise.
            progress: whether to show a bar. By default, one appears after a few seconds.
        """
        with self._operator(progress) as operator:
            return largest_eigenvalues(operator, k, Limits(max_bytes=max_bytes))[0]

    @eager
    def eigenpairs(
        self,
        k: int = 1,
        *,
        start: Tree = None,
        rtol: float | None = None,
        max_bytes: int = MAX_BYTES,
        progress: bool | None = None,
    ) -> tuple[Tensor, Tree]:
        """``eigenvalues(k)``, and their orthonormal eigenvectors as a tree of ``(k, *shape)``.

        Args:
            start: the vectors of an earlier call, as on another batch or some steps ago. They save iterations.
            rtol: stop once ‖Hv − λv‖ is below this share of ‖H‖. The default is 1e-7 in float64, and else 1e-4.
            max_bytes: as for ``eigenvalues``, besides the result. With room for fewer than 11 vectors, the one
                eigenvector takes a second run of the iteration.
        """
        if start is not None:
            start = self._space.flatten(dict(enumerate(self._layout.parse(start, "start", (k,)))), 1, k)
            if not start.isfinite().all():
                raise ExgradError("start holds NaN or infinity. Pass an earlier call's vectors, or None.")
        with self._operator(progress) as operator:
            values, vectors = largest_eigenpairs(operator, k, Limits(rtol, max_bytes=max_bytes), start)
        return values[0], self._layout.build(list(self._space.unflatten(vectors[0]).values()))

    def to_scipy(self) -> LinearOperator:
        """H as a ``scipy.sparse.linalg.LinearOperator`` on flat vectors, in the order of ``wrt``."""
        from scipy.sparse.linalg import LinearOperator

        def times(vector: Any) -> Any:
            if np.iscomplexobj(vector):
                return times(vector.real) + 1j * times(vector.imag)
            return self._flat(torch.tensor(np.array(vector, dtype=dtype).ravel())).cpu().numpy()

        dtype = np.float64 if self._layout.working == torch.float64 else np.float32
        return LinearOperator((self._layout.size,) * 2, matvec=times, rmatvec=times, dtype=dtype)

    @contextmanager
    def _operator(self, shown: bool | None) -> Iterator[Operators]:
        space, description = self._space, "Iterating for eigenvalues"
        bar = patient_bar(description) if shown is None else progress_bar(description, enabled=shown)
        with bar as advance:

            def times(vectors: Tensor) -> Tensor:
                advance()
                return self._flat(vectors[0])[None]

            yield Operators(times, 1, space.size, space.dtype, space.device)

    @no_side_effects
    def _times(self, vectors: Mapping[int, Tensor]) -> dict[int, Tensor]:
        self._freshness.require()
        parts = self._matrices.summed_product(vectors)
        return {at: parts.pop(at) / self._matrices.count for at in vectors}  # each is freed in turn

    def _flat(self, vector: Tensor) -> Tensor:
        return self._space.flatten(self._times(self._space.unflatten(vector)))
