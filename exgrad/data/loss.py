"""One loss per example: the default, and the check of a user's own."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from exgrad.checks import describe
from exgrad.errors import ExgradError

Loss = Callable[[Any, Any], Tensor]

IGNORED_CLASS = -100
_PASS_A_LOSS = "Pass loss=, a function of (outputs, targets) that gives one number per example."


def cross_entropy(outputs: Any, targets: Any) -> Tensor:
    """Cross-entropy per example. It refuses what torch would turn into a meaningless number."""
    if isinstance(outputs, Tensor) and outputs.ndim == 3:
        raise ExgradError(
            f"The model returned {describe(outputs)}, but the default loss, cross-entropy, needs logits of shape "
            "(N, classes). Pass loss=exgrad.losses.causal_lm if position t predicts label t + 1, "
            "loss=exgrad.losses.tokens if it predicts label t, or a function that gives one number per example."
        )
    if not isinstance(outputs, Tensor) or outputs.ndim != 2 or outputs.shape[1] < 2:
        raise ExgradError(
            f"The model returned {describe(outputs)}, but the default loss, cross-entropy, needs logits of "
            f"shape (N, classes) for two or more classes. {_PASS_A_LOSS}"
        )
    if isinstance(targets, Tensor) and targets.is_floating_point():
        is_distribution = targets.shape == outputs.shape and (targets >= 0).all()
        if is_distribution and (targets.sum(1) - 1).abs().max() < 0.02:
            return F.cross_entropy(outputs, targets.to(outputs.dtype), reduction="none")
    elif isinstance(targets, Tensor) and targets.shape in ((len(outputs),), (len(outputs), 1)):
        classes = targets.reshape(-1).long()
        unknown = ((classes < 0) | (classes >= outputs.shape[1])) & (classes != IGNORED_CLASS)
        if unknown.any():
            raise ExgradError(
                f"The targets hold class {int(classes[unknown][0])}, but the model has {outputs.shape[1]} "
                f"outputs. Number the classes from 0 to {outputs.shape[1] - 1}."
            )
        return F.cross_entropy(outputs, classes, reduction="none")
    raise ExgradError(
        f"The targets are {describe(targets)}, but the default loss, cross-entropy, needs one integer class "
        f"or one row of probabilities per example. {_PASS_A_LOSS}"
    )


def one_per_example(losses: Any, count: int) -> Tensor:
    """`losses` with shape (count,)."""
    if isinstance(losses, Tensor) and losses.shape in ((count,), (count, 1)):
        return losses.reshape(count) if losses.ndim == 2 else losses
    if not isinstance(losses, Tensor):
        advice = "it must be computed from the outputs with torch operations. Return a tensor."
    elif losses.ndim == 0:
        advice = "the batch was already averaged. Pass reduction='none'."
    elif len(losses) == count:
        advice = (
            "there are several numbers per example. Reduce over the other axes, as in .flatten(1).mean(1), "
            "and check that outputs and targets were not broadcast against each other."
        )
    else:
        advice = "its first axis does not count the examples. Reshape to (N, -1) and reduce over the rest."
    raise ExgradError(f"loss returned {describe(losses)}, expected shape ({count},): {advice}")
