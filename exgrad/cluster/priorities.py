"""From what training last saw of each example to the next epoch's batches."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exgrad.cluster.strata import Floats, Integers, bounded_rates

_POWER = 1.5  # of the gradient's norm
# A usual example lies about this far from fitted, in logits. One that lies `_FAR` times as far is suspect.
_USUAL_DISTANCE, _FAR = 0.75, 2.5
_CLEAN_SHARE = 0.04  # clean data has up to so many suspects, and gains from training on them


class Observations(NamedTuple):
    """For each example. The norm is NaN for one that has not been seen."""

    losses: Floats
    norms: Floats  # of the loss's gradient by the outputs
    clusters: Integers  # that gradient's lowest and highest entry: a class, and the one it is confused with
    epochs: Integers  # when it was seen


def probabilities(
    seen: Observations, epoch: int, count: int, least: float, doubts_labels: bool
) -> tuple[Floats, Floats]:
    """Each example's chance to be among the epoch's `count`, and how far its label is trusted, from 0 to 1."""
    known = np.isfinite(seen.norms) & np.isfinite(seen.losses)
    trust, priorities = np.ones(len(known)), np.ones(len(known))
    if known.any():
        norms = seen.norms[known]
        trust[known] = _trust(seen.losses[known], norms) if doubts_labels else 1
        # The longer ago an example was found easy, the less that says.
        found = (
            (norms / (norms.max() or 1)) ** _POWER * (epoch - seen.epochs[known]).clip(min=1) * trust[known]
        )
        priorities *= 100 * found.max()
        priorities[known] = found
    # However few the hard examples are, a suspect's chance stays near that under uniform sampling.
    most = np.maximum(trust, count / len(trust))
    return bounded_rates(priorities, least, 1.001 * count, halvings=18, most=most), trust


def correction_behind(chances: Floats, weights: NDArray[np.float32]) -> float:
    """The exponent of an epoch's weights, for a state that does not name it. A suspect's weight is smaller."""
    rare = chances <= chances.mean()
    return round(float((np.log(weights[rare]) / -np.log(chances[rare])).max()), 5)


def _trust(losses: Floats, norms: Floats) -> Floats:
    """Low for a label that the model contradicts with confidence, if there are more such than clean data has.

    Loss over slope is how far the outputs would have to move to fit. A wrong label's is far larger than a hard one's,
    while their gradients are equally long.
    """
    sloped = norms > 1e-5 * norms.max()  # elsewhere both are mostly rounding
    distances = np.divide(losses - losses.min(), norms, out=np.zeros(len(norms)), where=sloped)
    usual = max(_USUAL_DISTANCE, float(np.median(distances[sloped])) if sloped.any() else 0)
    excess = np.maximum(distances / (_FAR * usual), 1)
    share = max(float((excess > 1.2).mean()), _CLEAN_SHARE)
    trust: Floats = np.maximum(excess**-6, (_CLEAN_SHARE / share) ** 4)
    return trust


def draw_epoch(
    seen: Observations, chances: Floats, batches: int, size: int, generator: np.random.Generator
) -> Integers:
    """Distinct rows, batch after batch. Each cluster has its fair share of the epoch, and of every batch."""
    order = generator.permutation(len(chances))
    order = order[np.argsort((seen.clusters + chances / 2)[order])]  # by cluster, and within it by chance
    cumulative, count = chances[order].cumsum(), batches * size
    places = cumulative.searchsorted((generator.random() + np.arange(count)) * (cumulative[-1] / count))
    strata = order[places.clip(max=len(order) - 1)].reshape(size, batches)
    rows: Integers = generator.permuted(strata, axis=1)[generator.permutation(size)].T.flatten()
    return rows
