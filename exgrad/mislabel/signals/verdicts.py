"""From a history to a verdict on every label, in each task."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from exgrad.mislabel.findings import Findings, some
from exgrad.mislabel.signals.history import History, z_score
from exgrad.mislabel.signals.noise import Noise, true_class_evidence
from exgrad.mislabel.signals.tasks import UNLABELLED, Task, split_off_label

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
    rate: float
    signals: dict[str, Tensor]
    margins: Tensor
    outvoted: float  # the share of labels that the neighbours alone contradict
    unlearned: tuple[int, ...] = ()


Revision = Callable[[History, Verdict], Verdict]


def judge(
    history: History, task: Task, classes: list[str], revise: Revision | None, *, seed: int, model: str
) -> Findings:
    verdict = _JUDGES[task.name](history)
    verdict = revise(history, verdict) if revise else verdict
    trusted, notes = int(history.trusted), []
    fitted = float((verdict.margins[:, -1] > 0).double().mean())
    memorised = (
        fitted >= _FITTED and verdict.rate <= _HARDLY_ANY and verdict.outvoted > 2 * verdict.rate + 0.02
    )
    if memorised:
        notes.append(
            f"The model has memorised the data: it fits {fitted:.1%} of the labels, wrong ones included, so it "
            "cannot tell how many are wrong. Record from the first epoch on, or audit a sample."
        )
    if verdict.unlearned:
        names = some([classes[label] for label in verdict.unlearned])
        notes.append(
            f"The model hardly ever predicts {names}, so it cannot judge rows with such a label: they are "
            "scored but not flagged. The class may be too small, a misspelling, or not told by the features."
        )
    if trusted < len(history):
        notes.append(
            f"After checkpoint {trusted} of {len(history)} the model agreed less with the neighbours' "
            "labels, a sign of learning labels by heart. The score leaves the later checkpoints out."
        )
    if verdict.signals["loss_vog"].isnan().any():
        notes.append("No gradient reaches a float input or a token embedding, so vog and loss_vog are empty.")
    return Findings(
        task=task.name,
        classes=classes,
        rows=np.arange(len(history.labels)),
        labels=verdict.labels.numpy().copy(),
        suggested=verdict.suggested.numpy().copy(),
        scores=verdict.scores.double().numpy(),
        flagged=verdict.flagged.numpy(),
        signals=pd.DataFrame({name: values.numpy() for name, values in verdict.signals.items()}),
        positions=verdict.signals["position"].numpy() if "position" in verdict.signals else None,
        tags=history.labels.numpy() if task.name == "tokens" else None,
        margins=verdict.margins.numpy(),
        neighbours=history.neighbours.numpy(),
        noise_rate=None if memorised else verdict.rate,
        seed=seed,
        model=model,
        notes=notes,
    )


def _classification(history: History) -> Verdict:
    labels, trusted, noise = history.labels, int(history.trusted), history.noise()
    evidence = true_class_evidence(history.trusted_logits, labels, noise)
    odds = odds_against(evidence, labels)
    scores = (
        z_score(odds)
        - z_score(history.margins[:, :trusted].double().mean(1))
        - _COSINE_WEIGHT * z_score(history.cosines[:, :trusted].double().mean(1))
    )
    flagged, suggested = flag_classes(scores, evidence, labels, noise)
    around = labels[history.neighbours]
    return Verdict(
        labels,
        suggested,
        scores,
        flagged,
        noise.rate,
        {"noise_odds": odds, **history.signals()},
        history.margins,
        share(around.mode(1).values != labels),
        tuple(noise.unlearned.nonzero()[:, 0].tolist()),
    )


def odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    given, others = split_off_label(logits, labels)
    return (others.logsumexp(1) - given).double()


def flag_classes(scores: Tensor, evidence: Tensor, labels: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
    """The highest scores, as many as labels are estimated to be wrong, and a suggestion for every row."""
    ranking = scores.argsort(descending=True, stable=True)
    flagged = torch.zeros_like(labels, dtype=torch.bool)
    flagged[ranking[~noise.unlearned[labels[ranking]]][: round(noise.rate * len(labels))]] = True
    return flagged, torch.where(flagged, split_off_label(evidence, labels)[1].argmax(1), evidence.argmax(1))


def _regression(history: History) -> Verdict:
    labels, predicted = history.labels.double(), history.trusted_logits.double()
    errors = (labels - predicted).square().mean(1).sqrt()
    scale = robust_scale(errors)
    scores = errors / scale
    flagged = scores > _STANDS_OUT
    apart = (labels - labels[history.neighbours].median(1).values).square().mean(1).sqrt()
    return Verdict(
        history.labels.squeeze(1),
        predicted.to(history.labels).squeeze(1),
        scores,
        flagged,
        share(flagged),
        {"residual": scores, **history.signals()},
        history.margins + _STANDS_OUT * scale,
        share(apart > _STANDS_OUT * robust_scale(apart)),
    )


def _multilabel(history: History) -> Verdict:
    labels, logits = history.labels, history.trusted_logits.double()
    odds = -logits.where(labels, -logits)
    votes = F.embedding_bag(history.neighbours, labels.double(), mode="mean")
    scores = odds.logsumexp(1)
    flagged = scores > SURE
    return Verdict(
        labels,
        mend_sets(labels, odds, flagged),
        scores,
        flagged,
        share(flagged),
        {"noise_odds": scores, **history.signals()},
        history.margins,
        share(((votes - labels.double()).abs() > 0.75).any(1)),
    )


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
    return Verdict(
        labels,
        rivals.where((scores > 0) & (labels != UNLABELLED), labels),
        scores,
        flagged,
        share(flagged),
        {"position": positions[:, 0], **history.signals()},
        history.margins,
        # Sequences have no votes to compare. A model that fitted them all at the outset has shown nothing.
        float(share(history.margins[:, 0] > 0) >= _FITTED),
    )


def _any_loss(history: History) -> Verdict:
    signals = history.signals()
    losses = -signals.pop("aum")
    del signals["vog"]
    scores = _robust_z((losses - losses.min()).sqrt())  # the root undoes the skew of squared errors
    flagged = scores > _STANDS_OUT
    return Verdict(
        history.labels,
        history.labels,
        scores,
        flagged,
        share(flagged),
        {"loss": losses, **signals},
        history.margins,
        0.0,
    )


def share(rows: Tensor) -> float:
    return int(rows.sum()) / len(rows)


def robust_scale(deviations: Tensor) -> float:
    """The standard deviation, if they are normal."""
    sizes = deviations.abs()
    return float(1.4826 * sizes.median()) or float(sizes.mean()) or 1.0


def _robust_z(values: Tensor) -> Tensor:
    deviations = values - values.median()
    return deviations / robust_scale(deviations)


_JUDGES = {
    "classification": _classification,
    "regression": _regression,
    "multilabel": _multilabel,
    "tokens": _tokens,
    "loss": _any_loss,
}
