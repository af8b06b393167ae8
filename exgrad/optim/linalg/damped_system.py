"""Solve with Uᵀ D U + damping·I on the smaller side of U: over its columns, or over its rows by Woodbury's identity."""

import torch
from torch import Tensor

from exgrad.checks import require_memory
from exgrad.data import Ranks
from exgrad.optim.linalg.rows import FormedRows, Rows


def require_room(rows: int, columns: int, device: torch.device, subject: str, remedy: str) -> None:
    """The system holds its matrix, a damped copy and a factor."""
    side = min(rows, columns)
    subject = f"With {subject} and {columns:,} parameter entries, the {side:,} x {side:,} linear system"
    require_memory(24 * side**2, device, subject, remedy)


class DampedSystem:
    """The matrix is formed once, and serves every damping. A subclass is one side."""

    def __init__(self, rows: Rows, matrix: Tensor, *, symmetric: bool = True) -> None:
        self.rows, self.matrix, self._symmetric = rows, matrix, symmetric
        self.damping: float | Tensor = 0.0
        self._cholesky: Tensor | None = None
        self._lu: tuple[Tensor, Tensor] | None = None

    def damp(self, damping: float | Tensor) -> bool:
        """Use this damping from now on. Returns whether the matrix is then positive definite."""
        if damping is self.damping and self._cholesky is not None:
            return True  # the factor is at hand
        self.damping, self._cholesky, self._lu = damping, None, None
        if self._symmetric:
            factor, failed = torch.linalg.cholesky_ex(self._damped())
            self._cholesky = None if failed else factor
        return self._cholesky is not None

    def solve(self, vector: Tensor) -> Tensor:
        """(Uᵀ D U + damping·I)⁻¹ v."""
        raise NotImplementedError

    def fit(self, targets: Tensor) -> Tensor:
        """(Uᵀ D U + damping·I)⁻¹ Uᵀ t. For D = I, the x that minimises ‖U x − t‖² + damping·‖x‖²."""
        raise NotImplementedError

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


class OverColumns(DampedSystem):
    """The P x P side. Each of `ranks` holds rows of its own, and passes their `weights` and targets."""

    def __init__(self, rows: Rows, ranks: Ranks, weights: Tensor | None = None) -> None:
        assert isinstance(rows, FormedRows)
        super().__init__(rows, rows.normal_matrix(weights))
        self._ranks = ranks
        ranks.sum_([self.matrix])

    def solve(self, vector: Tensor) -> Tensor:
        return self._divide(vector)

    def fit(self, targets: Tensor) -> Tensor:
        combined = self.rows.combine(targets)
        self._ranks.sum_([combined])
        return self._divide(combined)


class OverRows(DampedSystem):
    """The N x N side, whose matrix is D U Uᵀ. Each of `ranks` holds all rows."""

    def __init__(self, rows: Rows, ranks: Ranks, weights: Tensor | None = None) -> None:
        gram = rows.gram(ranks)
        self._weights = weights = gram.new_ones(len(gram)) if weights is None else weights
        super().__init__(rows, gram.mul_(weights[:, None]), symmetric=bool((weights == weights[0]).all()))

    def solve(self, vector: Tensor) -> Tensor:
        coefficients = self._divide(self._weights * self.rows.times(vector))
        solution = (vector - self.rows.combine(coefficients)).div_(self.damping)
        # That subtraction cancels most in the stiffest directions, so solve once more for what it left over.
        return solution.add_(self.fit(coefficients - self._weights * self.rows.times(solution)))

    def fit(self, targets: Tensor) -> Tensor:
        return self.rows.combine(self._divide(targets))
