"""Methods with a per-example form and a batch form. The batch form sees the mean gradient as one example."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from exgrad import Gradients
from exgrad.optim.base import PerExampleOptimizer
from exgrad.optim.engine.batch import GRADIENT, Batch, Examples, Tree
from exgrad.optim.engine.checked import Slot
from exgrad.optim.engine.options import FLAG


class TwoFormOptimizer(PerExampleOptimizer):
    _rules = PerExampleOptimizer._rules | {"per_example": FLAG}
    _same_in_all_groups: ClassVar[tuple[str, ...]] = ("per_example", "mixing")
    _follows_sum = True

    def _statistics_of_one(self, gradient: Tree) -> Batch:
        raise NotImplementedError

    def _measure(self, examples: Examples) -> Batch:
        if self._option("per_example"):
            return super()._measure(examples)
        gradient = examples.mean_gradient()
        return Batch(len(examples.losses), {GRADIENT: gradient})

    def _needs_unclipped(self) -> bool:
        return not self._option("per_example")

    def _as_seen(self, batch: Batch) -> Batch:
        return batch if self._option("per_example") else self._statistics_of_one(batch["unclipped"])


class DiagonalOptimizer(TwoFormOptimizer):
    """A method that keeps one second moment per entry."""

    def statistics(self, g: Gradients) -> dict[str, Any]:
        mean, square = g.moments()
        return {"square": square, GRADIENT: mean}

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
