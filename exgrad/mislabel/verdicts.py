"""From a history to a verdict on every label, in each task."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from exgrad.mislabel.findings import Findings, some
from exgrad.mislabel.history import History, z_score
from exgrad.mislabel.noise import true_class_evidence
from exgrad.mislabel.tasks import UNLABELLED, Task, split_off_label

Opinions = Mapping[str, Tensor]  # held-out predictions from outside the tracked run

_COSINE_WEIGHT = 0.5
_STANDS_OUT = 4.0  # robust standard deviations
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


def judge(
    history: History, task: Task, classes: list[str], opinions: Opinions, *, seed: int, model: str
) -> Findings:
    verdict = _JUDGES[task.name](history, opinions)
    trusted, notes = int(history.trusted), []
    fitted = float((verdict.margins[:, -1] > 0).double().mean())
    memorised = (
        fitted >= _FITTED and verdict.rate <= _HARDLY_ANY and verdict.outvoted > 2 * verdict.rate + 0.02
    )
    if memorised:
        notes.append(
            f"The model has memorised the data: it fits {fitted:.1%} of the labels, wrong ones included, so it "
            "cannot tell how many are wrong. Record from the first epoch on, or check a sample by hand."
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
        margins=verdict.margins.numpy(),
        neighbours=history.neighbours.numpy(),
        noise_rate=None if memorised else verdict.rate,
        seed=seed,
        model=model,
        notes=notes,
    )


def _classification(history: History, opinions: Opinions) -> Verdict:
    labels, trusted, noise = history.labels, int(history.trusted), history.noise()
    evidence = true_class_evidence(history.trusted_logits, labels, noise)
    given, others = split_off_label(evidence, labels)
    odds = (others.logsumexp(1) - given).double()
    scores = (
        z_score(odds)
        - z_score(history.margins[:, :trusted].double().mean(1))
        - _COSINE_WEIGHT * z_score(history.cosines[:, :trusted].double().mean(1))
    )
    ranking = scores.argsort(descending=True, stable=True)
    flagged = torch.zeros_like(labels, dtype=torch.bool)
    flagged[ranking[~noise.unlearned[labels[ranking]]][: round(noise.rate * len(labels))]] = True
    around = labels[history.neighbours]
    return Verdict(
        labels,
        torch.where(flagged, others.argmax(1), evidence.argmax(1)),
        scores,
        flagged,
        noise.rate,
        {"noise_odds": odds, **history.signals()},
        history.margins,
        _share(around.mode(1).values != labels),
        tuple(noise.unlearned.nonzero()[:, 0].tolist()),
    )


def _regression(history: History, opinions: Opinions) -> Verdict:
    labels, predicted = history.labels.double(), history.trusted_logits.double()
    errors = (labels - predicted).square().mean(1).sqrt()
    scale = _robust_scale(errors)
    scores = errors / scale
    flagged = scores > _STANDS_OUT
    apart = (labels - labels[history.neighbours].median(1).values).square().mean(1).sqrt()
    return Verdict(
        history.labels.squeeze(1),
        predicted.to(history.labels).squeeze(1),
        scores,
        flagged,
        _share(flagged),
        {"residual": scores, **history.signals()},
        history.margins + _STANDS_OUT * scale,
        _share(apart > _STANDS_OUT * _robust_scale(apart)),
    )


def _multilabel(history: History, opinions: Opinions) -> Verdict:
    labels, logits = history.labels, history.trusted_logits.double()
    odds = -logits.where(labels, -logits)
    wrong = odds > 2
    votes = F.embedding_bag(history.neighbours, labels.double(), mode="mean")
    scores = odds.logsumexp(1)
    return Verdict(
        labels,
        labels ^ wrong,
        scores,
        wrong.any(1),
        _share(wrong.any(1)),
        {"noise_odds": scores, **history.signals()},
        history.margins,
        _share(((votes - labels.double()).abs() > 0.75).any(1)),
    )


def _tokens(history: History, opinions: Opinions) -> Verdict:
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
        _share(flagged),
        {"position": positions[:, 0], **history.signals()},
        history.margins,
        # Sequences have no votes to compare. A model that fitted them all at the outset has shown nothing.
        float(_share(history.margins[:, 0] > 0) >= _FITTED),
    )


def _any_loss(history: History, opinions: Opinions) -> Verdict:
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
        _share(flagged),
        {"loss": losses, **signals},
        history.margins,
        0.0,
    )


def _share(rows: Tensor) -> float:
    return float(rows.double().mean())


def _robust_scale(deviations: Tensor) -> float:
    """The standard deviation, if they are normal."""
    sizes = deviations.abs()
    return float(1.4826 * sizes.median()) or float(sizes.mean()) or 1.0


def _robust_z(values: Tensor) -> Tensor:
    deviations = values - values.median()
    return deviations / _robust_scale(deviations)


_JUDGES = {
    "classification": _classification,
    "regression": _regression,
    "multilabel": _multilabel,
    "tokens": _tokens,
    "loss": _any_loss,
}
