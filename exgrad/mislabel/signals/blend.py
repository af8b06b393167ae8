"""The detector's verdict: the tracked run's, weighed together with held-out opinions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from exgrad.mislabel.signals import held_out, verdicts
from exgrad.mislabel.signals.history import History, z_score
from exgrad.mislabel.signals.noise import anchored_rate, estimate_noise, true_class_evidence
from exgrad.mislabel.signals.tasks import split_off_label
from exgrad.mislabel.signals.values import Grain, judge_values
from exgrad.mislabel.signals.verdicts import Verdict, highest, odds_against, odds_against_each, share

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


def blend(task: str, evidence: Evidence, history: History) -> Verdict:
    """No label counts as outvoted, since the run ended before the network could memorise."""
    weigh = {"classification": _classes, "regression": _values, "multilabel": _sets}[task]
    return weigh(evidence, history, verdicts.JUDGES[task](history))


def class_scores(signals: dict[str, Tensor], weights: dict[str, float], network_weight: float) -> Tensor:
    """The second opinions rank all rows, and rows that a better network rejects move to the top."""
    opinions = torch.stack([weight * z_score(signals[name]) for name, weight in weights.items()]).sum(0)
    return z_score(opinions) + network_weight * ((signals["noise_odds"] - signals["aum"]) / 4 - 2).sigmoid()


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
    likeliest = true_class_evidence(logits, labels, noise)
    flagged, suggested = verdicts.flag_classes(scores, likeliest, labels, noise)
    return Verdict(labels, suggested, scores, flagged, signals, verdict.margins, noise=noise)


def _values(evidence: Evidence, history: History, verdict: Verdict) -> Verdict:
    theirs = [] if evidence.predictions is None else [evidence.predictions]
    columns = torch.column_stack([verdict.labels, verdict.suggested, *theirs]).double().numpy()
    assert evidence.grain is not None
    found = judge_values(evidence.features, columns, evidence.grain, evidence.seed)
    predicted, residuals, scores = map(torch.from_numpy, found[:3])
    signals = verdict.signals | {"held_out_residual": residuals}
    return Verdict(
        verdict.labels, predicted, z_score(scores), highest(scores, found.wrong), signals, verdict.margins
    )


def _sets(evidence: Evidence, history: History, verdict: Verdict) -> Verdict:
    labels, network, theirs = history.labels, history.trusted_logits, evidence.predictions
    moved = held_out.influence(2 * evidence.features, labels.float(), evidence.features.shape[1])
    plain = held_out.calibrated_marks(moved, labels, given_the_others=False)
    linked = odds_against_each(held_out.calibrated_marks(moved, labels, given_the_others=True), labels)
    by_shares = F.softplus(odds_against_each(labels.float().mean(0).logit(1e-4), labels))

    def gain(logits: Tensor) -> Tensor:
        """How much better than the classes' shares the logits explain each row's labels."""
        return (by_shares - F.softplus(odds_against_each(logits, labels))).sum(1)

    # Either one label has slipped, which the others help to see, or the whole set belongs to another row.
    odds = torch.logaddexp(linked.logsumexp(1), math.log(labels.shape[1]) - gain(plain))
    signals = verdict.signals | {"held_out_odds": odds}
    scores, each = (signals["noise_odds"] + odds) / 2, (odds_against_each(network, labels) + linked) / 2
    if theirs is not None:
        signals["your_odds"] = odds_against_each(theirs, labels).logsumexp(1)
        weight = _between(float(gain(theirs).median() / gain(plain).median().clamp_min(0.01)), 0, 4)
        scores = (scores + weight * signals["your_odds"]) / (1 + weight)
        each = (each + weight * odds_against_each(theirs, labels)) / (1 + weight)
    flagged = highest(scores, int((each.amax(1) > verdicts.SURE).sum()))
    return Verdict(
        labels, verdicts.mend_sets(labels, each, flagged), scores, flagged, signals, verdict.margins
    )


def _skill(logits: Tensor, labels: Tensor) -> float:
    """The accuracy beyond that of the same predictions in another order."""
    predicted = logits.argmax(1)
    return share(predicted == labels) - float((labels.bincount() / len(labels))[predicted].mean())


def _between(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
