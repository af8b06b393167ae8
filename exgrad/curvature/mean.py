"""The batch's mean matrix, as an operator."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from exgrad import solvers
from exgrad.curvature.matrices import ENTRIES, Matrices
from exgrad.first_order.trees import Tree
from exgrad.graph.calls import no_side_effects
from exgrad.graph.freshness import Freshness

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


class MeanCurvature:
    """H = mean H_i, made by ``Curvature.mean()``. It is valid as long as that ``Curvature`` is."""

    def __init__(self, matrices: Matrices, freshness: Freshness) -> None:
        self._matrices, self._layout, self._freshness = matrices, matrices.layout, freshness

    def matvec(self, v: Tree) -> Tree:
        """The tree H·v. The first call builds a graph that later ones reuse."""
        return self._layout.build(self._times(self._layout.parse(v, "v")))

    @no_side_effects
    def diagonal(self) -> Tree:
        """The tree of H's diagonal."""
        leaves = self._layout.leaves
        sums = [leaf.zeros().to(leaf.working) for leaf in leaves]
        self._freshness.require()
        for matrices in self._matrices.separated():
            for part in matrices.diagonal():
                part.add_to(sums[part.position], ENTRIES)
        return self._layout.build(
            [leaf.shaped(s / self._matrices.count) for leaf, s in zip(leaves, sums, strict=True)]
        )

    def eigenvalues(self, k: int = 1) -> Tensor:
        """The k algebraically largest, descending and with repeats, by Lanczos iteration."""
        layout = self._layout
        operator = solvers.Operators(
            lambda v: self._flat(v[0])[None], 1, layout.size, layout.working, layout.leaves[0].device
        )
        return solvers.largest_eigenvalues(operator, k, solvers.Limits())[0]

    def to_scipy(self) -> LinearOperator:
        """H as a ``scipy.sparse.linalg.LinearOperator`` on flat vectors, in the order of ``wrt``."""
        from scipy.sparse.linalg import LinearOperator

        def times(vector: Any) -> Any:
            if np.iscomplexobj(vector):
                return times(vector.real) + 1j * times(vector.imag)
            return self._flat(torch.tensor(np.array(vector, dtype=dtype).ravel())).cpu().numpy()

        dtype = np.float64 if self._layout.working == torch.float64 else np.float32
        return LinearOperator((self._layout.size,) * 2, matvec=times, rmatvec=times, dtype=dtype)

    @no_side_effects
    def _times(self, vectors: list[Tensor]) -> list[Tensor]:
        self._freshness.require()
        return [part / self._matrices.count for part in self._matrices.summed_product(vectors)]

    def _flat(self, vector: Tensor) -> Tensor:
        return self._layout.flatten(self._times(self._layout.unflatten(vector)))
