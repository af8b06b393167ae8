"""From a history to a verdict on every label, in each task."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from exgrad.mislabel.findings import some
from exgrad.mislabel.signals.history import History, z_score
from exgrad.mislabel.signals.noise import Noise, true_class_evidence
from exgrad.mislabel.signals.tasks import UNLABELLED, split_off_label

_COSINE_WEIGHT = 0.5
_STANDS_OUT = 4.0  # robust standard deviations
SURE = 2.0  # the log-odds against one of a row's several labels at which it is flagged
_FITTED = 0.97
_HARDLY_ANY = 0.025


class Verdict(NamedTuple):
    labels: Tensor
    suggested: Tensor
    scores: Tensor
    flagged: Tensor
    signals: dict[str, Tensor]
    margins: Tensor
    outvoted: float = 0.0  # the share of labels that the neighbours alone contradict
    noise: Noise | None = None  # only for classes

    @property
    def rate(self) -> float | None:
        """The share of wrong labels, or None if the model has memorised the data."""
        rate = self.noise.rate if self.noise else share(self.flagged)
        fits_all = share(self.margins[:, -1] > 0) >= _FITTED and rate <= _HARDLY_ANY
        return None if fits_all and self.outvoted > 2 * rate + 0.02 else rate


def caveats(history: History, verdict: Verdict, classes: list[str]) -> list[str]:
    notes = []
    if verdict.rate is None:
        notes.append(
            f"The model has memorised the data: it fits {share(verdict.margins[:, -1] > 0):.1%} of the labels, wrong "
            "ones included, so it cannot tell how many are wrong. Record from the first epoch on, or audit a sample."
        )
    if verdict.noise and verdict.noise.unlearned.any():
        names = some([classes[label] for label in verdict.noise.unlearned.nonzero()])
        notes.append(
            f"The model hardly ever predicts {names}, so it cannot judge rows with such a label: they are "
            "scored but not flagged. The class may be too small, a misspelling, or not told by the features."
        )
    if history.trusted < len(history):
        notes.append(
            f"After checkpoint {history.trusted} of {len(history)} the model agreed less with the neighbours' "
            "labels, a sign of learning labels by heart. The score leaves the later checkpoints out."
        )
    if verdict.signals["loss_vog"].isnan().any():
        notes.append("No gradient reaches a float input or a token embedding, so vog and loss_vog are empty.")
    return notes


def _classification(history: History) -> Verdict:
    labels, noise = history.labels, history.noise()
    evidence = true_class_evidence(history.trusted_logits, labels, noise)
    odds = odds_against(evidence, labels)
    aum = history.margins[:, : history.trusted].double().mean(1)
    cosine = history.cosines[:, : history.trusted].double().mean(1)
    scores = z_score(odds) - z_score(aum) - _COSINE_WEIGHT * z_score(cosine)
    flagged, suggested = flag_classes(scores, evidence, labels, noise)
    signals = {"noise_odds": odds, **history.signals()}
    outvoted = share(labels[history.neighbours].mode(1).values != labels)
    return Verdict(labels, suggested, scores, flagged, signals, history.margins, outvoted, noise)


def odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    given, others = split_off_label(logits, labels)
    return (others.logsumexp(1) - given).double()


def flag_classes(scores: Tensor, evidence: Tensor, labels: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
    """The highest scores, as many as labels are estimated to be wrong, and a suggestion for every row."""
    judged = ~noise.unlearned[labels]
    flagged = highest(scores.where(judged, -torch.inf), round(noise.rate * len(labels))) & judged
    return flagged, torch.where(flagged, split_off_label(evidence, labels)[1].argmax(1), evidence.argmax(1))


def _regression(history: History) -> Verdict:
    labels = history.labels.double()
    errors = (labels - history.trusted_logits).square().mean(1).sqrt()
    scores = errors / robust_scale(errors)
    signals = {"residual": scores, **history.signals()}
    margins = history.margins + _STANDS_OUT * robust_scale(errors)
    apart = (labels - labels[history.neighbours].median(1).values).square().mean(1).sqrt()
    outvoted = share(apart > _STANDS_OUT * robust_scale(apart))
    given, predicted = history.labels.squeeze(1), history.trusted_logits.squeeze(1)
    return Verdict(given, predicted, scores, scores > _STANDS_OUT, signals, margins, outvoted)


def _multilabel(history: History) -> Verdict:
    labels = history.labels
    odds = odds_against_each(history.trusted_logits, labels)
    scores = odds.logsumexp(1)
    suggested = mend_sets(labels, odds, scores > SURE)
    signals = {"noise_odds": scores, **history.signals()}
    votes = F.embedding_bag(history.neighbours, labels.double(), mode="mean")
    outvoted = share(((votes - labels.double()).abs() > 0.75).any(1))
    return Verdict(labels, suggested, scores, scores > SURE, signals, history.margins, outvoted)


def odds_against_each(logits: Tensor, marks: Tensor) -> Tensor:
    return logits.where(~marks, -logits).double()


def mend_sets(labels: Tensor, odds: Tensor, flagged: Tensor) -> Tensor:
    """Turn each label that has the odds against it, and in a flagged row at least the worst."""
    return labels ^ ((odds > 0) | (flagged[:, None] & (odds == odds.amax(1, keepdim=True))))


def _tokens(history: History) -> Verdict:
    assert history.rivals is not None
    margins = history.trusted_logits.double()
    worst, positions = margins.where(history.labels != UNLABELLED, margins.max()).min(1, keepdim=True)
    labels, rivals = (values.gather(1, positions)[:, 0] for values in (history.labels, history.rivals))
    scores = -worst[:, 0]
    # A language model is at a loss somewhere in every text, so a wrong label must also stand out.
    flagged = (scores > 0) & (_robust_z(scores) > _STANDS_OUT / 2)
    suggested = rivals.where((scores > 0) & (labels != UNLABELLED), labels)
    signals = {"position": positions[:, 0], **history.signals()}
    # Sequences have no votes to compare. A model that fitted them all at the outset has shown nothing.
    outvoted = float(share(history.margins[:, 0] > 0) >= _FITTED)
    return Verdict(labels, suggested, scores, flagged, signals, history.margins, outvoted)


def _any_loss(history: History) -> Verdict:
    signals = history.signals()
    losses = -signals.pop("aum")
    del signals["vog"]
    scores = _robust_z((losses - losses.min()).sqrt())  # the root undoes the skew of squared errors
    signals = {"loss": losses, **signals}
    return Verdict(history.labels, history.labels, scores, scores > _STANDS_OUT, signals, history.margins)


def share(rows: Tensor) -> float:
    return int(rows.sum()) / len(rows)


def highest(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(descending=True, stable=True).argsort() < count


def robust_scale(deviations: Any) -> float:
    """The standard deviation, if they are normal."""
    sizes = torch.as_tensor(deviations).abs()
    return float(1.4826 * sizes.median()) or float(sizes.mean()) or 1.0


def _robust_z(values: Tensor) -> Tensor:
    deviations = values - values.median()
    return deviations / robust_scale(deviations)


JUDGES = {
    "classification": _classification,
    "regression": _regression,
    "multilabel": _multilabel,
    "tokens": _tokens,
    "loss": _any_loss,
}
