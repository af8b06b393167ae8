"""The outputs by which a Gauss-Newton matrix is the Fisher, also for a model that returns probabilities."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from exgrad.checks import working_dtype

_LOGARITHMS = {"Log", "Log1P", "Log2", "Log10", "Xlogy", "BinaryCrossEntropy"}
_SQUARES = {"MseLoss", "Pow", "SmoothL1Loss", "HuberLoss"}
_LAYERS = {"Addmm", "Mm", "Bmm", "Mv", "Dot", "Convolution"}
_SMALLEST = 1e-30


def with_logits(losses: Tensor, outputs: Tensor, loss: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """``(losses, outputs)``, or the same losses by way of logits, if ``loss`` is a likelihood of probabilities.

    Such a loss's Hessian by the probabilities depends on the label, and gives the empirical Fisher. The logits are
    recovered from the outputs, which changes none of their derivatives by the weights but for a shift of a softmax's.
    A squared error keeps its outputs, since it is the likelihood of those.
    """
    in_loss = set(_operations(losses, lambda node: node is outputs.grad_fn))
    wide = outputs.to(working_dtype(outputs.dtype))
    tolerance = max(1e-4, 4 * torch.finfo(outputs.dtype).eps)

    def axis_of_classes(probabilities: Tensor) -> int | None:
        axes = [axis for axis in range(outputs.ndim - 1, 0, -1) if outputs.shape[axis] > 1]
        return next((a for a in axes if (probabilities.sum(a) - 1).abs().max() < tolerance), None)

    last = set(_operations(outputs, lambda node: _name(node) in _LAYERS))
    if in_loss & _LOGARITHMS and wide.min() >= 0 and wide.max() <= 1:
        if (axis := axis_of_classes(wide)) is not None:
            logits = wide.clamp_min(_SMALLEST).log()
            return loss(logits.softmax(axis).to(outputs.dtype)), logits
        if "BinaryCrossEntropy" in in_loss or last & {"Sigmoid", "Softmax"}:
            logits = wide.clamp(_SMALLEST, 1 - torch.finfo(wide.dtype).eps).logit()
            return loss(logits.sigmoid().to(outputs.dtype)), logits
    is_likelihood = "Exp" in in_loss or not in_loss & {*_SQUARES, "LogSoftmax"}
    if is_likelihood and wide.max() <= 0 and (axis := axis_of_classes(wide.detach().exp())) is not None:
        return loss(outputs.log_softmax(axis)), outputs
    return losses, outputs


def _operations(result: Tensor, stops: Callable[[object], bool]) -> Iterator[str]:
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and not stops(node):
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            yield _name(node)


def _name(node: object) -> str:
    return type(node).__name__.partition("Backward")[0]
