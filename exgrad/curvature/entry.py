"""The calls that take losses and give a ``Curvature``."""

from __future__ import annotations

from torch import Tensor

from exgrad.capture import Capture
from exgrad.capture.guards import Freshness
from exgrad.checks import require_count
from exgrad.curvature.curvature import Curvature
from exgrad.curvature.gauss_newton import GaussNewton
from exgrad.curvature.head import Head
from exgrad.curvature.hessian import Hessians
from exgrad.errors import ExgradError
from exgrad.first_order.arguments import capture_of, count_examples
from exgrad.first_order.trees import Wrt, resolve


def hessians(losses: Tensor, wrt: Wrt) -> Curvature:
    """The true Hessian H_i of each ``losses[i]`` by ``wrt``, for any twice-differentiable model and loss.

    >>> import torch
    >>> weight = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> inputs = torch.tensor([[3.0, 4.0], [0.0, 1.0]])
    >>> hessians((inputs @ weight).square() / 2, weight).diagonal().round()
    tensor([[ 9., 16.],
            [ 0.,  1.]])
    """
    layout, tensors = resolve(wrt)
    count_examples(losses)
    capture = capture_of(losses, tensors)
    capture.require_intact()
    return Curvature(Hessians(layout, tensors, losses, capture), Freshness(capture.graph, tensors))


def gauss_newton(
    losses: Tensor, outputs: Tensor, wrt: Wrt, *, samples: int | None = None, seed: int = 0
) -> Curvature:
    """The matrices J_iᵀ·(∂²loss_i/∂outputs_i²)·J_i, with J_i the Jacobian of example i's outputs by ``wrt``.

    For cross-entropy with logits as ``outputs``, that is the Fisher. The exact matrix takes a column for each
    entry of an example's outputs. With ``samples`` it takes that many random ones instead, which leaves the
    matrix unbiased, but not its norms.

    >>> import torch
    >>> model = torch.nn.Linear(4, 3)
    >>> logits = model(torch.randn(5, 4))
    >>> losses = torch.nn.functional.cross_entropy(logits, torch.arange(5) % 3, reduction="none")
    >>> gauss_newton(losses, logits, model).norms("spectral").shape
    torch.Size([5])
    """
    if samples is not None:
        require_count(samples, "samples")
    layout, tensors = resolve(wrt)
    count = count_examples(losses)
    whole = capture_of(losses, tensors)
    whole.require_intact()
    head = Head(losses, outputs)
    model = Capture.of([outputs], [head.owners], count, tensors)
    if model.is_empty:
        raise ExgradError(
            "outputs does not depend on anything in wrt. Pass outputs that come after the parameters."
        )
    return Curvature(
        GaussNewton(layout, tensors, head, model, samples, seed), Freshness(whole.graph, tensors)
    )
