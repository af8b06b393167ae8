"""The natural gradient of a Fisher given by its rows, in as much precision as its condition number asks for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from exgrad import Gradients
from exgrad.data import Ranks
from exgrad.optim.linalg.damped_system import DampedSystem, OverColumns, OverRows
from exgrad.optim.linalg.rounding import (
    FLOAT64_EPS,
    TOLERANCE,
    is_rounding_error,
    multiple_of,
    share,
    warn_if_inaccurate,
)
from exgrad.optim.linalg.rows import Columns, FormedRows, Rows

_NEGLIGIBLE = TOLERANCE / 10


@dataclass
class DampedFisher:
    """Uᵀ diag(weights) U + damping·I. Each of `ranks` holds all rows of U."""

    pieces: list[Gradients]
    columns: Columns
    weights: Tensor
    damping: float
    ranks: Ranks

    def solve(self, gradient: Tensor) -> Tensor:
        """The inverse, applied to a gradient that was rounded to the model's precision."""
        if system := self._factored():
            direction, error = system.solve(gradient), self._gram_error(system)
            # Refining squares the Gram matrix's error.
            if self._settles_for(
                system, max(error * min(error, 1), self._rounding_share(gradient, direction))
            ):
                return direction
        system = self._formed()
        direction = system.solve(gradient)
        if self._rounding_share(gradient, direction) <= _NEGLIGIBLE:
            return direction

        # The empirical Fisher's rows are the gradient's own terms, so it can be summed again without rounding.
        ones = torch.ones_like(self.weights)
        if (multiple := multiple_of(system.rows.combine(ones), gradient, self.columns.eps)) is not None:
            return self._fit_formed(system, multiple * ones)

        vectors = [gradient, self.columns.eps * _random_signs(gradient)]
        # With so little damping, damping·(F + damping·I)⁻¹ keeps what lies outside the span of the rows.
        least = 1e3 * FLOAT64_EPS * system.matrix.norm().item()
        if 0 < least < self.damping:
            system.damp(least)
            outside = [least * system.solve(vector) for vector in vectors]
            if is_rounding_error(outside[0], gradient, self.columns.eps):
                vectors = [vector - part for vector, part in zip(vectors, outside, strict=True)]
            system.damp(self.damping)
        direction, deviation = map(system.solve, vectors)
        warn_if_inaccurate(share(deviation, direction), "damping")
        return direction

    def fit(self, targets: Tensor) -> Tensor:
        """The inverse, applied to Uᵀ targets."""
        if (system := self._factored()) and self._settles_for(system, self._gram_error(system)):
            return system.fit(targets)
        return self._fit_formed(self._formed(), targets)

    def _factored(self) -> DampedSystem | None:
        """The cheap system, whose Gram matrix has the model's precision, if that is the smaller side."""
        rows = Rows(self.pieces, self.columns)
        return (
            self._damped(OverRows(rows, self.ranks, self.weights)) if len(rows) <= self.columns.size else None
        )

    def _formed(self) -> DampedSystem:
        rows = FormedRows(self.pieces, self.columns)
        if len(rows) <= self.columns.size:
            return self._damped(OverRows(rows, self.ranks, self.weights))
        return self._damped(OverColumns(rows, Ranks(False), self.weights))

    def _damped(self, system: DampedSystem) -> DampedSystem:
        system.damp(self.damping)
        return system

    def _settles_for(self, system: DampedSystem, error: float) -> bool:
        if error > _NEGLIGIBLE and self.columns.eps > FLOAT64_EPS and system.rows.can_be_formed:
            return False
        warn_if_inaccurate(error, "damping")
        return True

    def _gram_error(self, system: DampedSystem) -> float:
        return float(self.columns.eps * system.matrix.norm().item() / self.damping)

    def _rounding_share(self, gradient: Tensor, direction: Tensor) -> float:
        """A bound for the gradient's own rounding error, which at worst is divided by the damping alone."""
        return self.columns.eps / self.damping * share(gradient, direction)

    def _fit_formed(self, system: DampedSystem, targets: Tensor) -> Tensor:
        direction = system.fit(targets)
        # What the rows cannot fit meets their rounding errors.
        misfit = targets - self.weights * system.rows.times(direction)
        noise = self.columns.eps * _random_signs(system.rows.combine(_random_signs(misfit)))
        warn_if_inaccurate(share(system.solve(noise), direction), "damping")
        return direction


def _random_signs(vector: Tensor) -> Tensor:
    draws = torch.randn(len(vector), generator=torch.Generator().manual_seed(0), device="cpu")
    return vector * draws.sign().to(vector)
