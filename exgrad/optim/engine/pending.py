"""The batch between its backward passes and its step. Its statistics follow what is done to `.grad` meanwhile."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.weak import WeakTensorKeyDictionary

from exgrad.optim.engine.batch import Batch, blend
from exgrad.optim.engine.changes import Change
from exgrad.optim.engine.peaks import Peaks, described, on_host, peaks, require_finite
from exgrad.optim.engine.slots import Tree, is_sharded, local
from exgrad.streaming import registered

Route = Literal["backward", "reduce"]

_FOREIGN = (
    ".grad holds a gradient that has no statistics: that of an ordinary backward(), or of an earlier step. Call "
    "zero_grad() before each batch, and add any penalty to the losses of optimizer.backward(losses) or "
    "optimizer.reduce(losses)."
)
_TWO_ROUTES = (
    "This batch came partly through optimizer.backward and partly through optimizer.reduce, but the one averages "
    ".grad and the other adds to it. Call zero_grad(), and keep to one of them within a step."
)


class Pending:
    def __init__(self, parameters: Tree) -> None:
        self.calls = 0  # in all
        self.running: int | None = None  # the last of the caller's passes that came through `reduce`
        self.until_reset = ExitStack()
        self.reset(parameters)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pending, ({},)  # as a copy of a parameter has no `.grad`

    def reset(self, parameters: Tree) -> None:
        """Start a new batch. What `.grad` holds now is left over, and `backward` may replace it."""
        self.until_reset.close()
        self.batch = Batch()
        self.route: Route | None = None
        self.step_was_refused = False
        self._copy: Tree = {}  # of the `.grad` that the batch belongs to
        grads = [p.grad for p in parameters.values() if p.grad is not None]
        self._versions = WeakTensorKeyDictionary({grad: grad._version for grad in grads})

    def keep(self, batch: Batch, route: Route, parameters: Tree) -> None:
        """`.grad` now belongs to `batch`."""
        self.reset(parameters)
        self.batch, self.route = batch, route
        self.calls += 1
        self._copy = {name: grad.clone() for name, grad in _grads(parameters).items()}
        # The hooks sit on autograd's accumulators, which live only as long as we hold them.
        for node in [get_gradient_edge(p).node for p in parameters.values() if not is_sharded(p)]:
            hook = registered(node.register_hook, lambda *_: setattr(self.batch, "refusal", _FOREIGN))
            self.until_reset.callback(lambda hook, _: hook.remove(), hook, node)

    def keep_with_mean(self, earlier: Batch, batch: Batch, gradient: Tree, parameters: Tree) -> None:
        """Make `.grad` the mean gradient of both batches, given that of the later one."""
        if earlier.size:
            gradient = blend(_grads(parameters), gradient, batch.size / (earlier.size + batch.size))
        for name, parameter in parameters.items():
            parameter.grad = _laid_out_like(parameter, gradient[name]) if name in gradient else None
        self.keep(earlier + batch, "backward", parameters)
        for parameter in (parameters[name] for name in batch.names):
            for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
                hook(parameter)

    def before_pass(self, route: Route, parameters: Tree) -> Batch:
        """The batch that the next examples add to."""
        if self.step_was_refused:
            self.reset(parameters)
        grads = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        written = {name: parameters[name] for name, g in grads.items() if self._versions.get(g) != g._version}
        if self.route is None:
            (in_the_way,) = on_host(peaks(_grads(parameters if route == "reduce" else written)))
            return Batch(refusal=_FOREIGN if any(in_the_way.values()) else None)
        change = Change(self._copy, _grads(parameters))
        if _was_cleared(change) or (written and not any(change.new.values())):
            self.reset(parameters)
            return Batch()
        return self._following(change) if route == self.route else Batch(refusal=_TWO_ROUTES)

    def before_step(self, parameters: Tree) -> tuple[Batch, Peaks] | None:
        """The batch that `.grad` belongs to, if there is one, and the peaks of `.grad`."""
        if self.route is None:
            return None
        gradient = _grads(parameters)
        # `reduce` has checked nothing yet, since a scaler expects overflow.
        unchecked = described(gradient, self.batch.means if self.route == "reduce" else {})
        change = Change(self._copy, gradient, unchecked)
        if _was_cleared(change):
            self.reset(parameters)
            return None
        require_finite(unchecked, change.others)
        return self._following(change), change.new

    def _following(self, change: Change) -> Batch:
        """The batch, with what was done to `.grad` since its last pass."""
        factors = {} if self.batch.refusal else change.factors()
        # A factor that all share goes into the weight, where it may cancel a loss scale.
        shared = max((abs(f) for f in factors.values() if isinstance(f, float)), default=0.0) or 1.0
        batch = self.batch.scaled({name: f if f is None else f / shared for name, f in factors.items()})
        return replace(batch, weight=batch.weight * shared)


def _grads(parameters: Tree) -> Tree:
    return {name: local(p.grad) for name, p in parameters.items() if p.grad is not None}


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    is_alike = gradient.dtype == parameter.dtype and gradient.stride() == parameter.stride()
    if is_alike and not is_sharded(parameter):
        return gradient
    result = torch.empty_like(parameter)
    local(result).copy_(gradient)
    return result


def _was_cleared(change: Change) -> bool:
    """Zeros do not show that if the batch's own gradient was zero too."""
    return any(change.old.values()) and not any(change.new.values()) if change.new else bool(change.old)
