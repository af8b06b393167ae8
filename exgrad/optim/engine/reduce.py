"""The node that `optimizer.reduce` puts at the top of the graph.

It stands in for the whole graph: its backward takes the optimizer's own pass and hands autograd the mean gradients,
so `.grad`, DistributedDataParallel and a loss scaler see an ordinary step. Where the graph feeds more than the
optimizer's parameters, the ordinary pass follows instead.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from exgrad.eager import eager
from exgrad.errors import warn
from exgrad.optim.engine.batch import Examples, Tree
from exgrad.streaming import running_pass
from exgrad.training.step_losses import Survey, survey

# Takes note of some examples' statistics, and returns their mean gradient in tensors of its own.
Gather = Callable[[Examples], Tree]


def reduced(examples: Examples, gather: Gather) -> Tensor:
    """The mean loss. A backward pass through it that adds to `.grad` calls `gather`."""
    losses, parameters = examples.losses, examples.parameters
    found = Survey(parameters, True, False) if examples.is_empty else survey(losses, parameters)
    inputs = [losses.mean()] if found.feeds_others else [losses.detach().mean(), *found.used.values()]
    mean: Tensor = _Reduce.apply(examples, found, gather, *inputs)  # type: ignore[no-untyped-call]
    return mean


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, examples: Examples, found: Survey, gather: Gather, mean: Tensor, *_: Tensor
    ) -> Tensor:
        # Saved this way, the graph is let go after the backward pass, even if the mean is kept for a log.
        ctx.save_for_backward(
            examples.losses, examples.outputs if torch.is_tensor(examples.outputs) else None
        )
        ctx.parameters, ctx.found, ctx.gather = examples.parameters, found, gather
        return mean.clone()

    @staticmethod
    @eager
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        found: Survey = ctx.found
        losses, outputs = ctx.saved_tensors
        examples = Examples(losses, outputs, ctx.parameters, scale.detach() if found.has_float16 else None)
        leaves = [get_gradient_edge(parameter).node for parameter in found.used.values()]
        gradient = None
        if running_pass.accumulates(leaves):
            _warn_of_other_terms(leaves)
            gradient = ctx.gather(examples)
        if found.feeds_others:
            return None, None, None, scale
        if torch.is_grad_enabled():
            gradient = examples.mean_gradient(create_graph=True)
            return None, None, None, None, *(gradient[name] * scale.to(gradient[name]) for name in found.used)
        gradient = gradient or examples.mean_gradient()
        by_device = defaultdict(list)
        for name in found.used:
            by_device[gradient[name].device].append(gradient[name])
        for device, tensors in by_device.items():
            torch._foreach_mul_(tensors, scale.to(device))
        return None, None, None, None, *(gradient[name] for name in found.used)


def _warn_of_other_terms(leaves: list[Any]) -> None:
    around = running_pass.bypassing(lambda node: getattr(node, "_forward_cls", None) is _Reduce)
    if around and not around.isdisjoint(leaves):
        warn(
            "The loss has a term beside optimizer.reduce(losses), such as a penalty. It adds to .grad but not to the "
            "statistics, so the step can be huge where they are small. Add it to each loss: reduce(losses + penalty).",
            UserWarning,
        )
