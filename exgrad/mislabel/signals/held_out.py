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
    losses = torch.stack(
        [F.cross_entropy(scale * logits[some] + shares.log(), labels[some]) for scale in scales]
    )
    return logits.mul_(scales[losses.argmin()])


def neighbour_votes(labels: Tensor, neighbours: Tensor) -> Tensor:
    """The share of each class among a row's neighbours."""
    votes = torch.zeros(len(labels), int(labels.max()) + 1)
    return votes.scatter_add_(1, labels[neighbours], torch.ones(neighbours.shape)).div_(neighbours.shape[1])


def boosted_values(
    features: NDArray[Any], values: NDArray[Any], weights: NDArray[Any], seed: int
) -> NDArray[Any]:
    """Five-fold predictions of gradient boosting, which follows the steps in a table better than a network."""
    predicted = np.empty(len(values))
    for seen, unseen in KFold(5, shuffle=True, random_state=seed).split(values):
        seen = np.random.default_rng(seed).permutation(seen)[:_TREE_ROWS]
        model = HistGradientBoostingRegressor(
            max_iter=150,
            max_leaf_nodes=16,
            min_samples_leaf=10,
            max_features=0.5,
            early_stopping=False,
            random_state=seed,
        )
        predicted[unseen] = model.fit(features[seen], values[seen], weights[seen]).predict(features[unseen])
    return predicted


def usual_errors(features: NDArray[Any], errors: NDArray[Any], seed: int) -> NDArray[Any]:
    """How far off the predictions are on rows like each: prices scatter more where they are high."""
    forest = ExtraTreesRegressor(
        40,
        min_samples_leaf=15,
        max_features=0.5,
        bootstrap=True,
        max_samples=min(len(errors), _TREE_ROWS),
        oob_score=True,
        random_state=seed,
    )
    # Capped and under a root, wrong labels count for little.
    cap = 6 * (np.median(errors) or errors.mean() or 1)
    roots = forest.fit(features, np.sqrt(errors.clip(cap / 1000, cap))).oob_prediction_
    return np.asarray(1.48 * roots**2)  # the standard deviation, if the errors are normal


def calibrated_marks(moved: Tensor, marks: Tensor, *, given_the_others: bool) -> Tensor:
    """A logit per class of multi-label data, from `influence` and, if asked, from the row's other labels."""
    moved, ones = moved / moved.std(0).clamp_min(1e-12), marks.to(moved)
    classes = ones.shape[1]
    common = ones.sum(0).argsort(descending=True, stable=True)[: _CONDITIONS if given_the_others else 0]
    not_itself = common[:, None] != torch.arange(classes)
    alone = (ones.sum(1, keepdim=True) == ones) * given_the_others  # most data has no row without a label
    others = ones[:, common] - ones[:, common].mean(0)
    some = _sample(len(marks))
    with torch.enable_grad():
        weights = [
            moved.new_zeros(shape, requires_grad=True) for shape in (classes, classes, 1, not_itself.shape)
        ]
        slope, offset, if_alone, links = weights
        base = ones.mean(0).logit(1e-4)

        def logits(rows: Tensor | slice) -> Tensor:
            return (
                (1 + slope) * moved[rows]
                + base
                + offset
                + if_alone * alone[rows]
                + others[rows] @ (links * not_itself)
            )

        def objective() -> Tensor:
            optimizer.zero_grad()
            own = logits(some)
            fit = -(_SLIP + (1 - 2 * _SLIP) * own.where(marks[some], -own).sigmoid()).log().sum()
            loss = (fit + 0.1 * sum(weight.square().sum() for weight in weights)) / len(some)
            loss.backward()
            return loss

        optimizer = torch.optim.LBFGS(weights, max_iter=60, history_size=10, line_search_fn="strong_wolfe")
        optimizer.step(objective)
    return logits(slice(None)).detach()


def _sample(size: int) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))[:_CALIBRATION_ROWS]
