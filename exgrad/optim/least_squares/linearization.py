"""A least-squares problem around the present parameters, over all ranks: r(θ + d) ≈ r + J d."""

from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from exgrad.data import Ranks
from exgrad.errors import ExgradError
from exgrad.optim.engine.slots import Slot
from exgrad.optim.engine.team import gathered
from exgrad.optim.least_squares.residuals import Closure, Residuals
from exgrad.optim.least_squares.scales import pooled, scales
from exgrad.optim.linalg.damped_system import DampedSystem, require_room
from exgrad.optim.linalg.rows import Float64Space, FormedRows, Rows


class Linearization:
    """Steps d are in stretched coordinates, in which all have the same damping, though the slots have these `shares`.

    On the P x P side each rank keeps its own residuals. On the N x N side all ranks hold all of them.
    """

    def __init__(self, closure: Closure, slots: list[Slot], shares: dict[str, float], ranks: Ranks) -> None:
        self.slots = slots
        self.space = space = Float64Space({slot.name: slot.parameter for slot in slots})
        self.eps = space.eps
        self._residuals = Residuals(closure, space)
        self.count = count = sum(ranks.gather_objects(self._residuals.count))
        if not count:
            raise ExgradError(
                "The closure returned no residuals, so there is nothing to fit. Skip this step."
            )
        remedy = "Use fewer points per step, drawn afresh each time and with momentum=, or a smaller model."
        require_room(count, space, f"{count:,} residuals", remedy)
        is_wide, alone = count < space.size, Ranks(False)
        self._gathering, self._summing = (ranks, alone) if is_wide else (alone, ranks)

        values, pieces = self._residuals.linearize()
        _require_finite(values, "A residual")
        self.start = space.flatten(space.parameters)
        self.r = self._gathered(values)
        self.loss = self.half_square(self.r)
        rows = Rows(list(chain(*gathered(pieces, self._gathering, space.in_model.device))), space)
        if not is_wide or rows.gain_by_forming:
            rows = FormedRows(rows, slots[0].options["max_bytes"])
        self.column_norms = self._summed(rows.column_squares()).sqrt()
        # Over all steps: of each entry's magnitude, and of the norm of its column of J.
        self.largest = self.stored("largest").maximum(self.start.abs())
        self.largest_norms = self.stored("largest_norms").maximum(self.column_norms)
        # A parameter with more damping is one with shorter columns.
        self.stretch = space.spread(shares) ** -0.5
        if slots[0].options["scaled"]:
            sizes = (self.column_norms, self.largest_norms, self.largest)
            self.stretch /= scales(*(pooled(size, space.sizes) if is_wide else size for size in sizes))
        rows.stretch(self.stretch)
        self.system = DampedSystem(rows, ranks, is_wide)
        size = self.system.matrix.trace() + self.column_norms.sum() + self.loss
        _require_finite(size, "A residual's gradient or square")

    def stored(self, key: str) -> Tensor:
        """A part of the slots' states as one vector, with zeros where there is none yet."""
        return self.space.flatten({s.name: s.state[key] for s in self.slots if s.peek(key) is not None})

    def option(self, name: str) -> Tensor:
        """A hyper-parameter, for each entry."""
        return self.space.spread({slot.name: float(slot.options[name]) for slot in self.slots})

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
        for name, value in self.space.unflatten(position).items():
            self.space.parameters[name].copy_(value)

    def _summed(self, values: Tensor) -> Tensor:
        self._summing.sum_([values])
        return values

    def _gathered(self, values: Tensor) -> Tensor:
        return torch.cat(gathered(values, self._gathering, values.device))


def _require_finite(values: Tensor, subject: str) -> None:
    if not values.isfinite().all():
        raise ExgradError(
            f"{subject} is not finite at the present parameters, so no step can be computed. Nothing was changed. "
            "Look for NaN in the data, or for a point where a root or a logarithm has no derivative."
        )
