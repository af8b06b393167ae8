"""The detector's verdict: the tracked run's, weighed together with held-out opinions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from exgrad.mislabel.signals import held_out
from exgrad.mislabel.signals.history import History, z_score
from exgrad.mislabel.signals.noise import anchored_rate, estimate_noise, true_class_evidence
from exgrad.mislabel.signals.tasks import split_off_label
from exgrad.mislabel.signals.values import Grain, judge_values
from exgrad.mislabel.signals.verdicts import (
    SURE,
    Verdict,
    flag_classes,
    mend_sets,
    odds_against,
    share,
)

_NEIGHBOURS = 0.3  # the least weight of each signal from the neighbours, beside 1 for the held-out odds
_ABOUT_EQUAL = 0.025  # in accuracy
_DIRECTION = 0.7  # how much the estimated direction of the noise counts in the held-out odds
_NETWORK = 12.0  # the weight of a network that is `_CLEAR_LEAD` more accurate than the linear model
_CLEAR_LEAD = 0.1


class Evidence(NamedTuple):
    """What the detector has beside the tracked run."""

    features: Tensor  # with every column at its own weight, since a rule's columns would be favoured
    neighbours: Tensor  # among those
    accuracy: float  # the network's, on held-out rows
    predictions: Tensor | None  # the user's, as `Targets.read_predictions` gives them
    seed: int
    grain: Grain | None = None  # of a regression's labels


def blend(task: str, evidence: Evidence, history: History, verdict: Verdict) -> Verdict:
    blended = {"classification": _classes, "regression": _values, "multilabel": _sets}[task](
        evidence, history, verdict
    )
    return blended._replace(outvoted=0.0)  # the run ended before the network could memorise


def class_scores(signals: dict[str, Tensor], weights: dict[str, float], network_weight: float) -> Tensor:
    """The second opinions rank all rows, and rows that a better network rejects move to the top."""
    opinions = z_score(
        torch.stack([weight * z_score(signals[name]) for name, weight in weights.items()]).sum(0)
    )
    return opinions + network_weight * ((signals["noise_odds"] - signals["aum"]) / 4 - 2).sigmoid()


def _classes(evidence: Evidence, history: History, verdict: Verdict) -> Verdict:
    labels, logits, noise = history.labels, history.trusted_logits, history.noise()
    level = held_out.influence_logits(evidence.features, labels)
    shares = labels.bincount() / len(labels)
    linear = level + shares.log()
    # With the classes taken as more nearly equal in size, it shows which of them has absorbed rows of others.
    transitions = estimate_noise(level + shares.log() / 2, labels, history.neighbours).transitions
    absorbed = transitions.T.log().to(level)[labels]
    direction = odds_against(absorbed.add_(level), labels) - odds_against(level, labels)
    votes = held_out.neighbour_votes(labels, evidence.neighbours)
    own_votes, other_votes = split_off_label(votes / shares.sqrt(), labels)
    signals = verdict.signals | {
        "held_out_odds": odds_against(linear, labels) + _DIRECTION * direction,
        "neighbour_vote": (other_votes.amax(1) - own_votes).double(),
    }
    # Where the classes are not linear, as in most tables, the neighbours know more than the linear model.
    accuracy = share(linear.argmax(1) == labels)
    lead, local_lead = evidence.accuracy - accuracy, share(votes.argmax(1) == labels) - accuracy
    weights = {
        "held_out_odds": 1.0,
        "neighbour_vote": _NEIGHBOURS + (1 + _between(local_lead / _ABOUT_EQUAL, -1, 1)) / 2,
        "neighbour_cosine": -_NEIGHBOURS,
    }
    scores = class_scores(signals, weights, _NETWORK * _between(lead / _CLEAR_LEAD, 0, 1))
    noise = noise._replace(rate=min(noise.rate, anchored_rate(linear, labels)))

    if (theirs := evidence.predictions) is not None:
        signals["your_odds"] = odds_against(theirs, labels)
        # Wrong labels lower a good model's skill too, so half of ours earns them an equal say.
        ratio = _skill(theirs, labels) / max(_skill(linear, labels) + max(lead, 0), 0.02)
        weight = _between(3 * ratio - 0.5, 0, 1) * _between(ratio, 1, 4)
        scores = z_score(scores) + weight * z_score(signals["your_odds"])
        if ratio > 1:
            logits, noise = theirs.to(logits), estimate_noise(theirs, labels, history.neighbours)
        else:
            logits = logits + weight * theirs.to(logits)
    flagged, suggested = flag_classes(scores, true_class_evidence(logits, labels, noise), labels, noise)
    unlearned = tuple(noise.unlearned.nonzero()[:, 0].tolist())
    return verdict._replace(
        scores=scores,
        flagged=flagged,
        suggested=suggested,
        rate=noise.rate,
        signals=signals,
        unlearned=unlearned,
    )


def _values(evidence: Evidence, history: History, verdict: Verdict) -> Verdict:
    labels, network = (values[:, 0].double().numpy() for values in (history.labels, history.trusted_logits))
    theirs = (history.labels[:, :0] if evidence.predictions is None else evidence.predictions).numpy()
    assert evidence.grain is not None
    found = judge_values(evidence.features, labels, network, theirs, evidence.grain, evidence.seed)
    scores = torch.from_numpy(found.scores)
    flagged = _top(scores, found.wrong)
    return verdict._replace(
        suggested=torch.from_numpy(found.predicted),
        scores=z_score(scores),
        flagged=flagged,
        rate=share(flagged),
        signals=verdict.signals | {"held_out_residual": torch.from_numpy(found.residuals)},
    )


def _sets(evidence: Evidence, history: History, verdict: Verdict) -> Verdict:
    labels, network, theirs = history.labels, history.trusted_logits, evidence.predictions
    moved = held_out.influence(2 * evidence.features, labels.float(), evidence.features.shape[1])
    plain, linked = (
        held_out.calibrated_marks(moved, labels, given_the_others=both) for both in (False, True)
    )

    def against(logits: Tensor) -> Tensor:
        return logits.where(~labels, -logits).double()

    def gain(logits: Tensor) -> Tensor:
        """How much better than the classes' shares the logits explain each row's labels."""
        return (F.softplus(against(labels.float().mean(0).logit(1e-4))) - F.softplus(against(logits))).sum(1)

    # Either one label has slipped, which the others help to see, or the whole set belongs to another row.
    odds = torch.logaddexp(against(linked).logsumexp(1), math.log(labels.shape[1]) - gain(plain))
    signals = verdict.signals | {"held_out_odds": odds}
    scores, each = (signals["noise_odds"] + odds) / 2, (against(network) + against(linked)) / 2
    if theirs is not None:
        signals["your_odds"] = against(theirs).logsumexp(1)
        weight = _between(float(gain(theirs).median() / gain(plain).median().clamp_min(0.01)), 0, 4)
        scores = (scores + weight * signals["your_odds"]) / (1 + weight)
        each = (each + weight * against(theirs)) / (1 + weight)
    flagged = _top(scores, int((each.amax(1) > SURE).sum()))
    return verdict._replace(
        suggested=mend_sets(labels, each, flagged),
        scores=scores,
        flagged=flagged,
        rate=share(flagged),
        signals=signals,
    )


def _skill(logits: Tensor, labels: Tensor) -> float:
    """The accuracy beyond that of the same predictions in another order."""
    predicted = logits.argmax(1)
    return share(predicted == labels) - float((labels.bincount() / len(labels))[predicted].mean())


def _top(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(descending=True, stable=True).argsort() < count


def _between(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
