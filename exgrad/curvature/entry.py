"""The calls that take losses and give a ``Curvature``."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from exgrad.checks import require_count
from exgrad.curvature.curvature import Curvature
from exgrad.curvature.gauss_newton import GaussNewton
from exgrad.curvature.hessian import Hessians
from exgrad.curvature.loss_hessian import LossHessian
from exgrad.errors import ExgradError, warn
from exgrad.first_order.arguments import capture_of, check_losses, listed
from exgrad.first_order.trees import Layout, Wrt, resolve
from exgrad.graph.calls import no_side_effects
from exgrad.graph.freshness import Freshness
from exgrad.graph.graph import Graph


@no_side_effects
def hessians(losses: Tensor, wrt: Wrt) -> Curvature:
    """The true Hessians H_i = ∂²losses[i]/∂θ², where θ is ``wrt``, for any twice-differentiable model and loss.

    >>> import torch
    >>> weight = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> inputs = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
    >>> hessians((inputs @ weight).square() / 2, weight).diagonal().round()
    tensor([[ 9., 16.],
            [ 0.,  1.]])
    """
    layout, tensors = resolve(wrt)
    check_losses(losses)
    capture = capture_of(losses, tensors)
    freshness = Freshness(capture.graph, tensors)
    return Curvature(Hessians(layout, tensors, losses, capture), freshness)


@no_side_effects
def gauss_newton(
    losses: Tensor,
    outputs: Tensor,
    wrt: Wrt,
    *,
    samples: int | None = None,
    seed: int = 0,
    mixing: Literal["exact", "split"] = "exact",
) -> Curvature:
    """The matrices J_iᵀ·(∂²loss_i/∂outputs_i²)·J_i, with J_i the Jacobian of example i's outputs by ``wrt``.

    For cross-entropy with logits as ``outputs``, that is the Fisher. The exact matrix takes a column for each
    entry of an example's outputs. With ``samples`` it takes that many random ones instead, which leaves the
    matrix unbiased, but not its norms.

    With ``mixing="split"``, a batch norm in training mode gives each example its own rows' share of every
    column, as in ``exgrad.gradients``. That is fast and has Kronecker factors, but it is not J_i.

    >>> import torch
    >>> model = torch.nn.Linear(4, 3)
    >>> logits = model(torch.randn(5, 4))
    >>> losses = torch.nn.functional.cross_entropy(logits, torch.arange(5) % 3, reduction="none")
    >>> gauss_newton(losses, logits, model).norms("spectral").shape
    torch.Size([5])
    """
    if mixing not in ("exact", "split"):
        raise ExgradError(f"mixing is {mixing!r}. Pass 'exact' or 'split'.")
    if samples is not None:
        require_count(samples, "samples")
    layout, tensors = resolve(wrt)
    check_losses(losses)
    freshness = Freshness(capture_of(losses, tensors).graph, tensors)
    matrices = GaussNewton(layout, tensors, LossHessian(losses, outputs), samples, seed, mixing)
    _warn_of_bypass(Graph([losses], [*tensors, outputs]), layout)
    return Curvature(matrices, freshness)


def _warn_of_bypass(graph: Graph, layout: Layout) -> None:
    """The graph's last target is the outputs."""
    (root,), (*parameters, outputs) = graph.topology.roots, graph.topology.targets
    around = graph.topology.edges_below([root] if root else [], barrier=outputs)
    if names := [leaf.name for leaf, edge in zip(layout.leaves, parameters, strict=True) if edge in around]:
        warn(
            f"The losses also reach {listed(names)} around outputs, as a penalty or a second head does, and the "
            "Gauss-Newton matrix leaves that part out. Compute the losses from one tensor that holds all of it, and "
            "pass that as outputs; or use hessians.",
            UserWarning,
        )
