"""A scikit-learn estimator that finds wrong labels without a training loop of the user's."""

from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from exgrad.data import Group, Ranks
from exgrad.mislabel.audit import CHECKPOINTS, audit
from exgrad.mislabel.examples import as_examples
from exgrad.mislabel.labels import as_labels
from exgrad.mislabel.report import MAX_SUSPECTS, shown_examples, write_report
from exgrad.mislabel.tracker import require_count


class MislabelDetector(BaseEstimator):  # type: ignore[misc]
    """Chooses and trains a small model on `(X, y)`, and judges every label as `Tracker` does.

    `X` is a DataFrame (numbers, categories, dates, text, missing values), an array of numbers or of
    pictures, a sparse matrix or a list of texts. `encoder` names a Hugging Face or timm model to embed
    texts or pictures with. A run that is given `state_file` saves itself there at each checkpoint, and
    continues from it. With `group`, all ranks pass the same data and share the work.

    After `fit`: `scores_` (higher is more suspect), `flagged_`, `suggested_labels_`, `signals_`,
    `noise_rate_`, `held_out_accuracy_`, `classes_` and `notes_`.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> y[7] = 2
    >>> detector = MislabelDetector(random_state=0).fit(X, y)
    >>> int(detector.scores_.argmax()), int(detector.suggested_labels_[7])
    (7, 0)
    """

    def __init__(
        self,
        random_state: Any = None,
        *,
        checkpoints: int = CHECKPOINTS,
        encoder: str | None = None,
        device: str = "cpu",
        state_file: str | PathLike[str] | None = None,
        progress: bool = False,
        group: Group = None,
    ) -> None:
        self.random_state = random_state
        self.checkpoints = checkpoints
        self.encoder = encoder
        self.device = device
        self.state_file = state_file
        self.progress = progress
        self.group = group

    def fit(self, X: Any, y: Any) -> Self:
        ranks = Ranks(self.group)
        with ranks.together():
            labels = as_labels(y)
            examples = as_examples(X, labels.codes)
            seed = ranks.gather_objects(self._seed())[0]
        findings = audit(
            examples,
            labels,
            seed=seed,
            checkpoints=self.checkpoints,
            encoder=self.encoder,
            device=self.device,
            state_file=None if self.state_file is None else Path(self.state_file),
            progress=self.progress,
            group=self.group,
        )
        self.classes_ = labels.classes
        self.scores_ = findings.scores
        self.flagged_ = findings.flagged
        self.suggested_labels_ = labels.classes[findings.suggested]
        self.signals_ = findings.signals
        self.noise_rate_ = findings.noise_rate
        self.held_out_accuracy_ = findings.held_out_accuracy
        self.notes_ = findings.notes
        self.n_features_in_ = X.shape[1] if len(getattr(X, "shape", ())) > 1 else np.size(next(iter(X)))
        self.__dict__.pop("feature_names_in_", None)
        if isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns):
            self.feature_names_in_ = X.columns.to_numpy(object)
        self._findings = findings
        self._cards = {row: examples.card(row) for row in shown_examples(findings, MAX_SUSPECTS)}
        return self

    def write_report(self, folder: str | PathLike[str]) -> Path:
        """Write report.html, summary.json and scores.csv into `folder`, and return the report's path."""
        check_is_fitted(self)
        ranks = Ranks(self.group)
        with ranks.together():
            if ranks.rank == 0:
                write_report(Path(folder), self._findings, self._cards, MAX_SUSPECTS)
        return Path(folder) / "report.html"

    def _seed(self) -> int:
        if self.random_state is None or isinstance(self.random_state, np.random.Generator):
            return int(np.random.default_rng(self.random_state).integers(2**31))
        if isinstance(self.random_state, np.random.RandomState):
            return int(self.random_state.randint(2**31))
        require_count("random_state", self.random_state, least=0)
        return int(self.random_state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags
