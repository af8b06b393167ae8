"""Choosing the model and how long to train it, by short runs that are judged on held-out rows."""

import math
from collections import ChainMap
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


class Recipe(NamedTuple):
    design: Design
    epochs: int
    column_weights: Tensor
    accuracy: float  # of whole sets for multilabel, and R² for regression
    held_out_rows: int
    majority_share: float  # the accuracy of always naming the commonest label


class _Result(NamedTuple):
    loss: float
    epoch: int
    accuracy: float


def steps_per_epoch(rows: int) -> int:
    return math.ceil(rows / batch_size(rows))


def choose_recipe(
    features: Tensor, labels: Tensor, weigh_columns: bool, seed: int, ranks: Ranks, progress: bool
) -> Recipe:
    """Race the designs against each other. The ranks take them in turn."""
    classes = int(labels.max()) + 1 if labels.ndim == 1 else labels.shape[1]
    designs = _REGRESSION_DESIGNS if labels.is_floating_point() else DESIGNS
    rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    rows = rows[: max(_MAX_ROWS, 100 * classes)].to(features.device)
    parts = rows.tensor_split(5)
    # Few held-out rows would choose by luck, so small data is split in more than one way.
    parts = parts[: min(_MAX_FOLDS, math.ceil(_ENOUGH_HELD_OUT / len(parts[0])))]
    trials: dict[Design, list[tuple[Learner, Tensor]]] = {
        one: [] for one in designs[ranks.rank :: ranks.size]
    }
    all_weights = []
    for held_out in parts:
        seen = rows[~torch.isin(rows, held_out)]
        weights = (
            _column_weights(features, labels, seen, seed) if weigh_columns else torch.ones_like(features[0])
        )
        all_weights.append(weights)
        training, unseen = features[seen] * weights, features[held_out] * weights
        for design, folds in trials.items():
            folds.append((Learner(design, training, labels[seen], classes, seed), unseen))
    best = dict.fromkeys(designs, _Result(math.inf, 0, 0.0))
    racing, steps = list(designs), steps_per_epoch(len(rows) - len(parts[0]))
    # Each epoch ends on a low rate, so that the model is judged at rest.
    pace = [min(1.0, 2 * (1 - step / steps)) for step in range(steps)]
    given = labels[torch.cat(parts)]
    with progress_bar("Choosing a model", MAX_EPOCHS, enabled=progress) as advance:
        for epoch in range(1, MAX_EPOCHS + 1):
            mine = {}
            for design in trials.keys() & racing:
                for learner, _ in trials[design]:
                    learner.train(pace)
                logits = torch.cat([learner.model(unseen).detach() for learner, unseen in trials[design]])
                mine[design] = _judge(logits, given, epoch)
            for design, result in ChainMap(*ranks.gather_objects(mine)).items():
                best[design] = min(best[design], result)
            racing.sort(key=best.__getitem__)
            racing = [d for d in racing[: _SURVIVORS.get(epoch)] if epoch - best[d].epoch < _PATIENCE]
            advance()

    winner = min(designs, key=best.__getitem__)
    kinds, counts = labels.cpu().unique(dim=0, return_counts=True)
    majority = share((given.cpu() == kinds[counts.argmax()]).reshape(len(given), -1).all(1))
    weights = torch.stack(all_weights).mean(0).cpu()
    epochs = max(_MIN_EPOCHS, best[winner].epoch)
    return Recipe(winner, epochs, weights, best[winner].accuracy, len(given), majority)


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


def _column_weights(features: Tensor, labels: Tensor, rows: Tensor, seed: int) -> Tensor:
    """Shrink the columns that say little about the class: they blur distances and invite memorising."""
    features, labels = features[rows[:_MAX_TREE_ROWS]], labels[rows[:_MAX_TREE_ROWS]]
    trees, tried = (ExtraTreesClassifier, "sqrt") if labels.ndim == 1 else (ExtraTreesRegressor, 0.3)
    forest = trees(60, min_samples_leaf=max(2, len(labels) // 500), max_features=tried, random_state=seed)
    importance = forest.fit(features.cpu().numpy(), labels.squeeze(-1).cpu().numpy()).feature_importances_
    weights = torch.from_numpy(importance + 0.02 / len(importance)).sqrt().to(features)
    return weights / (features * weights).square().mean().sqrt().clamp_min(1e-6)
