"""What a label is in each task, and how a model's outputs bear it out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from exgrad.checks import describe, working_dtype
from exgrad.data import Loss
from exgrad.errors import ExgradError

UNLABELLED = -100


class Predictions(NamedTuple):
    """A batch, with one row per example."""

    labels: Tensor
    logits: Tensor  # `(N, width)`: what is averaged over the checkpoints
    margins: Tensor  # `(N,)`: lower where the label fits worse
    support: Tensor  # `(N,)`: the output whose input gradient VoG follows
    classes: int = 0  # how many the model tells apart
    rivals: Tensor | None = None  # for tokens: the likeliest other class at each position


def split_off_label(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The given label's entry of each row, and the rows with that entry at minus infinity."""
    return logits.gather(1, labels[:, None])[:, 0], logits.scatter(1, labels[:, None], -torch.inf)


def _read_classes(outputs: Any, targets: Any, losses: Tensor, loss: Loss) -> Predictions:
    count = len(losses)
    if isinstance(outputs, Tensor) and outputs.shape in ((count,), (count, 1)):
        outputs = torch.column_stack([-outputs, outputs]) / 2  # one logit for two classes
    if not (isinstance(outputs, Tensor) and outputs.ndim == 2 and len(outputs) == count):
        raise ExgradError(
            f"The model returned {describe(outputs)}, but labels are judged by logits of shape ({count}, classes). "
            "Wrap it in a module that returns just those, or pass task='tokens' or task='loss'."
        )
    labels = _class_numbers(targets, *outputs.shape)
    given, others = split_off_label(outputs.to(working_dtype(outputs.dtype)), labels)
    return Predictions(labels, outputs, given - others.amax(1), given, outputs.shape[1])


def _class_numbers(targets: Any, count: int, classes: int) -> Tensor:
    shape = targets.shape if isinstance(targets, Tensor) else None
    if shape == (count, classes) and (targets.sum(1) - 1).abs().max() < 0.02:
        return torch.argmax(targets.byte() if targets.dtype == torch.bool else targets, 1)
    if shape in ((count,), (count, 1)):
        labels: Tensor = targets.reshape(count).long()
        if ((labels == targets.reshape(count)) & (labels >= 0) & (labels < classes)).all():
            return labels
    raise ExgradError(
        f"The targets are not one class from 0 to {classes - 1} per example, so there is no label to judge. "
        "Track a classifier on its labelled examples only, or pass task='regression', 'multilabel' or 'loss'."
    )


def _read_values(outputs: Any, targets: Any, losses: Tensor, loss: Loss) -> Predictions:
    outputs, targets = _paired(outputs, targets)
    return Predictions(targets, outputs, -(outputs - targets).square().mean(1).sqrt(), outputs.sum(1))


def _read_sets(outputs: Any, targets: Any, losses: Tensor, loss: Loss) -> Predictions:
    logits, targets = _paired(outputs, targets)
    if not ((targets >= 0) & (targets <= 1)).all():
        raise ExgradError(
            "The targets are not all 0 or 1, as task='multilabel' needs. Pass one column per class."
        )
    in_favour = logits.where(targets > 0.5, -logits)
    return Predictions(targets > 0.5, logits, in_favour.amin(1), in_favour.sum(1), logits.shape[1])


def _read_tokens(outputs: Any, targets: Any, losses: Tensor, loss: Loss) -> Predictions:
    """Keeps each position's margin in place of its logits, which a vocabulary would make too many."""
    # Only the loss knows which label a position predicts, and which it ignores. From level logits, it
    # pulls up that label's alone.
    level = torch.zeros_like(_token_logits(outputs), requires_grad=True)
    pull, labels = torch.autograd.grad(loss(level, targets).sum(), level)[0].min(2)
    real = pull < 0
    given = outputs.gather(2, labels[..., None])[..., 0].where(real, 0)
    best = outputs.detach().topk(2).indices
    rivals = best[..., 0].where(best[..., 0] != labels, best[..., 1])
    margins = (given - outputs.gather(2, rivals[..., None])[..., 0]).where(real, 0)
    worst = margins.where(real, torch.inf).amin(1)
    return Predictions(labels.where(real, UNLABELLED), margins, worst, given.sum(1), outputs.shape[2], rivals)


def _read_losses(outputs: Any, targets: Any, losses: Tensor, loss: Loss) -> Predictions:
    return Predictions(torch.zeros_like(losses, dtype=torch.int64), losses[:, None], -losses, losses)


def _squared_errors(outputs: Any, targets: Any) -> Tensor:
    return F.mse_loss(*_paired(outputs, targets), reduction="none").mean(1)


def _set_losses(outputs: Any, targets: Any) -> Tensor:
    return F.binary_cross_entropy_with_logits(*_paired(outputs, targets), reduction="none").mean(1)


def _token_losses(outputs: Any, targets: Any) -> Tensor:
    if _token_logits(outputs).shape[:2] != getattr(targets, "shape", None):
        raise ExgradError(f"The targets are {describe(targets)}, not one class per position. Pass loss=.")
    each = F.cross_entropy(outputs.transpose(1, 2), targets.long(), reduction="none")
    return each.sum(1) / torch.count_nonzero(targets != UNLABELLED, 1).clamp_min(1)


def _token_logits(outputs: Any) -> Tensor:
    if not (isinstance(outputs, Tensor) and outputs.ndim == 3 and outputs.shape[2] > 1):
        raise ExgradError(
            f"The model returned {describe(outputs)}, but task='tokens' needs logits of shape "
            "(N, positions, classes). Wrap it in a module that returns just those."
        )
    return outputs


def _paired(outputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
    """Both as `(N, width)`, so that `(N,)` is never broadcast against `(N, 1)`."""
    tensors = isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.ndim and targets.ndim
    if not (tensors and len(outputs) == len(targets) and outputs.numel() == targets.numel()):
        raise ExgradError(
            f"The model returned {describe(outputs)} and the targets are {describe(targets)}, but this task "
            "needs one target per output. Reshape them, or pass task='loss'."
        )
    wide = working_dtype(outputs.dtype)
    return outputs.reshape(len(outputs), -1).to(wide), targets.reshape(len(outputs), -1).to(wide)


TASKS = {
    "classification": _read_classes,
    "regression": _read_values,
    "multilabel": _read_sets,
    "tokens": _read_tokens,
    "loss": _read_losses,
}
# The other tasks have cross-entropy.
DEFAULT_LOSSES = {"regression": _squared_errors, "multilabel": _set_losses, "tokens": _token_losses}
