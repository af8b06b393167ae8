"""A scikit-learn estimator that finds wrong labels without a training loop of the user's."""

from collections.abc import Callable
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from exgrad.checks import require_count
from exgrad.data import Group, Ranks
from exgrad.errors import ExgradError
from exgrad.mislabel import fingerprints
from exgrad.mislabel.features.duplicates import duplicate_notes
from exgrad.mislabel.features.examples import as_examples
from exgrad.mislabel.findings import Findings
from exgrad.mislabel.labels import Labels, as_labels, as_vote_table
from exgrad.mislabel.report.writing import MAX_SUSPECTS, make_cards, write_report
from exgrad.mislabel.review import Reviewable
from exgrad.mislabel.run import CHECKPOINTS, examine
from exgrad.mislabel.tracker import MAX_SEED


class MislabelDetector(Reviewable, BaseEstimator):  # type: ignore[misc]
    """Chooses and trains a small model on `(X, y)`, and judges every label as `Tracker` does.

    `X` is a DataFrame (numbers, categories, dates, text, missing values), an array of numbers or of
    pictures, a sparse matrix or a list of texts. `encoder` names a Hugging Face or timm model to embed
    texts or pictures with. A run that is given `state_file` saves itself there at each checkpoint, and
    continues from it. With `group`, all ranks pass the same data and share the work.

    `task` is "classification", "regression" or "multilabel". For the last, `y` has a column of 0 and 1 per
    class, or a list of labels per row.

    After `fit`: `scores_` (higher is more suspect), `flagged_`, `suggested_labels_`, `signals_`,
    `noise_rate_` (a lower bound: `audit_rows` measures it), `duplicates_`, `held_out_accuracy_`,
    `held_out_r2_`, `classes_` and `notes_`.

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
        task: str = "classification",
        checkpoints: int = CHECKPOINTS,
        encoder: str | None = None,
        device: str = "cpu",
        state_file: str | PathLike[str] | None = None,
        progress: bool = False,
        group: Group = None,
    ) -> None:
        self.random_state = random_state
        self.task = task
        self.checkpoints = checkpoints
        self.encoder = encoder
        self.device = device
        self.state_file = state_file
        self.progress = progress
        self.group = group

    def fit(self, X: Any, y: Any, *, probabilities: Any = None) -> Self:
        """`probabilities` are held-out predictions of your own, one column per class in the order of
        `classes_` or named after it, and for regression the predicted values.
        """
        return self._fit(X, lambda: as_labels(y, self.task), probabilities)

    def fit_votes(self, X: Any, votes: Any, *, probabilities: Any = None) -> Self:
        """Combine the classes that several annotators gave, and judge the result.

        `votes` has a row per item and a column per annotator, with missing values where one gave no label. The
        chance that item i is of class k is proportional to

            P(k | features of i) · (∏ P(vote | k, annotator)) ^ (1 / (1 + ρ · (votes on i − 1)))

        where the first factor comes from models that have not seen i's votes, and ρ allows for shared mistakes.

        This sets all that `fit` does, for the labels in `consensus_`: `scores_` is the doubt in them. `annotators_`
        has a row per annotator, with the count of `labels`, the `accuracy` and its 95% interval from `low` to
        `high`, the `agreement` with the consensus, and `kappa`, which is 0 for one who only guesses.

        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> votes = pd.DataFrame({"ann": y, "bo": np.where(X[:, 1] > 3, y, np.nan), "cy": 1})
        >>> detector = MislabelDetector(random_state=0, checkpoints=2).fit_votes(X, votes)
        >>> int(detector.consensus_[1]), detector.annotators_["accuracy"].idxmin()
        (0, 'cy')
        """
        if self.task != "classification":
            raise ExgradError(
                f"Votes are combined only if they are classes, but task is {self.task!r}. Leave task out, or pass "
                "one label per row to fit."
            )
        return self._fit(X, lambda: as_vote_table(votes), probabilities)

    def _fit(self, X: Any, read_labels: Callable[[], Labels], probabilities: Any) -> Self:
        ranks = Ranks(self.group)
        with ranks.together():
            labels = read_labels()
            if isinstance(X, np.ndarray) and X.ndim == 1 and X.dtype.kind == "f":
                raise ExgradError(
                    "X is a vector, which could be one row or one column. Reshape your data: X.reshape(-1, 1)."
                )
            examples = as_examples(X, labels)
            seed = ranks.from_first(self._seed)
        findings = examine(
            examples,
            labels,
            seed=seed,
            probabilities=probabilities,
            checkpoints=self.checkpoints,
            encoder=self.encoder,
            device=self.device,
            state_file=None if self.state_file is None else Path(self.state_file),
            progress=self.progress,
            group=self.group,
        )
        findings.notes += duplicate_notes(findings)
        self.classes_ = labels.classes
        self.scores_ = findings.scores
        self.flagged_ = findings.flagged
        is_class = self.task == "classification"
        self.suggested_labels_ = labels.classes[findings.suggested] if is_class else findings.suggested
        self.signals_ = findings.signals
        self.noise_rate_ = findings.noise_rate
        self.duplicates_ = findings.duplicates
        self.held_out_accuracy_ = findings.held_out_accuracy
        self.held_out_r2_ = findings.held_out_r2
        self.notes_ = findings.notes
        self.n_features_in_ = _width(X)
        for name in ("feature_names_in_", "consensus_", "annotators_"):
            self.__dict__.pop(name, None)
        if labels.votes:
            self.consensus_ = labels.classes[findings.labels]
            self.annotators_ = findings.annotators
        if isinstance(X, pd.DataFrame) and all(isinstance(name, str) for name in X.columns):
            self.feature_names_in_ = X.columns.to_numpy(object)
        findings.fingerprints = fingerprints.of_inputs(X)
        findings.input_columns = list(map(str, X.columns)) if isinstance(X, pd.DataFrame) else None
        self._findings = findings
        self._examples = deepcopy(examples)  # the report must show the rows that were judged
        return self

    def write_report(self, folder: str | PathLike[str], *, max_suspects: int = MAX_SUSPECTS) -> Path:
        """Write report.html, summary.json and scores.csv into `folder`, and return the report's path."""
        findings, ranks = self._judged(), Ranks(self.group)
        require_count(max_suspects, "max_suspects")
        with ranks.together():
            if ranks.rank == 0:
                cards = make_cards(findings, self._examples, max_suspects)
                write_report(Path(folder), findings, cards, max_suspects)
        return Path(folder) / "report.html"

    def _judged(self) -> Findings:
        check_is_fitted(self)
        return self._findings

    def _seed(self) -> int:
        if self.random_state is None or isinstance(self.random_state, np.random.Generator):
            return int(np.random.default_rng(self.random_state).integers(2**31))
        if isinstance(self.random_state, np.random.RandomState):
            return int(self.random_state.randint(2**31))
        return require_count(self.random_state, "random_state", least=0, most=MAX_SEED)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags


def _width(X: Any) -> int:
    if hasattr(X, "__array__") and not hasattr(X, "shape"):
        X = np.asarray(X)
    return int(X.shape[1] if len(getattr(X, "shape", ())) > 1 else np.size(next(iter(X))))
