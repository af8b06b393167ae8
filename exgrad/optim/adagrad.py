"""AdaGrad as Duchi, Hazan and Singer state it: on the gradients of single examples."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from exgrad.data import Group
from exgrad.optim.engine.batch import Batch
from exgrad.optim.engine.checked import Slot
from exgrad.optim.engine.options import NON_NEGATIVE
from exgrad.optim.two_forms import DiagonalOptimizer


class ExactAdaGrad(DiagonalOptimizer):
    """S += Σ g_i²;  θ −= lr · Σ g_i / (√S + eps), over the batch's examples i.

    These are sums, not means, so `lr` keeps its meaning as the batch grows. At batch size 1, or with
    `per_example=False`, it is `torch.optim.Adagrad`.

    >>> weight = torch.zeros(1, requires_grad=True)
    >>> optimizer = ExactAdaGrad([weight], lr=1.0)
    >>> optimizer.backward(weight * torch.tensor([3.0, 4.0]))
    >>> optimizer.step()
    >>> round(weight.item(), 4)  # −(3 + 4) / √(9 + 16)
    -1.4
    """

    _rules = DiagonalOptimizer._rules | {"eps": NON_NEGATIVE}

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
        super().__init__(
            params,
            lr,
            group=group,
            eps=eps,
            weight_decay=weight_decay,
            per_example=per_example,
            mixing=mixing,
        )

    def directions(self, batch: Batch, slots: list[Slot]) -> list[Tensor]:
        squares = [batch["square"][slot.name] for slot in slots]
        sums = [slot.buffer("sum") for slot in slots]
        torch._foreach_add_(sums, squares, alpha=batch.size)
        roots = self._roots(sums, spent=squares)
        self._add_eps_(roots, slots)
        return [torch.div(slot.grad, root, out=root) for slot, root in zip(slots, roots, strict=True)]

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        return {"sum": slot.zeros()}
