"""How a gradient was changed by a hook, by clipping or by unscaling, as factors that each example's can take too."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from exgrad.checks import working_dtype
from exgrad.optim.engine.peaks import on_host, peaks
from exgrad.optim.engine.slots import Tree, local
from exgrad.streaming import registered

# By parameter: one number, a number for each entry, or None for a change that is no scaling. What is absent is 1.
Factors = dict[str, float | Tensor | None]


class Change:
    """A gradient before and after, with the peaks `old` and `new`. Those of `others` share its one wait."""

    def __init__(self, before: Tree, after: Tree, others: Tree | None = None) -> None:
        self._before = before
        self._after = after
        old, new = peaks(before), peaks(after)
        ratios = {name: (new[name] / old[name]).to(after[name].device) for name in new if name in old}
        misfits = peaks({name: after[name].addcmul(before[name], ratios[name], value=-1) for name in ratios})
        self.old, self.new, self._misfits, self.others = on_host(old, new, misfits, peaks(others or {}))

    def factors(self) -> Factors:
        """Those with after = factor · before. Factors that differ only by rounding are made equal."""
        factors: Factors = dict.fromkeys(self.old.keys() - self.new.keys(), 0.0)
        last = 1.0
        for name, after in self._after.items():
            old, new = self.old.get(name, 0), self.new[name]
            dtype = after.dtype
            tolerance = max(4 * torch.finfo(dtype).eps, 64 * torch.finfo(working_dtype(dtype)).eps)
            if new and not old:
                factors[name] = None
            elif 0 < old < math.inf and self._misfits[name] > tolerance * new:
                factors[name] = _uneven_factor(self._before[name], after, new / old, tolerance)
            elif 0 < old < math.inf:
                factors[name] = last = last if math.isclose(new / old, last, rel_tol=tolerance) else new / old
        return factors


def _uneven_factor(before: Tensor, after: Tensor, ratio: float, tolerance: float) -> float | Tensor | None:
    """A reversed sign, or entries that shrank each on its own, as by a mask or by clipping by value."""
    if after.add(before, alpha=ratio).abs().max() <= tolerance * after.abs().max():
        return -ratio
    ratios = after.to(working_dtype(after.dtype)) / before
    ratios = ratios.where(~ratios.isnan(), ratios.nan_to_num(0).max())  # an entry of zero tells nothing
    return ratios if ((ratios >= 0) & (ratios <= 1 + tolerance)).all() else None


class ParameterHooks(ExitStack):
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
                found.update(Change({name: before.pop(name)}, {name: local(gradient)}).factors())

        theirs = list(hooks)
        self.enter_context(registered(register, partial(note, is_first=True)))
        for key in theirs:  # hooks run in the order of insertion
            hooks[key] = hooks.pop(key)
        self.enter_context(registered(register, partial(note, is_first=False)))
