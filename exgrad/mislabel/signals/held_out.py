"""Second opinions on each row, from simple models that have not seen its label.

A trained network learns a labelling rule, errors and all. These models can only follow what many features
say together, which is more often the true class.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.model_selection import KFold
from torch import Tensor
from torch.nn import functional as F

VOTERS = 30
_CALIBRATION_ROWS = 5_000
_TREE_ROWS = 10_000
_TREE_COLUMNS = 64
_BOOSTING = {"max_iter": 150, "max_leaf_nodes": 16, "min_samples_leaf": 10, "max_features": 0.5}
_FOREST = {"n_estimators": 40, "max_features": 0.5, "bootstrap": True, "oob_score": True}
_CONDITIONS = 100  # the commonest classes, of which a row's other labels count
_SLIP = 0.003  # the chance of a wrong label that a fit allows for


def influence(features: Tensor, targets: Tensor, broad: int) -> Tensor:
    """How the other rows' gradients, after one damped Newton step of a linear model, move each row's outputs.

    Row j's gradient is (mean target − its target) ⊗ x_j, so its influence on row i is a multiple of
    x_iᵀ (XᵀX / N + damping)⁻¹ x_j. The sum over j ≠ i has a closed form. The damping grows fast past the
    `broad` leading principal directions, where a rule's few words or columns would lie.
    """
    size = len(features)
    variances, directions = torch.linalg.eigh((features.T @ features).double() / size)
    variances = variances.clamp_min(1e-9)
    damping = 1 + variances[max(0, len(variances) - 1 - broad)] ** 2 / variances
    whitened = features @ (directions / (size * (variances + damping)).sqrt()).to(features)
    centred = targets - targets.mean(0)
    leverage = whitened.square().sum(1, keepdim=True)
    moved: Tensor = (whitened @ (whitened.T @ centred)).sub_(centred.mul_(leverage)).div_(1 - leverage)
    return moved


def influence_logits(features: Tensor, labels: Tensor) -> Tensor:
    """Logits as if all classes were equally common. With the log of their shares added, they are calibrated."""
    targets = F.one_hot(labels).to(features)
    shares = targets.mean(0)
    logits = influence(features, targets, 3 * len(shares) + 10).div_(shares.sqrt())
    some = _sample(len(labels))
    scales = torch.logspace(-1, 1.2, 23) / logits.std().clamp_min(1e-12)
    losses = [F.cross_entropy(scale * logits[some] + shares.log(), labels[some]) for scale in scales]
    return logits.mul_(scales[torch.stack(losses).argmin()])


def neighbour_votes(labels: Tensor, neighbours: Tensor) -> Tensor:
    """The share of each class among a row's neighbours."""
    votes = torch.zeros(len(labels), int(labels.max()) + 1)
    return votes.scatter_add_(1, labels[neighbours], torch.ones(neighbours.shape)).div_(neighbours.shape[1])


def values(
    features: Tensor, targets: NDArray[Any], weights: NDArray[Any] | None, seed: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The predictions `(N, 2)` of a linear model and of trees, and the columns that the trees were given.

    With `weights` the trees are boosted, and otherwise a forest, which is rougher and much faster.
    """
    column = torch.from_numpy(targets - targets.mean()).float()[:, None]
    linear = influence(5 * (features - features.mean(0)), column, features.shape[1])[:, 0].numpy()
    telling = (features.T @ column)[:, 0].abs().argsort(descending=True)[:_TREE_COLUMNS]
    columns = features[:, telling.sort().values].numpy()
    if weights is None:
        trees = forest_values(columns, targets, seed, leaf=4)
    else:
        trees = _boosted_values(columns, targets, weights, seed)
    return np.column_stack([linear + targets.mean(), trees]), columns


def _boosted_values(
    features: NDArray[Any], values: NDArray[Any], weights: NDArray[Any], seed: int
) -> NDArray[Any]:
    """Five-fold predictions of gradient boosting, which follows the steps in a table better than a network."""
    predicted = np.empty(len(values))
    for seen, unseen in KFold(5, shuffle=True, random_state=seed).split(values):
        seen = np.random.default_rng(seed).permutation(seen)[:_TREE_ROWS]
        model = HistGradientBoostingRegressor(**_BOOSTING, early_stopping=False, random_state=seed)
        predicted[unseen] = model.fit(features[seen], values[seen], weights[seen]).predict(features[unseen])
    return predicted


def forest_values(features: NDArray[Any], values: NDArray[Any], seed: int, leaf: int = 15) -> NDArray[Any]:
    """The mean value of rows like each, by the trees of a forest that have not seen it."""
    rows = min(len(values), _TREE_ROWS)
    forest = ExtraTreesRegressor(**_FOREST, min_samples_leaf=leaf, max_samples=rows, random_state=seed)
    return np.asarray(forest.fit(features, values).oob_prediction_)


def calibrated_marks(moved: Tensor, marks: Tensor, *, given_the_others: bool) -> Tensor:
    """A logit per class of multi-label data, from `influence` and, if asked, from the row's other labels."""
    moved, ones = moved / moved.std(0).clamp_min(1e-12), marks.to(moved)
    classes = ones.shape[1]
    common = ones.sum(0).argsort(descending=True, stable=True)[: _CONDITIONS if given_the_others else 0]
    not_itself = common[:, None] != torch.arange(classes)
    alone = (ones.sum(1, keepdim=True) == ones) * given_the_others  # most data has no row without a label
    others = ones[:, common] - ones[:, common].mean(0)
    some = _sample(len(marks))
    base = ones.mean(0).logit(1e-4)
    weights = [moved.new_zeros(size, requires_grad=True) for size in (classes, classes, 1, not_itself.shape)]
    slope, offset, if_alone, links = weights

    def logits(rows: Tensor | slice) -> Tensor:
        by_features = (1 + slope) * moved[rows] + base + offset
        return by_features + if_alone * alone[rows] + others[rows] @ (links * not_itself)

    def objective() -> Tensor:
        optimizer.zero_grad()
        own = logits(some)
        fit = -(_SLIP + (1 - 2 * _SLIP) * own.where(marks[some], -own).sigmoid()).log().sum()
        loss = (fit + 0.1 * sum(weight.square().sum() for weight in weights)) / len(some)
        loss.backward()
        return loss

    optimizer = torch.optim.LBFGS(weights, max_iter=60, history_size=10, line_search_fn="strong_wolfe")
    optimizer.step(objective)  # which turns gradients on for it
    return logits(slice(None)).detach()


def _sample(size: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))[:_CALIBRATION_ROWS]
