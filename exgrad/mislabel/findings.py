"""All that is known of the labels after a run."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from exgrad.mislabel.label_sets import join_labels
from exgrad.mislabel.votes import Votes


@dataclass
class Findings:
    """Arrays have one entry per labelled example. `neighbours` holds positions in them.

    `labels` and `suggested` hold class numbers (for tokens, at the signal `position`), floats for regression, a
    boolean per class for multilabel, and zeros for any other loss.
    """

    classes: list[str]
    rows: NDArray[Any]  # the numbers under which the user knows the examples
    labels: NDArray[Any]
    suggested: NDArray[Any]
    scores: NDArray[Any]
    flagged: NDArray[Any]
    signals: pd.DataFrame
    margins: NDArray[Any]
    neighbours: NDArray[Any]
    noise_rate: float | None  # a lower bound; None if the model has memorised the data
    seed: int
    model: str
    task: str = "classification"
    notes: list[str] = field(default_factory=list)
    duplicates: NDArray[Any] | None = None  # None if they were not looked for
    # The "columns" and the "words" that speak against an example's label, the strongest first.
    against: dict[int, dict[str, list[str]]] = field(default_factory=dict)
    source: str | None = None
    unlabelled_rows: list[int] = field(default_factory=list)
    paths: list[str] | None = None
    splits: list[str] | None = None
    lines: NDArray[Any] | None = None
    fingerprints: NDArray[Any] | None = None
    input_columns: list[str] | None = None  # those behind the fingerprints, if Python was given a table
    targets: list[str] | None = None  # as one text per example, for tokens and for any other loss
    tags: NDArray[Any] | None = None  # for tokens: the class at every position, or a negative number
    number_style: dict[str, Any] | None = None
    apply_command: str | None = None
    held_out_accuracy: float | None = None
    held_out_r2: float | None = None
    held_out_rows: int | None = None
    votes: Votes | None = None  # of several annotators, whose consensus `labels` then are
    annotators: pd.DataFrame | None = None

    @property
    def ranking(self) -> NDArray[Any]:
        return np.argsort(-self.scores, kind="stable")

    def label_text(self, example: int) -> str:
        return self._text(self.labels[example])

    def suggested_text(self, example: int) -> str:
        return self._text(self.suggested[example])

    def _text(self, label: Any) -> str:
        if self.task == "regression":
            return ";".join(str(number).removesuffix(".0") for number in np.ravel(label))
        if self.task == "multilabel":
            return join_labels([self.classes[place] for place in np.flatnonzero(label)])
        return self.classes[label] if self.classes and label >= 0 else ""

    def duplicate_groups(self) -> list[NDArray[Any]]:
        if self.duplicates is None or self.duplicates.max() < 0:
            return []
        members = np.flatnonzero(self.duplicates >= 0)
        groups = self.duplicates[members]
        return np.split(members[groups.argsort(kind="stable")], np.bincount(groups).cumsum()[:-1])

    def conflicts(self) -> list[NDArray[Any]]:
        """The groups of duplicates whose labels differ."""
        return [g for g in self.duplicate_groups() if (self.labels[g] != self.labels[g[0]]).any()]

    def across_splits(self) -> list[NDArray[Any]]:
        """The groups of duplicates that lie in more than one split."""
        splits = self.splits
        return [g for g in self.duplicate_groups() if len({splits[e] for e in g}) > 1] if splits else []


def some(items: list[Any], limit: int = 8) -> str:
    """A list for a message, cut short if it is long."""
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(repr(item[:60] if isinstance(item, str) else item) for item in items[:limit]) + rest
