"""``directional``: the derivatives of many values along one direction."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from exgrad.checks import describe, working_dtype
from exgrad.errors import ExgradError
from exgrad.first_order.arguments import capture_of, check_losses
from exgrad.first_order.entry import gradients
from exgrad.first_order.trees import Tree, Wrt, resolve
from exgrad.graph.calls import no_side_effects
from exgrad.graph.columns import generic
from exgrad.graph.passes import differentiate


@no_side_effects
def directional(values: Tensor, wrt: Wrt, v: Tree) -> Tensor:
    """Each entry's derivative along the tree ``v``, Σ_p ⟨∂values[i] / ∂p, v[p]⟩, in the shape of ``values``.

    It is exact also where the entries mix, as the losses of a sequence's tokens do, and takes two backward passes
    however many there are. The graph is kept. If some operation's ``backward`` cannot be differentiated, the result
    comes from ``gradients(values.flatten(), wrt).dot(v)``, which warns where that is slow.

    >>> weight = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> directional(weight.square().cumsum(0), weight, torch.tensor([1.0, 0.5]))
    tensor([2., 4.])
    """
    if not isinstance(values, Tensor):
        raise ExgradError(f"values is {describe(values)}. Pass a tensor, such as each token's loss.")
    layout, tensors = resolve(wrt)
    direction = layout.parse(v, "v")
    if not values.numel():
        return torch.zeros_like(values, dtype=layout.working)
    with torch.enable_grad():
        flat = values.flatten()
    check_losses(flat)
    slopes = _by_transposing(flat, tensors, direction)
    if slopes is None:
        slopes = gradients(flat, tensors).dot(direction)
    return slopes.to(layout.working).reshape(values.shape)


def _by_transposing(values: Tensor, tensors: Sequence[Tensor], direction: Sequence[Tensor]) -> Tensor | None:
    """A backward pass from u gives Jᵀu, which is linear in u. So a pass back through that, from v, gives Jv."""
    capture = capture_of(values, tensors)
    seed = generic(values.shape, values).requires_grad_()
    with suppress(RuntimeError, ExgradError):  # a real error comes again on the other route
        pulled = capture.summed([seed], create_graph=True)
        pairs = [(g, v.detach().to(g)) for g, v in zip(pulled, direction, strict=True) if g is not None]
        (slopes,) = differentiate([g for g, _ in pairs], [v for _, v in pairs], [seed])
        if slopes is None:
            return None
        # A backward that leaves autograd, or is not linear, fails silently, but breaks ⟨u, Jv⟩ = ⟨Jᵀu, v⟩.
        terms = seed.to(working_dtype(seed.dtype)) * slopes
        other_side = sum((g * v).sum(dtype=terms.dtype).to(terms.device) for g, v in pairs)
        tolerance = torch.finfo(capture.graph.precision(values.device)).eps ** 0.5
        return None if (terms.sum() - other_side).abs() > tolerance * terms.abs().sum() else slopes
    return None
