"""Methods with a per-example form and a batch form. The batch form sees the mean gradient as one example."""

from typing import ClassVar

import torch
from torch import Tensor

from exgrad import Gradients, gradients
from exgrad.optim.base import PerExampleOptimizer, used
from exgrad.optim.batch import Batch, Tree
from exgrad.optim.checked import Slot
from exgrad.optim.options import FLAG, MIXING


class TwoFormOptimizer(PerExampleOptimizer):
    _rules = PerExampleOptimizer._rules | {"per_example": FLAG, "mixing": MIXING}
    _same_in_all_groups: ClassVar[tuple[str, ...]] = ("per_example", "mixing")
    # Whether the step follows the sum of the gradients, as in the AdaGrad family, or their mean.
    _follows_sum = True

    def _statistics(self, g: Gradients) -> Batch:
        raise NotImplementedError

    def _statistics_of_one(self, gradient: Tree) -> Batch:
        raise NotImplementedError

    def _measure(self, losses: Tensor, outputs: Tensor | None, parameters: Tree) -> Batch:
        if self._option("per_example"):
            g = gradients(losses, parameters, mixing=self._option("mixing"))
            batch = self._statistics(g)
            if "gradient" not in batch.means:
                batch.means["gradient"] = used(g.mean(), g)
            return batch
        gradient = mean_gradient(losses, parameters)
        return Batch(len(losses), {"gradient": gradient})

    def _needs_unclipped(self) -> bool:
        """Whether a statistic is made from the mean gradient, as it was before anything changed `.grad`."""
        return not self._option("per_example")

    def _record(self, earlier: Batch | None, batch: Batch, *, was_zero: bool | None) -> None:
        if self._needs_unclipped():
            # A copy, since clipping `.grad` must leave the statistics alone.
            batch.means["unclipped"] = {name: mean.clone() for name, mean in batch.means["gradient"].items()}
        super()._record(earlier, batch, was_zero=was_zero)

    def _update(self, batch: Batch, slots: list[Slot]) -> None:
        with self._full_precision():
            if not self._option("per_example"):
                batch = self._statistics_of_one(batch.means["unclipped"])
            self._descend(slots, self._directions(batch, slots), batch.size if self._follows_sum else 1)


class DiagonalOptimizer(TwoFormOptimizer):
    """A method that keeps one second moment per entry."""

    def _statistics(self, g: Gradients) -> Batch:
        mean, square = g.moments()
        return Batch(len(g), {"square": used(square, g), "gradient": used(mean, g)})

    def _statistics_of_one(self, gradient: Tree) -> Batch:
        return Batch(1, {"square": {name: mean.square_() for name, mean in gradient.items()}})

    @staticmethod
    def _roots(squares: list[Tensor], spent: list[Tensor]) -> list[Tensor]:
        """The square roots, in the memory of `spent`. On a CPU, zeros slow `sqrt` down fivefold."""
        return [
            torch.rsqrt(square, out=out).reciprocal_() for square, out in zip(squares, spent, strict=True)
        ]

    @staticmethod
    def _add_eps_(roots: list[Tensor], slots: list[Slot]) -> None:
        # With eps=0, this keeps an entry that never had a gradient from 0/0.
        floors = [torch.finfo(root.dtype).tiny ** 0.5 for root in roots]
        torch._foreach_add_(
            roots, [slot.options["eps"] or floor for slot, floor in zip(slots, floors, strict=True)]
        )


def mean_gradient(losses: Tensor, parameters: Tree) -> Tree:
    """The ordinary gradient of the mean loss, with the checks that `gradients` makes of its input."""
    if isinstance(losses, Tensor) and losses.is_floating_point() and losses.shape[1:] in ((), (1,)):
        with torch.enable_grad():
            losses = losses.mean().reshape(1) if losses.ndim and len(losses) else losses
    g = gradients(losses, parameters)
    return used(g.sum(), g)
