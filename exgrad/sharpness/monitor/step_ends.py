"""Signs that the optimizer's step has ended, before as many batches have come as were announced."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, finalize, ref

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from exgrad.streaming import registered

_followers: WeakKeyDictionary[Any, Callable[[Any, Optimizer], None]] = WeakKeyDictionary()


class GradientLife:
    """What becomes of one parameter's ``.grad`` from a batch on. A skipped step shows in nothing else."""

    def __init__(self, parameter: Tensor, is_first: bool) -> None:
        self._parameter = parameter
        self._expects_gradient = not is_first and parameter.grad is not None
        self._was_nonzero: Tensor | None = None
        self._began_anew = False
        hook = registered(
            get_gradient_edge(parameter).node.register_prehook, partial(self._before_accumulating, ref(self))
        )
        finalize(self, hook.remove)

    @staticmethod
    def _before_accumulating(reference: "ref[GradientLife]", gradients: Any) -> None:
        if (life := reference()) is not None and gradients[0] is not None:
            life._was_nonzero = gradients[0].any()
            life._began_anew |= life._expects_gradient and life._parameter.grad is None

    def take_new_beginning(self) -> bool:
        """Whether it was cleared between the batch's two passes, as Lightning does for a step's first."""
        began_anew, self._began_anew = self._began_anew, False
        return began_anew

    def was_cleared(self) -> bool:
        if self._was_nonzero is None:
            return False
        return self._parameter.grad is None or bool(self._was_nonzero and not self._parameter.grad.any())


def weight_norms(parameters: Iterable[Tensor]) -> list[float]:
    """They tell whether the weights have moved. Version counters miss fused steps and writes through ``.data``."""
    tensors = [(p.to_local() if hasattr(p, "to_local") else p).detach() for p in parameters]
    dtype = torch.float32 if all(tensor.itemsize < 8 for tensor in tensors) else torch.float64
    norms = torch._foreach_norm(tensors, 2, dtype)
    # NaN equals nothing, so diverged weights would seem to move all the time.
    return torch.stack([norm.to(tensors[0].device) for norm in norms]).nan_to_num().tolist()


def follow_optimizers(follower: Any, call: Callable[[Any, Optimizer], None]) -> None:
    """Have ``call(follower, optimizer)`` run before and after any optimizer's step, for as long as it lives."""
    _hook_optimizers()
    _followers[follower] = call


@cache
def _hook_optimizers() -> None:
    """Once and for good, since removing a hook breaks an optimizer that is just running its hooks."""
    register_optimizer_step_pre_hook(_tell_followers)
    register_optimizer_step_post_hook(_tell_followers)


def _tell_followers(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        for follower, call in list(_followers.items()):
            call(follower, optimizer)
