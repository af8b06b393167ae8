"""The calls that take losses and give first-order results."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from exgrad.capture import Options
from exgrad.capture.mixing import how_examples_mix
from exgrad.einsum.cost import DEFAULT_MAX_BYTES
from exgrad.errors import ExgradError
from exgrad.first_order.arguments import capture_of, check_losses, check_options, is_empty, report_slow
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.provenance import Provenance
from exgrad.first_order.trees import Tree, Wrt, resolve
from exgrad.graph.calls import no_side_effects
from exgrad.ownership.owners import has_rows_in_order
from exgrad.ownership.structure import Mixing


@no_side_effects
def gradients(
    losses: Tensor,
    wrt: Wrt,
    *,
    create_graph: bool = False,
    strict: bool = False,
    mixing: Mixing = "exact",
    max_bytes: int | float = DEFAULT_MAX_BYTES,
) -> Gradients:
    """The gradient g_i of each ``losses[i]`` by ``wrt``, from one backward pass, with no N x P array.

    g_i is what ``torch.autograd.grad(losses[i], wrt, retain_graph=True)`` gives. The graph is kept, and nothing
    of the model changes.

    Args:
        losses: one number per example, ``(N,)`` or ``(N, 1)``. N may be 0.
        wrt: a module, a dict of tensors, an iterable of them, or one. Results have the same structure.
        create_graph: make the results differentiable.
        strict: raise where a pass per example would be needed, instead of warning.
        mixing: with ``"split"``, a batch norm in training mode gives each example its own rows' share of the
            summed gradient. That is fast and adds up to the sum, but it is not g_i. ``"shares"`` does the same
            wherever examples mix and keep their places, as tokens do in attention: row i is then Σ δ_i x_iᵀ over the
            layers, with δ from ``losses.sum()``. Where examples do not mix, both give the g_i.
        max_bytes: a cap on the scratch memory of each quantity.

    >>> weight = torch.tensor([1.0, -1.0], requires_grad=True)
    >>> inputs = torch.tensor([[3.0, 4.0], [0.0, 2.0]])
    >>> gradients(inputs @ weight, weight).norms()
    tensor([5., 2.])
    """
    max_bytes = check_options(mixing, max_bytes)
    layout, tensors = resolve(wrt)
    if is_empty(losses):
        return Gradients._of(layout, [], 0, max_bytes)
    check_losses(losses)
    capture = capture_of(losses, tensors, mixing)
    report = partial(report_slow, layout=layout, strict=strict, can_split=True)
    options = Options(create_graph, strict=strict, max_bytes=max_bytes, report=report)
    arrays, findings = capture.run([torch.ones_like(losses)], options)
    provenance = Provenance(
        layout.leaves, capture.graph.topology.targets, findings, how_examples_mix(capture, wrt)
    )
    return Gradients._of(layout, arrays, capture.count, max_bytes, provenance)


def grad(losses: Tensor, wrt: Wrt, **options: Any) -> Tree:
    """``gradients(losses, wrt, ...).stack()``: a tree of ``(N, *shape)``.

    >>> weight = torch.tensor([1.0, -1.0], requires_grad=True)
    >>> grad(torch.tensor([[3.0, 4.0], [0.0, 2.0]]) @ weight, weight)
    tensor([[3., 4.],
            [0., 2.]])
    """
    return gradients(losses, wrt, **options).stack()


@no_side_effects
def input_gradients(losses: Tensor, x: Tensor, *, create_graph: bool = False) -> Tensor:
    """Shaped like ``x``: row i is the derivative of ``losses[i]`` by ``x[i]``. Raises if examples mix.

    >>> x = torch.tensor([[1.0], [2.0]], requires_grad=True)
    >>> input_gradients(x.square(), x)
    tensor([[2.],
            [4.]])
    """
    count = check_losses(losses)
    if not isinstance(x, Tensor) or not x.requires_grad:
        raise ExgradError(
            "x is not a tensor that requires gradients, so the graph does not reach it. Call x.requires_grad_() "
            "before the forward pass; for token ids, pass their embeddings."
        )
    if x.shape[:1] != (count,):
        raise ExgradError(
            f"x has shape {tuple(x.shape)}, but there are {count} losses. Put the examples first."
        )
    capture, ones = capture_of(losses, [x]), torch.ones_like(losses)
    owners = capture.owners_of_target(ones, create_graph)
    if owners is None or not has_rows_in_order(owners, x.shape):
        raise ExgradError(
            "Some loss depends on other rows of x than its own: the examples mix, as in a batch norm in training "
            "mode, or x's first axis is not theirs. Call model.eval(), or take exgrad.grad(losses, x) for all rows."
        )
    (gradient,) = capture.summed([ones], create_graph)
    with torch.set_grad_enabled(create_graph):
        return torch.zeros_like(x) if gradient is None else gradient.contiguous()
