"""Which columns and words speak against a label, by the gradient of its loss with respect to the features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer

from exgrad.mislabel.features.examples import Examples
from exgrad.mislabel.findings import Against, Findings

_COLUMNS, _WORDS = 3, 6
_WORTH_NAMING = 0.3  # of the strongest


def find_objections(
    findings: Findings, examples: Examples, features: NDArray[Any], slopes: NDArray[Any], count: int
) -> dict[int, Against]:
    """For the `count` highest scores. `slopes` has the shape of `features`."""
    rows = findings.ranking[:count]
    columns: list[tuple[str, ...]] = [()] * len(rows)
    words = columns
    if any(name is not None for name in examples.feature_columns):
        usual = 0
        if findings.task == "classification":
            usual = (
                pd.DataFrame(features).groupby(findings.labels).mean().loc[findings.labels[rows]].to_numpy()
            )
        # To first order, how much the loss would fall if the column had its usual value under this label.
        effects = (
            pd.DataFrame((slopes[rows] * (features[rows] - usual)).T).groupby(examples.feature_columns).sum()
        )
        names = effects.index.to_numpy()
        columns = [_strongest(names, effect, _COLUMNS) for effect in effects.to_numpy().T]
    if examples.texts:
        own = np.array([name is None for name in examples.feature_columns])
        words = _words(examples.texts, features[:, own], slopes[rows][:, own], rows)
    return {int(row): Against(*both) for row, *both in zip(rows, columns, words, strict=True)}


def _words(
    texts: Sequence[str], features: NDArray[Any], slopes: NDArray[Any], rows: NDArray[Any]
) -> list[tuple[str, ...]]:
    """A word points to the mean of the other texts that have it, whatever made the features."""
    vectorizer = TfidfVectorizer(
        token_pattern=r"\w+", min_df=2, max_features=50_000, sublinear_tf=True, dtype=np.float32
    )
    try:
        weights = vectorizer.fit_transform(texts)
    except ValueError:  # no word occurs twice
        return [()] * len(rows)
    names, sums, totals = vectorizer.get_feature_names_out(), weights.T @ features, np.ravel(weights.sum(0))
    found = []
    for row, slope in zip(rows, slopes, strict=True):
        part = slice(*weights.indptr[row : row + 2])
        words, own = weights.indices[part], weights.data[part]
        pulls = (sums[words] @ slope - own * (features[row] @ slope)) / (totals[words] - own + 1)
        found.append(_strongest(names[words], own * pulls, _WORDS))
    return found


def _strongest(names: NDArray[Any], effects: NDArray[Any], limit: int) -> tuple[str, ...]:
    places = np.argsort(-effects, kind="stable")[:limit]
    return tuple(
        str(names[place]) for place in places if effects[place] > max(0, _WORTH_NAMING * effects.max())
    )
