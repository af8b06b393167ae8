"""A least-squares problem around the present parameters, over all ranks: r(θ + d) ≈ r + J d."""

from functools import cached_property

import torch
from torch import Tensor

from exgrad.data import Ranks
from exgrad.errors import ExgradError
from exgrad.optim.engine.team import gather_pieces
from exgrad.optim.least_squares.residuals import Residuals
from exgrad.optim.least_squares.scales import pooled, scales
from exgrad.optim.linalg.damped_system import OverColumns, OverRows, require_room
from exgrad.optim.linalg.rounding import FLOAT64_EPS
from exgrad.optim.linalg.rows import Columns, FormedRows, Rows


class Linearization:
    """Steps d are in stretched coordinates, in which every parameter has the same damping.

    On the P x P side each rank keeps its own residuals. On the N x N side all ranks hold all of them.
    """

    def __init__(
        self,
        residuals: Residuals,
        columns: Columns,
        ranks: Ranks,
        *,
        stretch: Tensor,
        history: dict[str, Tensor],
        scaled: bool,
        max_bytes: int,
    ) -> None:
        self.count = count = sum(ranks.gather_objects(residuals.count))
        if not count:
            raise ExgradError(
                "The closure returned no residuals, so there is nothing to fit. Skip this step."
            )
        remedy = "Use fewer points per step, drawn afresh each time and with momentum=, or a smaller model."
        require_room(count, columns.size, columns.device, f"{count:,} residuals", remedy)
        is_wide, alone = count < columns.size, Ranks(False)
        self._gathering, self._summing = (ranks, alone) if is_wide else (alone, ranks)
        self._residuals, self._columns = residuals, columns
        self.start = columns.flatten(columns.parameters)
        self.largest = history["largest"].maximum(self.start.abs())  # each entry's magnitude, over all steps
        self.eps = columns.eps

        values, pieces = residuals.linearize()
        _require_finite(values, "A residual")
        self.r = self._gathered(values)
        self.loss = self.half_square(self.r)
        pieces = gather_pieces(pieces, self._gathering, columns.in_model.device)
        rows = Rows(pieces, columns)
        # A Gram matrix in float32 hides all singular values below 3e-4 of the largest.
        if not is_wide or (columns.eps > FLOAT64_EPS and rows.can_be_formed):
            rows = FormedRows(pieces, columns, max_bytes)
        self.column_norms = self._summed(rows.column_squares()).sqrt()
        largest_norms = history["largest_norms"].maximum(self.column_norms)
        self.history = {"largest": self.largest, "largest_norms": largest_norms}
        if scaled:
            sizes = (self.column_norms, largest_norms, self.largest)
            stretch = stretch / scales(*(pooled(size, columns.sizes) if is_wide else size for size in sizes))
        self.stretch = stretch
        rows.stretch_by(stretch)
        self.system = (OverRows if is_wide else OverColumns)(rows, ranks)
        size = self.system.matrix.trace() + self.column_norms.sum() + self.loss
        _require_finite(size, "A residual's gradient or square")

    @cached_property
    def undamped(self) -> Tensor:
        """The Gauss-Newton step, with only the damping that each entry's own rounding error calls for."""
        ridge = 8 * self.eps * self.system.matrix.diagonal() + 1e-300
        while not self.system.damp(ridge):
            ridge = 10 * ridge
        return self.cancel(self.r)

    def decrease(self, step: Tensor) -> float:
        """½‖r‖² − ½‖r + J d‖²."""
        change = self.times(step)
        return -self.dot(change, self.r + change / 2)

    def times(self, step: Tensor) -> Tensor:
        """J d."""
        return self.system.rows.times(step)

    def transposed_times(self, weights: Tensor) -> Tensor:
        """Jᵀ w."""
        return self._summed(self.system.rows.combine(weights))

    def cancel(self, residuals: Tensor) -> Tensor:
        """The damped step that would bring these residuals to zero: −(JᵀJ + λI)⁻¹ Jᵀ r."""
        return self.system.fit(residuals).neg_()

    def half_square(self, residuals: Tensor) -> float:
        return self.dot(residuals, residuals) / 2

    def dot(self, first: Tensor, second: Tensor) -> float:
        return self._summed(first @ second).item()

    def at(self, step: Tensor) -> Tensor:
        """r(θ + d). The parameters stay there."""
        return self.at_position(torch.addcmul(self.start, step, self.stretch))

    def at_position(self, position: Tensor) -> Tensor:
        self._set(position)
        return self._gathered(self._residuals.again())

    def move(self, step: Tensor | None) -> None:
        """Set the parameters to θ + d, or back to θ."""
        self._set(self.start if step is None else torch.addcmul(self.start, step, self.stretch))

    @torch.no_grad()
    def _set(self, position: Tensor) -> None:
        for name, value in self._columns.unflatten(position).items():
            self._columns.parameters[name].copy_(value)

    def _summed(self, values: Tensor) -> Tensor:
        self._summing.sum_([values])
        return values

    def _gathered(self, values: Tensor) -> Tensor:
        return torch.cat(gather_pieces([values], self._gathering, values.device))


def _require_finite(values: Tensor, subject: str) -> None:
    if not values.isfinite().all():
        raise ExgradError(
            f"{subject} is not finite at the present parameters, so no step can be computed. Nothing was changed. "
            "Look for NaN in the data, or for a point where a root or a logarithm has no derivative."
        )
