"""Solve with Uᵀ D U + damping·I on the smaller side of U: over its columns, or over its rows by Woodbury's identity."""

import torch
from torch import Tensor

from exgrad.checks import require_memory
from exgrad.data import Ranks
from exgrad.optim.linalg.rows import Float64Space, FormedRows, Rows


def require_room(rows: int, space: Float64Space, subject: str, remedy: str) -> None:
    """The system holds its matrix, a damped copy and a factor."""
    side = min(rows, space.size)
    subject = f"With {subject} and {space.size:,} parameter entries, the {side:,} x {side:,} linear system"
    require_memory(24 * side**2, space.device, subject, remedy)


class DampedSystem:
    """The matrix is formed once, and serves every damping. D has the `weights`, and is I without them.

    If U `is_wide`, the matrix is D U Uᵀ, and each of `ranks` holds all rows. Otherwise it is Uᵀ D U, and each rank
    passes formed rows of its own, with their weights and targets.
    """

    def __init__(self, rows: Rows, ranks: Ranks, is_wide: bool, weights: Tensor | None = None) -> None:
        self.rows, self._ranks, self._is_wide = rows, ranks, is_wide
        if is_wide:
            self.matrix = rows.gram(ranks) if weights is None else rows.gram(ranks).mul_(weights[:, None])
        else:
            assert isinstance(rows, FormedRows)
            self.matrix = rows.normal_matrix(weights)
            ranks.sum_([self.matrix])
        self._weights = 1 if weights is None else weights
        self._is_symmetric = not is_wide or weights is None or bool((weights == weights[0]).all())
        self.damping: float | Tensor = 0.0
        self._cholesky: Tensor | None = None
        self._lu: tuple[Tensor, Tensor] | None = None

    def damp(self, damping: float | Tensor) -> bool:
        """Use this damping from now on. Returns whether the matrix is then positive definite."""
        if damping is self.damping and self._cholesky is not None:
            return True  # the factor is at hand
        self.damping, self._cholesky, self._lu = damping, None, None
        if self._is_symmetric:
            factor, failed = torch.linalg.cholesky_ex(self._damped())
            self._cholesky = None if failed else factor
        return self._cholesky is not None

    def solve(self, vector: Tensor) -> Tensor:
        """(Uᵀ D U + damping·I)⁻¹ v."""
        if not self._is_wide:
            return self._divide(vector)
        coefficients = self._divide(self._weights * self.rows.times(vector))
        solution = (vector - self.rows.combine(coefficients)).div_(self.damping)
        # That subtraction cancels most in the stiffest directions, so solve once more for what it left over.
        return solution.add_(self.fit(coefficients - self._weights * self.rows.times(solution)))

    def fit(self, targets: Tensor) -> Tensor:
        """(Uᵀ D U + damping·I)⁻¹ Uᵀ t. For D = I, the x that minimises ‖U x − t‖² + damping·‖x‖²."""
        if self._is_wide:
            return self.rows.combine(self._divide(targets))
        combined = self.rows.combine(targets)
        self._ranks.sum_([combined])
        return self._divide(combined)

    def _damped(self) -> Tensor:
        matrix = self.matrix.clone()
        matrix.diagonal().add_(self.damping)
        return matrix

    def _divide(self, vector: Tensor) -> Tensor:
        solution: Tensor
        if self._cholesky is not None:
            # cholesky_solve would copy the factor for each vector.
            half = torch.linalg.solve_triangular(self._cholesky, vector[:, None], upper=False)
            solution = torch.linalg.solve_triangular(self._cholesky.T, half, upper=True)
        else:
            self._lu = self._lu or torch.linalg.lu_factor_ex(self._damped())[:2]
            solution = torch.linalg.lu_solve(*self._lu, vector[:, None])
        return solution[:, 0]
