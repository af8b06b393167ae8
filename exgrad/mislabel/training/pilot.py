"""Choosing the model and how long to train it, by short runs that are judged on held-out rows."""

import math
from typing import NamedTuple

import torch
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from torch import Tensor

from exgrad.data import Ranks, progress_bar
from exgrad.mislabel.signals.verdicts import share
from exgrad.mislabel.training.learner import Design, Learner, batch_size, robust_losses

DESIGNS = (Design(2, 0.5), Design(2, 1.25), Design(2, 0.15), Design(0, 0.5))
_REGRESSION_DESIGNS = (Design(2, 0.15), Design(2, 0.5), Design(2, 0.0), Design(0, 0.0))
MAX_EPOCHS = 40
_MIN_EPOCHS = 5
_PATIENCE = 4
_SURVIVORS = {4: 3, 7: 2, 12: 1}  # after so many epochs, only so many designs go on
_MAX_ROWS = 25_000
_ENOUGH_HELD_OUT = 350
_MAX_FOLDS = 3
_MAX_TREE_ROWS = 5_000


class Plan(NamedTuple):
    design: Design
    epochs: int
    column_weights: Tensor
    accuracy: float  # of whole sets for multilabel, and R² for regression
    held_out_rows: int
    majority_share: float  # the accuracy of always naming the commonest label


class _Fold(NamedTuple):
    training: tuple[Tensor, Tensor]
    trial: tuple[Tensor, Tensor]
    column_weights: Tensor


class _Result(NamedTuple):
    loss: float
    epoch: int
    accuracy: float


def steps_per_epoch(rows: int) -> int:
    return math.ceil(rows / batch_size(rows))


def make_plan(
    features: Tensor, labels: Tensor, *, weigh_columns: bool, seed: int, ranks: Ranks, progress: bool
) -> Plan:
    """Race the designs against each other. The ranks take them in turn."""
    classes = int(labels.max()) + 1 if labels.ndim == 1 else labels.shape[1]
    designs = _REGRESSION_DESIGNS if labels.is_floating_point() else DESIGNS
    rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    rows = rows[: max(_MAX_ROWS, 100 * classes)].to(features.device)
    parts = rows.tensor_split(5)
    # Few held-out rows would choose by luck, so small data is split in more than one way.
    folds = [
        _fold(features, labels, rows[~torch.isin(rows, held_out)], held_out, weigh_columns, seed)
        for held_out in parts[: min(_MAX_FOLDS, math.ceil(_ENOUGH_HELD_OUT / len(parts[0])))]
    ]
    learners = {
        design: [Learner(design, *fold.training, classes, seed) for fold in folds]
        for design in designs[ranks.rank :: ranks.size]
    }
    best = dict.fromkeys(designs, _Result(math.inf, 0, 0.0))
    racing, steps = list(designs), steps_per_epoch(len(rows) - len(parts[0]))
    # Each epoch ends on a low rate, so that the model is judged at rest.
    pace = [min(1.0, 2 * (1 - step / steps)) for step in range(steps)]
    given = torch.cat([fold.trial[1] for fold in folds])
    with progress_bar("Choosing a model", MAX_EPOCHS, enabled=progress) as advance:
        for epoch in range(1, MAX_EPOCHS + 1):
            mine = {}
            for design in (design for design in racing if design in learners):
                logits = []
                for learner, fold in zip(learners[design], folds, strict=True):
                    learner.train(pace)
                    logits.append(learner.model(fold.trial[0]).detach())
                mine[design] = _judge(torch.cat(logits), given, epoch)
            for design, result in (item for part in ranks.gather_objects(mine) for item in part.items()):
                best[design] = min(best[design], result)
            racing.sort(key=best.__getitem__)
            racing = [d for d in racing[: _SURVIVORS.get(epoch)] if epoch - best[d].epoch < _PATIENCE]
            advance()

    winner = min(designs, key=best.__getitem__)
    kinds, counts = labels.cpu().unique(dim=0, return_counts=True)
    majority = share((given.cpu() == kinds[counts.argmax()]).reshape(len(given), -1).all(1))
    weights = torch.stack([fold.column_weights for fold in folds]).mean(0).cpu()
    epochs = max(_MIN_EPOCHS, best[winner].epoch)
    return Plan(winner, epochs, weights, best[winner].accuracy, len(given), majority)


def _fold(
    features: Tensor, labels: Tensor, seen: Tensor, held_out: Tensor, weigh_columns: bool, seed: int
) -> _Fold:
    weights = features.new_ones(features.shape[1])
    if weigh_columns:
        weights = _column_weights(features[seen[:_MAX_TREE_ROWS]], labels[seen[:_MAX_TREE_ROWS]], seed)
    return _Fold(
        (features[seen] * weights, labels[seen]), (features[held_out] * weights, labels[held_out]), weights
    )


def _judge(logits: Tensor, labels: Tensor, epoch: int) -> _Result:
    if labels.is_floating_point():
        explained = 1 - (logits - labels).square().mean() / labels.var(correction=0).clamp_min(1e-12)
        return _Result(float(robust_losses(logits, labels).mean()), epoch, float(explained))
    if labels.dtype == torch.bool:
        loss = -(0.005 + 0.99 * logits.where(labels, -logits).sigmoid()).log().mean()
        return _Result(float(loss), epoch, share(((logits > 0) == labels).all(1)))
    # The loss under the best sharpening and share of random labels, since neither changes a ranking.
    chances = torch.stack([(scale * logits).softmax(1).gather(1, labels[:, None]) for scale in (1, 1.5, 2.5)])
    shares = logits.new_tensor([0.01, 0.1, 0.3])
    losses = -((1 - shares) * chances + shares / logits.shape[1]).log().mean(1)
    return _Result(float(losses.min()), epoch, share(logits.argmax(1) == labels))


def _column_weights(features: Tensor, labels: Tensor, seed: int) -> Tensor:
    """Shrink the columns that say little about the class: they blur distances and invite memorising."""
    leaf = max(2, len(labels) // 500)
    forest = (ExtraTreesClassifier if labels.ndim == 1 else ExtraTreesRegressor)(
        60, min_samples_leaf=leaf, random_state=seed
    )
    forest.set_params(max_features="sqrt" if labels.ndim == 1 else 0.3)
    importance = torch.from_numpy(
        forest.fit(features.cpu().numpy(), labels.squeeze(-1).cpu().numpy()).feature_importances_
    )
    weights = (importance + 0.02 / len(importance)).sqrt().to(features)
    return weights / (features * weights).square().mean().sqrt().clamp_min(1e-6)
