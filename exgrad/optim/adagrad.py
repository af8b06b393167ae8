"""AdaGrad as Duchi, Hazan and Singer state it: on the gradients of single examples."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from exgrad import Gradients
from exgrad.data import Group
from exgrad.optim.base import PerExampleOptimizer
from exgrad.optim.engine.batch import Batch
from exgrad.optim.engine.rules import FLAG, NON_NEGATIVE
from exgrad.optim.engine.slots import Slot


class ExactAdaGrad(PerExampleOptimizer):
    """S += Σ g_i²;  θ −= lr · Σ g_i / (√S + eps), over the batch's examples i.

    At batch size 1, or with `per_example=False`, it is `torch.optim.Adagrad`.

    >>> weight = torch.zeros(1, requires_grad=True)
    >>> optimizer = ExactAdaGrad([weight], lr=1.0)
    >>> optimizer.backward(weight * torch.tensor([3.0, 4.0]))
    >>> optimizer.step()
    >>> round(weight.item(), 4)  # −(3 + 4) / √(9 + 16)
    -1.4
    """

    _rules = PerExampleOptimizer._rules | {"eps": NON_NEGATIVE, "per_example": FLAG}
    _follows_sum = _is_diagonal = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        eps: float = 1e-10,
        *,
        weight_decay: float = 0.0,
        per_example: bool = True,
        mixing: str = "exact",
        group: Group = None,
    ) -> None:
        options: dict[str, Any] = {"weight_decay": weight_decay, "per_example": per_example, "mixing": mixing}
        super().__init__(params, lr, group=group, eps=eps, **options)

    def statistics(self, g: Gradients) -> dict[str, Any]:
        return {"square": g.second_moment()}

    def directions(self, batch: Batch, slots: list[Slot]) -> list[Tensor]:
        directions = []
        for slot in slots:
            square = mean_square(batch, slot)
            total = slot.buffer("sum").add_(square, alpha=batch.size)
            directions.append(divide_by_root(slot.grad, total, slot.options["eps"], out=square))
        return directions

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        return {"sum": slot.zeros()}


def mean_square(batch: Batch, slot: Slot) -> Tensor:
    """mean g_i², in a tensor that may be overwritten. The batch form has the mean gradient as its one example."""
    square = batch.means["square"][slot.name] if "square" in batch.means else slot.grad.square()
    return square.to(slot.parameter.device)  # FSDP2 may offload shards


def divide_by_root(numerator: Tensor, square: Tensor, eps: float, out: Tensor) -> Tensor:
    """numerator / (√square + eps). With eps=0, an entry that never had a gradient gives 0."""
    root = torch.rsqrt(square, out=out).reciprocal_()  # on a CPU, zeros slow `sqrt` down fivefold
    return torch.div(numerator, root.add_(eps or torch.finfo(root.dtype).tiny ** 0.5), out=out)
