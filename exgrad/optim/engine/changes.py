"""How a gradient was changed by a hook, by clipping or by unscaling, as factors that each example's can take too."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from exgrad.optim.engine.trees import Tree, local, peaks, wide

# By parameter: one number, a number for each entry, or None for a change that is no scaling. What is absent is 1.
Factors = dict[str, float | Tensor | None]


def factors_between(before: Tree, after: Tree) -> Factors:
    """The factors with after = factor · before. Those that differ only by rounding are made equal."""
    old, new = peaks(before), peaks(after)
    ratios = {name: new[name] / old[name] for name in after if 0 < old.get(name, 0) < math.inf}
    misfits = peaks({name: after[name].sub(before[name], alpha=ratios[name]) for name in ratios})
    factors: Factors = {name: None for name in after if new[name] and not old.get(name)}
    last = 1.0
    for name, ratio in ratios.items():
        dtype = after[name].dtype
        tolerance = max(4 * torch.finfo(dtype).eps, 64 * torch.finfo(wide(dtype)).eps)
        if misfits[name] > tolerance * new[name]:
            factors[name] = _uneven_factor(before[name], after[name], ratio, tolerance)
        else:
            factors[name] = last = last if math.isclose(ratio, last, rel_tol=tolerance) else ratio
    return factors


def _uneven_factor(before: Tensor, after: Tensor, ratio: float, tolerance: float) -> float | Tensor | None:
    """A reversed sign, or entries that shrank each on its own, as by a mask or by clipping by value."""
    if after.add(before, alpha=ratio).abs().max() <= tolerance * after.abs().max():
        return -ratio
    ratios = after.to(wide(after.dtype)) / before
    ratios = ratios.nan_to_num(nan=ratios.nan_to_num(0).max().item())  # an entry of zero tells nothing
    return ratios if ratios.min() >= 0 and ratios.max() <= 1 + tolerance else None


class HookWatch(ExitStack):
    """Until it is closed, it notes what the user's hooks on the parameters do."""

    def __init__(self, parameters: Tree) -> None:
        super().__init__()
        self.on_arrival: Factors = {}  # to the gradient of one pass
        self.on_total: Factors = {}  # to `.grad`, after that gradient was added
        for name, parameter in parameters.items():
            if hooks := parameter._backward_hooks:
                self._surround(name, hooks, parameter.register_hook, lambda grad: grad, self.on_arrival)
            if hooks := parameter._post_accumulate_grad_hooks:
                register = parameter.register_post_accumulate_grad_hook
                self._surround(name, hooks, register, lambda leaf: leaf.grad, self.on_total)

    def _surround(
        self, name: str, hooks: dict[int, Any], register: Callable[..., Any], read: Any, found: Factors
    ) -> None:
        before: Tree = {}

        def note(argument: Tensor, is_first: bool) -> None:
            if (gradient := read(argument)) is not None and is_first:
                before[name] = local(gradient).clone()
            elif gradient is not None:
                found.update(factors_between({name: before.pop(name)}, {name: local(gradient)}))

        theirs = list(hooks)
        self.enter_context(register(partial(note, is_first=True)))
        for key in theirs:  # hooks run in the order of insertion
            hooks[key] = hooks.pop(key)
        self.enter_context(register(partial(note, is_first=False)))
