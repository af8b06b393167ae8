"""Whether a graph can still be used, and what autograd's errors mean when it cannot."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from exgrad.eager import eager
from exgrad.errors import ExgradError
from exgrad.graph.graph import Graph
from exgrad.graph.releases import recomputing_once

FREED = (
    "The losses' graph has been freed by backward(). Call exgrad before backward(), pass retain_graph=True to "
    "it, or run the forward pass again."
)
CHANGED = (
    "A tensor of the forward pass (an input, an activation or a parameter) was changed in place afterwards, "
    "so the result would be wrong. Call exgrad before the change, change a clone, or run the forward pass again."
)
NO_DERIVATIVE = (
    "PyTorch has no derivative of {0}, which this result needs. Write that operation in primitive ones, or take the "
    "empirical Fisher from exgrad.gradients, which needs first derivatives only."
)
_mark_as_changed = eager(torch.autograd.graph.increment_version)
_EXPLANATIONS = {
    r"backward through the graph a second time|already been freed": FREED,
    r"modified by an inplace operation": CHANGED,
    r"backward an extra time": (
        "A selective checkpoint has used up its cached results, and this needs them again. Call exgrad before "
        "backward(), with torch 2.10 or later and without allow_cache_entry_mutation, or checkpoint without a policy."
    ),
    r"donated buffer": (
        "The model was compiled with donated buffers, which allow only one backward pass per forward pass. Set "
        "torch._functorch.config.donated_buffer = False before compiling, or use the uncompiled model."
    ),
    r"(\w+) RNN backward can only be called in training mode": (
        "A recurrent layer ran in eval mode on {0}, which then keeps nothing for a backward pass. Call train() on "
        "that layer, with its dropout set to 0, or run the forward pass with torch.backends.cudnn.enabled = False."
    ),
    r"does not currently support double backward": (
        "The losses come from torch.compile, whose graph has no second derivative. Use the uncompiled model."
    ),
    r"derivative for '?([\w:]+)'? is not implemented": NO_DERIVATIVE,
}


def explain_autograd_error(error: RuntimeError) -> None:
    """Raise it again with its cause and remedy, if it is one that users meet."""
    for pattern, explanation in _EXPLANATIONS.items():
        if found := re.search(pattern, str(error)):
            raise ExgradError(explanation.format(*found.groups())) from error


class Freshness:
    """Tells whether a graph, and the weights that it ran with, are still as they were."""

    def __init__(self, graph: Graph, targets: Sequence[Tensor]) -> None:
        with recomputing_once():
            for node in graph.nodes:
                node.check_saved_tensors()
        self._versions = [(target, target._version) for target in targets]
        self._sentinel = next((node for node in reversed(graph.nodes) if node.holds_saved_tensors()), None)

    def require(self) -> None:
        if self._sentinel is not None and not self._sentinel.holds_saved_tensors():
            raise ExgradError(FREED)
        if any(target._version != version for target, version in self._versions):
            raise ExgradError(
                "The parameters have changed since the forward pass, as by an optimizer's step, and curvature "
                "needs the graph as it ran. Ask before the step, or run the forward pass again."
            )


def _count_fused_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A fused kernel changes the weights behind autograd's back, so an older graph would run with the new ones."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            _mark_as_changed([p for p in group["params"] if p.grad is not None])


# On import, since the step may come before exgrad's first call, and leaves no other trace.
register_optimizer_step_post_hook(_count_fused_step)
