"""The batch between its backward passes and its step. Its statistics follow what is done to `.grad` meanwhile."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.weak import WeakTensorKeyDictionary

from exgrad.optim.engine.batch import Batch, blend
from exgrad.optim.engine.changes import factors_between
from exgrad.optim.engine.trees import Tree, grads_of, is_sharded, local, peaks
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
        self._copy = {name: grad.clone() for name, grad in grads_of(parameters).items()}
        # The hooks sit on autograd's accumulators, which live only as long as we hold them.
        for node in [get_gradient_edge(p).node for p in parameters.values() if not is_sharded(p)]:
            hook = registered(node.register_hook, self._note_ordinary_pass)
            self.until_reset.callback(lambda hook, _: hook.remove(), hook, node)

    def keep_with_mean(self, earlier: Batch, batch: Batch, gradient: Tree, parameters: Tree) -> None:
        """Make `.grad` the mean gradient of both batches, given that of the later one."""
        if earlier.size:
            gradient = blend(grads_of(parameters), gradient, batch.size / (earlier.size + batch.size))
        for name, parameter in parameters.items():
            parameter.grad = _laid_out_like(parameter, gradient[name]) if name in gradient else None
        self.keep(earlier + batch, "backward", parameters)
        for parameter in (parameters[name] for name in batch.names):
            for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
                hook(parameter)

    def before_pass(self, route: Route, parameters: Tree) -> Batch:
        """The batch that the next examples add to."""
        held = {name for name, peak in peaks(grads_of(parameters)).items() if peak}
        grads = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        written = {name for name, grad in grads.items() if self._versions.get(grad) != grad._version}
        if self.step_was_refused or (not held and (written or self._was_cleared(parameters))):
            self.reset(parameters)
            written.clear()
        if self.route is None:
            return Batch(refusal=_FOREIGN if held & (held if route == "reduce" else written) else None)
        return self._followed(parameters) if route == self.route else Batch(refusal=_TWO_ROUTES)

    def before_step(self, parameters: Tree) -> Batch | None:
        """The batch that `.grad` belongs to, if there is one."""
        if not any(peaks(grads_of(parameters)).values()) and self._was_cleared(parameters):
            self.reset(parameters)
        return self._followed(parameters) if self.route else None

    def _followed(self, parameters: Tree) -> Batch:
        """The batch, with what was done to `.grad` since its last pass."""
        if self.batch.refusal:
            return self.batch
        gradient = grads_of(parameters)
        factors = factors_between(self._copy, gradient)
        factors |= dict.fromkeys(self._copy.keys() - gradient.keys(), 0.0)
        # A factor that all share goes into the weight, where it may cancel a loss scale.
        shared = max((abs(f) for f in factors.values() if isinstance(f, float)), default=0.0) or 1.0
        batch = self.batch.scaled({name: f if f is None else f / shared for name, f in factors.items()})
        return replace(batch, weight=batch.weight * shared)

    def _was_cleared(self, parameters: Tree) -> bool:
        """Given that `.grad` is all zeros or None, as the batch's own gradient may be too."""
        return (bool(self._copy) and not grads_of(parameters)) or any(peaks(self._copy).values())

    def _note_ordinary_pass(self, *_: Any) -> None:
        self.batch.refusal = _FOREIGN


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    if (
        gradient.dtype == parameter.dtype
        and gradient.stride() == parameter.stride()
        and not is_sharded(parameter)
    ):
        return gradient
    result = torch.empty_like(parameter)
    local(result).copy_(gradient)
    return result
