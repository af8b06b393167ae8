"""How many labels are wrong, and which class turns into which."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_PRIOR_ROWS_PER_CLASS = 5
_TYPICAL_ROWS = 100  # per class, but between a fifth and a half of it
_ANCHORS = 30  # per class, at least
_LEARNED_SHARE = 0.05
_SHARPENING = 1.5  # logits averaged over a run are less sure of themselves than they could be


class Noise(NamedTuple):
    rate: float
    transitions: Tensor  # [true, given]: the chance that a member of one class is labelled as another
    unlearned: Tensor  # per class: the model hardly ever predicts it, and so cannot judge its labels


def estimate_noise(logits: Tensor, labels: Tensor, neighbours: Tensor) -> Noise:
    """Read the noise off the typical members of each predicted class, whose true class is not in doubt.

    Only an example's neighbours decide whether it is typical. Its own confidence would favour the examples
    with the right label, since the model was trained on that label.
    """
    size, classes = logits.shape
    predicted = logits.argmax(1)
    unlearned = _unlearned(predicted, labels, neighbours, classes)
    predicted = torch.where(unlearned[labels], labels, predicted)

    support = sum((votes[neighbours] == predicted[:, None]).sum(1) for votes in (predicted, labels))
    sizes = torch.bincount(predicted, minlength=classes)
    counts = torch.zeros(classes, classes, dtype=torch.float64)
    for true, rows in enumerate(predicted.argsort(stable=True).split(sizes.tolist())):
        if len(rows):
            depth = torch.as_tensor(support)[rows].double()
            share = min(max(_TYPICAL_ROWS / len(rows), 0.2), 0.5)
            typical = rows[depth >= depth.quantile(1 - share)]
            counts[true] = torch.bincount(labels[typical], minlength=classes)
    rate = float(sizes.double() @ (1 - counts.diagonal() / counts.sum(1).clamp_min(1))) / size
    disputed = float((predicted != labels).double().mean())
    rate = min(rate, disputed)
    sampling_error = math.sqrt(disputed * (1 - disputed) * max(0, 1 / float(counts.sum()) - 1 / size))

    # A few counts say little, so they lean towards noise that is spread evenly.
    spread = min(rate + 1 / size, 1 - 1 / classes)
    prior = torch.full_like(counts, spread / (classes - 1)).fill_diagonal_(1 - spread)
    counts += _PRIOR_ROWS_PER_CLASS * classes * prior
    # If typical rows are disputed about as often as the rest, no dispute is due to a hard example, and
    # all rows give the rate more precisely than some of them.
    rate = disputed if disputed - rate <= 3 * sampling_error else rate
    return Noise(rate, counts / counts.sum(1, keepdim=True), unlearned)


def anchored_rate(logits: Tensor, labels: Tensor) -> float:
    """About the most noise that held-out `logits` leave room for: that among their surest rows of each class.

    Where classes overlap, even the typical members of a predicted class belong to others.
    """
    sureness, predicted = logits.log_softmax(1).max(1)
    rate, variance = 0.0, 0.0
    for label in predicted.unique():
        rows = (predicted == label).nonzero()[:, 0]
        count = min(len(rows), max(_ANCHORS, len(rows) // 5))
        wrong = float((labels[rows[sureness[rows].topk(count).indices]] != label).sum())
        weight, smoothed = len(rows) / len(labels), (wrong + 0.5) / (count + 1)
        rate += weight * wrong / count
        variance += weight**2 * smoothed * (1 - smoothed) / count
    return rate + 1.5 * math.sqrt(variance)


def _unlearned(predicted: Tensor, labels: Tensor, neighbours: Tensor, classes: int) -> Tensor:
    """Classes that the model hardly ever predicts, although they seem to be real.

    A label that is scattered through other classes is what noise looks like, unless the model tells no
    two classes apart. One whose rows gather in places of their own is a class that the model has missed.
    """
    pairs = torch.bincount(predicted * classes + labels, minlength=classes**2).view(classes, classes)
    missed = pairs.diagonal() < _LEARNED_SHARE * pairs.sum(0)
    if (~missed & (pairs.sum(0) > 0)).sum() < 2:
        return missed
    by_chance = neighbours.shape[1] * (pairs.square() / pairs.sum(1, keepdim=True).clamp_min(1)).sum(0)
    alike = torch.bincount(labels, (labels[neighbours] == labels[:, None]).sum(1), minlength=classes)
    return missed & (alike > 2 * by_chance + 1)


def true_class_evidence(logits: Tensor, labels: Tensor, noise: Noise) -> Tensor:
    """Log-probabilities of the true class, up to a constant, given both the input and the label."""
    return _SHARPENING * logits + noise.transitions.T.log().to(logits.dtype)[labels]
