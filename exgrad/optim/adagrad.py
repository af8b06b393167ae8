"""AdaGrad as Duchi, Hazan and Singer state it: on the gradients of single examples."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from exgrad import Gradients
from exgrad.data import Group
from exgrad.optim.base import PerExampleOptimizer
from exgrad.optim.engine import diagonal
from exgrad.optim.engine.batch import Batch
from exgrad.optim.engine.options import FLAG, NON_NEGATIVE, shared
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

    _rules = PerExampleOptimizer._rules | {"eps": NON_NEGATIVE, "per_example": shared(FLAG)}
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
        squares = diagonal.mean_squares(batch, slots)
        sums = [slot.buffer("sum") for slot in slots]
        torch._foreach_add_(sums, squares, alpha=batch.size)
        roots = diagonal.roots(sums, spent=squares)
        diagonal.add_eps_(roots, slots)
        return [torch.div(slot.grad, root, out=root) for slot, root in zip(slots, roots, strict=True)]

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        return {"sum": slot.zeros()}
