"""Shampoo, with its two statistics taken over examples."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from exgrad import Gradients
from exgrad.checks import as_float64
from exgrad.data import Group
from exgrad.optim.base import PerExampleOptimizer
from exgrad.optim.engine.batch import Batch
from exgrad.optim.engine.rules import COUNT, FLAG, LIMIT, POSITIVE
from exgrad.optim.engine.slots import Slot
from exgrad.optim.linalg.kronecker import SIDES, blank_sides, by_side, outer_product, precondition
from exgrad.solvers.dense import as_matrix


class ExactShampoo(PerExampleOptimizer):
    """L += Σ G_i G_iᵀ;  R += Σ G_iᵀ G_i;  θ −= lr · (L + eps·I)^−¼ (Σ G_i) (R + eps·I)^−¼.

    G_i is a parameter's gradient as a matrix `(shape[0], -1)`, so a bias is one column. A side longer than
    `max_dim` keeps only its diagonal. Eigenvectors are computed every `refresh_every` steps.

    >>> weight = torch.zeros(1, 1, requires_grad=True)
    >>> optimizer = ExactShampoo([weight], lr=1.0)
    >>> optimizer.backward(torch.tensor([[3.0], [4.0]]) @ weight)
    >>> optimizer.step()
    >>> round(weight.item(), 4)  # −7 / (25^¼ · 25^¼)
    -1.4
    """

    _rules = PerExampleOptimizer._rules | {
        "eps": POSITIVE,
        "max_dim": LIMIT,
        "refresh_every": COUNT,
        "per_example": FLAG,
    }
    _follows_sum = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.03,
        eps: float = 1e-6,
        *,
        max_dim: int | None = 1024,
        refresh_every: int = 1,
        weight_decay: float = 0.0,
        per_example: bool = True,
        mixing: str = "exact",
        group: Group = None,
    ) -> None:
        options: dict[str, Any] = {"weight_decay": weight_decay, "per_example": per_example, "mixing": mixing}
        super().__init__(
            params, lr, group=group, eps=eps, max_dim=max_dim, refresh_every=refresh_every, **options
        )

    def statistics(self, g: Gradients) -> dict[str, Any]:
        return by_side(g.outer_moments(self._option("max_dim")))

    def directions(self, batch: Batch, slots: list[Slot]) -> list[Tensor]:
        for slot in slots:
            slot.count_step()
            for side in SIDES:
                mean = batch[side][slot.name] if slot.options["per_example"] else _side_of_mean(slot, side)
                slot.buffer(side, like=mean).add_(mean, alpha=batch.size)
        return precondition(slots, _fourth_roots, "eps", batch.masked)

    def _state_dtype(self, key: str, saved: Tensor, parameter: Tensor) -> torch.dtype:
        return super()._state_dtype(key, saved, parameter) if self._option("per_example") else torch.float64

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        return {"step": 0} | blank_sides(slot, None if self._option("per_example") else torch.float64)


def _side_of_mean(slot: Slot, side: str) -> Tensor:
    # One gradient's singular values lie far apart, and squaring them in float32 would lose the small ones.
    matrix = as_float64(as_matrix(slot.grad))
    return outer_product(matrix if side == "left" else matrix.T, slot.options["max_dim"])


def _fourth_roots(left: Tensor, right: Tensor, eps: float) -> Tensor:
    return (left + eps).pow(0.25) * (right + eps).pow(0.25)
