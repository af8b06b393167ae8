"""A least-squares problem around the present parameters, over all ranks: r(θ + d) ≈ r + J d."""

import torch
from torch import Tensor

from exgrad.data import Ranks
from exgrad.errors import ExgradError
from exgrad.optim.engine.team import gather_pieces
from exgrad.optim.least_squares.residuals import Residuals
from exgrad.optim.linalg.damped_system import DampedSystem, OverColumns, OverRows, require_room
from exgrad.optim.linalg.rounding import FLOAT64_EPS
from exgrad.optim.linalg.rows import Columns, FormedRows, Rows


class Linearization:
    """Steps d are in stretched coordinates, in which every parameter has the same damping.

    On the P x P side each rank keeps its own residuals. On the N x N side all ranks hold all of them.
    """

    def __init__(
        self, residuals: Residuals, columns: Columns, stretch: dict[str, float], ranks: Ranks, max_bytes: int
    ) -> None:
        count = sum(ranks.gather_objects(residuals.count))
        if not count:
            raise ExgradError(
                "The closure returned no residuals, so there is nothing to fit. Skip this step."
            )
        remedy = "Use fewer points per step, drawn afresh each time and with momentum=, or a smaller model."
        require_room(count, columns.count, columns.device, f"{count:,} residuals", remedy)
        is_wide, alone = count < columns.count, Ranks(False)
        self._gathering, self._summing = (ranks, alone) if is_wide else (alone, ranks)
        self._residuals, self._columns = residuals, columns
        self.start = columns.flatten(columns.parameters)

        values, pieces = residuals.linearize()
        _require_finite(values, "A residual")
        self.r = self._gathered(values)
        self.loss = self.half_square(self.r)
        self.system: DampedSystem
        if is_wide:
            pieces = gather_pieces(pieces, ranks, columns.model_device)
            rows = Rows(pieces, columns, stretch)
            # A Gram matrix in float32 hides all singular values below 3e-4 of the largest.
            if columns.eps > FLOAT64_EPS and rows.can_be_formed:
                rows = FormedRows(pieces, columns, stretch, max_bytes)
            self.system = OverRows(rows, ranks)
        else:
            self.system = OverColumns(FormedRows(pieces, columns, stretch, max_bytes), ranks)
        _require_finite(self.system.matrix.diagonal().sum() + self.loss, "A residual's gradient or square")
        self.stretch = self.system.rows.stretch

    def times(self, step: Tensor) -> Tensor:
        """J d."""
        return self.system.rows.times(step)

    def cancel(self, residuals: Tensor) -> Tensor:
        """The damped step that would bring these residuals to zero: −(JᵀJ + λI)⁻¹ Jᵀ r."""
        return self.system.fit(residuals).neg_()

    def half_square(self, residuals: Tensor) -> float:
        total = residuals @ residuals / 2
        self._summing.sum_([total])
        return total.item()

    def at(self, step: Tensor) -> Tensor:
        """r(θ + d). The parameters stay there."""
        self.move(step)
        return self._gathered(self._residuals.again())

    @torch.no_grad()
    def move(self, step: Tensor | None) -> None:
        """Set the parameters to θ + d, or back to θ."""
        position = self.start if step is None else torch.addcmul(self.start, step, self.stretch)
        for name, value in self._columns.unflatten(position).items():
            self._columns.parameters[name].copy_(value)

    def _gathered(self, values: Tensor) -> Tensor:
        return torch.cat(gather_pieces([values], self._gathering, values.device))


def _require_finite(values: Tensor, subject: str) -> None:
    if not values.isfinite().all():
        raise ExgradError(
            f"{subject} is not finite at the present parameters, so no step can be computed. Nothing was changed. "
            "Look for NaN in the data, or for a point where a root or a logarithm has no derivative."
        )
