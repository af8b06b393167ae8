"""Adam, with the second moment taken over examples."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from exgrad import Gradients
from exgrad.data import Group
from exgrad.errors import ExgradError
from exgrad.optim.adagrad import divide_by_root, mean_square
from exgrad.optim.base import PerExampleOptimizer
from exgrad.optim.engine.batch import Batch
from exgrad.optim.engine.rules import BETAS, FLAG, NON_NEGATIVE, one_of
from exgrad.optim.engine.slots import Slot

# The mean square bounds the mean. These two can be zero beside a large mean, or even estimated below zero,
# so an entry's step is limited to so many times lr.
_LONGEST_STEP = {"squared_mean": 3.0, "variance": 100.0}


class ExactAdam(PerExampleOptimizer):
    """m ← β₁m + (1−β₁) mean g_i;  v ← β₂v + (1−β₂) statistic;  θ −= lr · m̂ / (√v̂ + eps).

    The hats are Adam's bias corrections. `statistic` is "mean_square" (mean g_i²), or the unbiased estimate of
    one of its two parts, "squared_mean" (E g)² and "variance". With those, no entry moves by more than 3 and
    100 times `lr`. At batch size 1, or with `per_example=False`, the default is `torch.optim.Adam` (`AdamW`
    with weight decay).

    >>> weight = torch.zeros(1, requires_grad=True)
    >>> optimizer = ExactAdam([weight], lr=1.0)
    >>> optimizer.backward(weight * torch.tensor([1.0, 7.0]))
    >>> optimizer.step()
    >>> round(weight.item(), 4)  # −4 / √25
    -0.8
    """

    _rules = PerExampleOptimizer._rules | {
        "betas": BETAS,
        "eps": NON_NEGATIVE,
        "per_example": FLAG,
        "statistic": one_of("mean_square", *_LONGEST_STEP),
    }
    _is_diagonal = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        statistic: str = "mean_square",
        weight_decay: float = 0.0,
        per_example: bool = True,
        mixing: str = "exact",
        group: Group = None,
    ) -> None:
        options: dict[str, Any] = {"weight_decay": weight_decay, "per_example": per_example, "mixing": mixing}
        super().__init__(params, lr, group=group, betas=betas, eps=eps, statistic=statistic, **options)

    def statistics(self, g: Gradients) -> dict[str, Any]:
        return {"square": g.second_moment()}

    def directions(self, batch: Batch, slots: list[Slot]) -> list[Tensor]:
        directions = []
        for slot in slots:
            step = slot.count_step()
            beta1, beta2 = slot.options["betas"]
            limit = _LONGEST_STEP.get(slot.options["statistic"])
            latest = _statistic(batch, slot)
            mean = slot.buffer("exp_avg").lerp_(slot.grad, 1 - beta1)
            square = slot.buffer("exp_avg_sq").lerp_(latest, 1 - beta2)
            # Only a copy is cut off at zero, so that the running average stays unbiased.
            square = square.clamp(min=0) if limit else square
            root_bias = (1 - beta2**step) ** 0.5
            direction = divide_by_root(mean, square, slot.options["eps"] * root_bias, out=latest)
            direction.mul_(root_bias / (1 - beta1**step))
            directions.append(direction.clamp_(-limit, limit) if limit else direction)
        return directions

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        return {"step": 0, "exp_avg": slot.zeros(), "exp_avg_sq": slot.zeros()}

    def _check_groups(self) -> None:
        super()._check_groups()
        if not self._option("per_example"):
            self._refuse_split("per_example=False sees only the mean gradient. Leave out one of the two")

    def _check_step(self, batch: Batch, slots: list[Slot]) -> None:
        if batch.size < 2:
            self._refuse_split("this batch has one. Pass two or more; for a DataLoader, drop_last=True")

    def _refuse_split(self, cause: str) -> None:
        """Raise if a group's statistic separates the mean from the variance."""
        for statistic in {group["statistic"] for group in self.param_groups} & _LONGEST_STEP.keys():
            raise ExgradError(f"statistic is {statistic!r}, which compares the examples, but {cause}.")


def _statistic(batch: Batch, slot: Slot) -> Tensor:
    square = mean_square(batch, slot)
    if slot.options["statistic"] == "mean_square":
        return square
    variance = torch.addcmul(square, slot.grad, slot.grad, value=-1).mul_(batch.size / (batch.size - 1))
    return variance if slot.options["statistic"] == "variance" else square.sub_(variance)
