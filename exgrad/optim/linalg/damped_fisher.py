"""The natural gradient of a Fisher given by its rows, in as much precision as its condition number asks for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from exgrad.data import Ranks
from exgrad.optim.linalg import rounding
from exgrad.optim.linalg.damped_system import DampedSystem
from exgrad.optim.linalg.rounding import noise_like, share, warn_if_inaccurate
from exgrad.optim.linalg.rows import FormedRows, Rows

_NEGLIGIBLE = rounding.TOLERANCE / 10


@dataclass
class DampedFisher:
    """Uᵀ diag(weights) U + damping·I. Each of `ranks` holds all `rows` of U.

    It tries them as they are, with a Gram matrix in the model's precision, and forms them if that is not enough.
    """

    rows: Rows
    weights: Tensor
    damping: float
    ranks: Ranks

    def solve(self, gradient: Tensor) -> Tensor:
        """The inverse, applied to a gradient that was rounded to the model's precision."""
        eps = self.rows.space.eps
        if self._is_wide:
            system = self._system(self.rows)
            direction, error = system.solve(gradient), self._gram_error(system)
            # Refining squares the Gram matrix's error.
            if self._settles_for(max(error * min(error, 1), self._rounding_share(gradient, direction))):
                return direction
        system = self._system(FormedRows(self.rows))
        direction = system.solve(gradient)
        if self._rounding_share(gradient, direction) <= _NEGLIGIBLE:
            return direction

        # The empirical Fisher's rows are the gradient's own terms, so it can be summed again without rounding.
        ones = torch.ones_like(self.weights)
        if (multiple := rounding.multiple_of(system.rows.combine(ones), gradient, eps)) is not None:
            return self._fit_formed(system, multiple * ones)

        vectors = [gradient, eps * gradient * noise_like(gradient).sign()]
        # With so little damping, damping·(F + damping·I)⁻¹ keeps what lies outside the span of the rows.
        least = 1e3 * rounding.FLOAT64_EPS * system.matrix.norm().item()
        if 0 < least < self.damping:
            system.damp(least)
            outside = [least * system.solve(vector) for vector in vectors]
            if rounding.is_rounding_error(outside[0], gradient, eps):
                vectors = [vector - part for vector, part in zip(vectors, outside, strict=True)]
            system.damp(self.damping)
        direction, deviation = map(system.solve, vectors)
        warn_if_inaccurate(share(deviation, direction), "damping")
        return direction

    def fit(self, targets: Tensor) -> Tensor:
        """The inverse, applied to Uᵀ targets."""
        if self._is_wide and self._settles_for(self._gram_error(system := self._system(self.rows))):
            return system.fit(targets)
        return self._fit_formed(self._system(FormedRows(self.rows)), targets)

    @property
    def _is_wide(self) -> bool:
        return len(self.rows) <= self.rows.space.size

    def _system(self, rows: Rows) -> DampedSystem:
        ranks = self.ranks if self._is_wide else Ranks(False)
        system = DampedSystem(rows, ranks, self._is_wide, self.weights)
        system.damp(self.damping)
        return system

    def _settles_for(self, error: float) -> bool:
        if error > _NEGLIGIBLE and self.rows.gain_by_forming:
            return False
        warn_if_inaccurate(error, "damping")
        return True

    def _gram_error(self, system: DampedSystem) -> float:
        return float(self.rows.space.eps * system.matrix.norm().item() / self.damping)

    def _rounding_share(self, gradient: Tensor, direction: Tensor) -> float:
        """A bound for the gradient's own rounding error, which at worst is divided by the damping alone."""
        return self.rows.space.eps / self.damping * share(gradient, direction)

    def _fit_formed(self, system: DampedSystem, targets: Tensor) -> Tensor:
        direction = system.fit(targets)
        # What the rows cannot fit meets their rounding errors.
        misfit = targets - self.weights * system.rows.times(direction)
        spread = system.rows.combine(misfit * noise_like(misfit).sign())
        noise = self.rows.space.eps * spread * noise_like(spread).sign()
        warn_if_inaccurate(share(system.solve(noise), direction), "damping")
        return direction
