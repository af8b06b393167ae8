"""What a label is in each task, and how a model's outputs bear it out."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from exgrad.checks import working_dtype
from exgrad.data import Loss
from exgrad.errors import ExgradError

UNLABELLED = -100


class Reading(NamedTuple):
    """A batch, with one row per example."""

    labels: Tensor
    logits: Tensor  # `(N, width)`: what is averaged over the checkpoints
    support: Tensor  # `(N,)`: the output whose input gradient VoG follows
    rivals: Tensor | None = None  # for tokens: the likeliest other class at each position


class Task(ABC):
    name: str
    default_loss: Loss | None = None  # None stands for cross-entropy

    @abstractmethod
    def read(self, outputs: Any, targets: Any, losses: Tensor, loss: Loss) -> Reading: ...

    @abstractmethod
    def margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        """`(N,)`, lower where the label fits worse."""

    def agreement(self, logits: Tensor, labels: Tensor, neighbours: Tensor) -> tuple[float, float]:
        """How well the predictions agree with the neighbours' labels: in all, and beyond chance."""
        return 0.0, 0.0

    def classes(self, outputs: Any) -> int:
        return 0


class Classification(Task):
    name = "classification"

    def read(self, outputs: Any, targets: Any, losses: Tensor, loss: Loss) -> Reading:
        logits = self._logits(outputs, len(losses))
        labels = self._labels(targets, logits)
        return Reading(labels, logits, logits.gather(1, labels[:, None])[:, 0])

    def margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        given, others = split_off_label(logits, labels)
        return given - others.amax(1)

    def agreement(self, logits: Tensor, labels: Tensor, neighbours: Tensor) -> tuple[float, float]:
        predicted, around = logits.argmax(1, keepdim=True), labels[neighbours]
        shares = around.flatten().bincount(minlength=logits.shape[1]).double() / around.numel()
        agreement = float((around == predicted).double().mean())
        return agreement, agreement - float(shares[predicted].mean())

    def classes(self, outputs: Any) -> int:
        return int(self._logits(outputs, len(outputs)).shape[1])

    @staticmethod
    def _logits(outputs: Any, count: int) -> Tensor:
        if isinstance(outputs, Tensor) and outputs.shape in ((count,), (count, 1)):
            half = outputs.reshape(count) / 2  # one logit for two classes
            return torch.stack([-half, half], 1)
        if isinstance(outputs, Tensor) and outputs.ndim == 2 and len(outputs) == count:
            return outputs
        raise ExgradError(
            f"The model returned {_describe(outputs)}, but labels are judged by logits of shape ({count}, classes). "
            "Wrap it in a module that returns just those, or pass task='tokens' or task='loss'."
        )

    @staticmethod
    def _labels(targets: Any, logits: Tensor) -> Tensor:
        count, classes = logits.shape
        if (
            isinstance(targets, Tensor)
            and targets.shape == logits.shape
            and (targets.sum(1) - 1).abs().max() < 0.02
        ):
            return targets.byte().argmax(1) if targets.dtype == torch.bool else targets.argmax(1)
        if isinstance(targets, Tensor) and targets.shape in ((count,), (count, 1)):
            labels = targets.reshape(count).long()
            if ((labels == targets.reshape(count)) & (labels >= 0) & (labels < classes)).all():
                return labels
        raise ExgradError(
            f"The targets are not one class from 0 to {classes - 1} per example, so there is no label to judge. "
            "Track a classifier on its labelled examples only, or pass task='regression', 'multilabel' or 'loss'."
        )


class Regression(Task):
    name = "regression"

    @staticmethod
    def default_loss(outputs: Any, targets: Any) -> Tensor:
        return F.mse_loss(*_paired(outputs, targets, "regression"), reduction="none").mean(1)

    def read(self, outputs: Any, targets: Any, losses: Tensor, loss: Loss) -> Reading:
        outputs, targets = _paired(outputs, targets, self.name)
        return Reading(targets, outputs, outputs.sum(1))

    def margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        return -(logits - labels).square().mean(1).sqrt()

    def agreement(self, logits: Tensor, labels: Tensor, neighbours: Tensor) -> tuple[float, float]:
        return _correlation(logits, labels, neighbours)


