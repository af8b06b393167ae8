"""Which columns and words speak against a label, by the gradient of its loss with respect to the features."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer

from exgrad.mislabel.features.examples import Examples
from exgrad.mislabel.findings import Findings

_COLUMNS, _WORDS = 3, 6
_WORTH_NAMING = 0.3  # of the strongest


def find_objections(
    findings: Findings, examples: Examples, features: NDArray[Any], slopes: NDArray[Any], count: int
) -> None:
    """Set `findings.against` for the `count` highest scores. `slopes` has the shape of `features`."""
    rows = findings.ranking[:count]
    findings.against = {row: {"columns": [], "words": []} for row in rows.tolist()}
    of_text = np.array([name is None for name in examples.feature_columns])
    if not of_text.all():
        unusual = features[rows]
        if findings.task == "classification":
            unusual -= (
                pd.DataFrame(features).groupby(findings.labels).mean().loc[findings.labels[rows]].to_numpy()
            )
        # To first order, how much the loss would fall if the column had its usual value under this label.
        effects = pd.DataFrame((slopes[rows] * unusual).T).groupby(examples.feature_columns).sum()
        for row, effect in zip(rows, effects.to_numpy().T, strict=True):
            findings.against[row]["columns"] = _strongest(effects.index.to_numpy(), effect, _COLUMNS)
    if examples.texts:
        _add_words(findings, examples.texts, features[:, of_text], slopes[rows][:, of_text])


def _add_words(findings: Findings, texts: list[str], features: NDArray[Any], slopes: NDArray[Any]) -> None:
    """A word points to the mean of the other texts that have it, whatever made the features."""
    vectorizer = TfidfVectorizer(
        token_pattern=r"\w+", min_df=2, max_features=50_000, sublinear_tf=True, dtype=np.float32
    )
    try:
        weights = vectorizer.fit_transform(texts)
    except ValueError:  # no word occurs twice
        return
    names, sums, totals = vectorizer.get_feature_names_out(), weights.T @ features, np.ravel(weights.sum(0))
    for (row, against), slope in zip(findings.against.items(), slopes, strict=True):
        part = slice(*weights.indptr[row : row + 2])
        words, own = weights.indices[part], weights.data[part]
        pulls = (sums[words] @ slope - own * (features[row] @ slope)) / (totals[words] - own + 1)
        against["words"] = _strongest(names[words], own * pulls, _WORDS)


def _strongest(names: NDArray[Any], effects: NDArray[Any], limit: int) -> list[str]:
    places = np.argsort(-effects, kind="stable")[:limit]
    return [str(names[place]) for place in places if effects[place] > _WORTH_NAMING * effects.max(initial=0)]
