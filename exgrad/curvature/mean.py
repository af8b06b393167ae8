"""The batch's mean matrix, as an operator."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from exgrad import solvers
from exgrad.checks import require_count
from exgrad.curvature.matrices import ENTRIES, Matrices
from exgrad.curvature.progress import Progress
from exgrad.eager import eager
from exgrad.errors import ExgradError
from exgrad.first_order.trees import Tree
from exgrad.flat import FlatSpace
from exgrad.graph.calls import no_side_effects
from exgrad.graph.freshness import Freshness
from exgrad.solvers import MAX_BYTES

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


class MeanCurvature:
    """H = mean H_i, made by ``Curvature.mean()``. It is valid as long as that ``Curvature`` is."""

    def __init__(self, matrices: Matrices, freshness: Freshness) -> None:
        self._matrices, self._layout, self._freshness = matrices, matrices.layout, freshness
        self._space = FlatSpace(dict(enumerate(self._layout.leaves)))

    def matvec(self, v: Tree) -> Tree:
        """The tree H·v. The first call builds a graph that later ones reuse."""
        return self._layout.build(self._times(self._layout.parse(v, "v")))

    @no_side_effects
    def diagonal(self, *, probes: int | None = None, seed: int = 0) -> Tree:
        """The tree of H's diagonal: exact, or unbiased from so many ``probes``, as in ``Curvature.estimate``."""
        leaves = self._layout.leaves
        sums = [leaf.zeros().to(leaf.working) for leaf in leaves]
        self._freshness.require()
        for number, matrices in enumerate(self._matrices.separated()):
            if probes is None:
                parts = matrices.diagonal()
            else:
                exact, drawn, _ = matrices.samples(require_count(probes, "probes"), seed + (number << 32))
                parts = chain(exact, chain.from_iterable(drawn))
            for part in parts:
                part.add_to(sums[part.position], ENTRIES)
        return self._layout.build(
            [leaf.shaped(s / self._matrices.count) for leaf, s in zip(leaves, sums, strict=True)]
        )

    @eager
    def eigenvalues(self, k: int = 1, *, max_bytes: int = MAX_BYTES, progress: bool | None = None) -> Tensor:
        """The k algebraically largest, descending and with repeats, by Lanczos iteration.

        Args:
            max_bytes: bounds the vectors that it holds, down to three for k = 1, and to 3k + 6 otherwise.
            progress: whether to show a bar. By default, one appears after a few seconds.
        """
        k, limits = self._checked(k), solvers.Limits(max_bytes=max_bytes)
        with self._operator(progress) as operator:
            return solvers.largest_eigenvalues(operator, k, limits)[0]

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

        >>> import exgrad
        >>> weight = torch.ones(2, requires_grad=True)
        >>> losses = (torch.tensor([[3.0, 0.0], [0.0, 1.0]]) @ weight).square()
        >>> values, vectors = exgrad.hessians(losses, weight).mean().eigenpairs()
        >>> values.round(), vectors.abs().round()
        (tensor([9.]), tensor([[1., 0.]]))
        """
        layout, k = self._layout, self._checked(k)
        if start is not None:
            start = self._space.flatten(dict(enumerate(layout.parse(start, "start", (k,)))), 1, k)
            if not start.isfinite().all():
                raise ExgradError("start holds NaN or infinity. Pass an earlier call's vectors, or None.")
        with self._operator(progress) as operator:
            values, vectors = solvers.largest_eigenpairs(
                operator, k, solvers.Limits(rtol, max_bytes=max_bytes), start
            )
        return values[0], layout.build(list(self._space.unflatten(vectors[0]).values()))

    def to_scipy(self) -> LinearOperator:
        """H as a ``scipy.sparse.linalg.LinearOperator`` on flat vectors, in the order of ``wrt``."""
        from scipy.sparse.linalg import LinearOperator

        def times(vector: Any) -> Any:
            if np.iscomplexobj(vector):
                return times(vector.real) + 1j * times(vector.imag)
            return self._flat(torch.tensor(np.array(vector, dtype=dtype).ravel())).cpu().numpy()

        dtype = np.float64 if self._layout.working == torch.float64 else np.float32
        return LinearOperator((self._layout.size,) * 2, matvec=times, rmatvec=times, dtype=dtype)

    def _checked(self, k: int) -> int:
        size = self._layout.size
        return require_count(k, "k", most=size, why=f" on a matrix with {size} eigenvalues")

    @contextmanager
    def _operator(self, shown: bool | None) -> Iterator[solvers.Operators]:
        layout = self._layout
        with Progress(None, "Iterating for eigenvalues", shown) as progress:

            def times(vectors: Tensor) -> Tensor:
                progress.skip(1)
                return self._flat(vectors[0])[None]

            yield solvers.Operators(times, 1, layout.size, layout.working, layout.leaves[0].device)

    @no_side_effects
    def _times(self, vectors: list[Tensor]) -> list[Tensor]:
        self._freshness.require()
        parts = self._matrices.summed_product(vectors)
        return [parts.pop(0) / self._matrices.count for _ in vectors]  # each is freed in turn

    def _flat(self, vector: Tensor) -> Tensor:
        products = self._times(list(self._space.unflatten(vector).values()))
        return self._space.flatten(dict(enumerate(products)))