class Multilabel(Task):
    name = "multilabel"

    @staticmethod
    def default_loss(outputs: Any, targets: Any) -> Tensor:
        return F.binary_cross_entropy_with_logits(
            *_paired(outputs, targets, "multilabel"), reduction="none"
        ).mean(1)

    def read(self, outputs: Any, targets: Any, losses: Tensor, loss: Loss) -> Reading:
        logits, targets = _paired(outputs, targets, self.name)
        if not ((targets >= 0) & (targets <= 1)).all():
            raise ExgradError(
                "The targets are not all 0 or 1, as task='multilabel' needs. Pass one column per class."
            )
        return Reading(targets > 0.5, logits, logits.where(targets > 0.5, -logits).sum(1))

    def margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.where(labels, -logits).amin(1)

    def agreement(self, logits: Tensor, labels: Tensor, neighbours: Tensor) -> tuple[float, float]:
        return _correlation(logits.sigmoid(), labels.to(logits.dtype), neighbours)

    def classes(self, outputs: Any) -> int:
        return int(outputs[0].numel())


class Tokens(Task):
    """Keeps each position's margin in place of its logits, which a vocabulary would make too many."""

    name = "tokens"

    @staticmethod
    def default_loss(outputs: Any, targets: Any) -> Tensor:
        _require_token_logits(outputs)
        if not (isinstance(targets, Tensor) and targets.shape == outputs.shape[:2]):
            raise ExgradError(
                f"The targets are {_describe(targets)}, not one class per position. Pass loss=."
            )
        each = F.cross_entropy(outputs.transpose(1, 2), targets.long(), reduction="none")
        return each.sum(1) / (targets != UNLABELLED).sum(1).clamp_min(1)

    def read(self, outputs: Any, targets: Any, losses: Tensor, loss: Loss) -> Reading:
        _require_token_logits(outputs)
        # Only the loss knows which label a position predicts, and which it ignores. From level logits, it
        # pulls up that label's alone.
        level = torch.zeros_like(outputs, requires_grad=True)
        pull, labels = torch.autograd.grad(loss(level, targets).sum(), level)[0].min(2)
        given = outputs.gather(2, labels[..., None])[..., 0]
        values, places = outputs.detach().topk(2)
        runner_up = (places[..., :1] == labels[..., None]).long()
        margins = given.detach() - values.gather(2, runner_up)[..., 0]
        real = pull < 0
        rivals = places.gather(2, runner_up)[..., 0]
        return Reading(
            labels.where(real, UNLABELLED), margins.where(real, 0), given.where(real, 0).sum(1), rivals
        )

    def margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        # A sequence without a label has nothing wrong with it.
        return logits.where(labels != UNLABELLED, logits.max()).amin(1)

    def classes(self, outputs: Any) -> int:
        return int(outputs.shape[2])


class AnyLoss(Task):
    name = "loss"

    def read(self, outputs: Any, targets: Any, losses: Tensor, loss: Loss) -> Reading:
        return Reading(torch.zeros_like(losses, dtype=torch.int64), losses[:, None], losses)

    def margins(self, logits: Tensor, labels: Tensor) -> Tensor:
        return -logits[:, 0]


TASKS = {task.name: task for task in (Classification(), Regression(), Multilabel(), Tokens(), AnyLoss())}


def split_off_label(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The given label's entry of each row, and the rows with that entry at minus infinity."""
    return logits.gather(1, labels[:, None])[:, 0], logits.scatter(1, labels[:, None], -torch.inf)


def _require_token_logits(outputs: Any) -> None:
    if not (isinstance(outputs, Tensor) and outputs.ndim == 3 and outputs.shape[2] > 1):
        raise ExgradError(
            f"The model returned {_describe(outputs)}, but task='tokens' needs logits of shape "
            "(N, positions, classes). Wrap it in a module that returns just those."
        )


def _paired(outputs: Any, targets: Any, task: str) -> tuple[Tensor, Tensor]:
    """Both as `(N, width)`, so that `(N,)` is never broadcast against `(N, 1)`."""
    tensors = isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.ndim and targets.ndim
    if not (tensors and len(outputs) == len(targets) and outputs.numel() == targets.numel()):
        raise ExgradError(
            f"The model returned {_describe(outputs)} and the targets are {_describe(targets)}, but task={task!r} "
            "needs one target per output. Reshape them, or pass task='loss'."
        )
    wide = working_dtype(outputs.dtype)
    return outputs.reshape(len(outputs), -1).to(wide), targets.reshape(len(outputs), -1).to(wide)


def _correlation(predicted: Tensor, labels: Tensor, neighbours: Tensor) -> tuple[float, float]:
    around = F.embedding_bag(neighbours, labels, mode="mean")
    centred = [(values - values.mean(0)).double().flatten() for values in (predicted, around)]
    correlation = float(F.cosine_similarity(centred[0], centred[1], dim=0, eps=1e-30))
    return correlation, correlation


def _describe(value: Any) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
