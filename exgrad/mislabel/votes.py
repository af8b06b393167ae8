"""The labels of several annotators, as a list of votes."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse


class Votes(NamedTuple):
    """The arrays have one entry per vote. Every item has a vote; an annotator may have none."""

    items: NDArray[Any]
    annotators: NDArray[Any]  # positions in `names`
    labels: NDArray[Any]  # class numbers
    names: pd.Index

    @property
    def weights(self) -> NDArray[Any]:
        """An annotator who labelled an item several times still has one say."""
        pairs, _ = pd.factorize(self.items * len(self.names) + self.annotators)
        return np.asarray(1 / np.bincount(pairs)[pairs])

    def of_items(self, items: list[int]) -> dict[int, list[tuple[int, list[int]]]]:
        """For each of `items`, its classes with their voters, the commonest first."""
        voters: dict[int, dict[int, list[int]]] = {item: {} for item in items}
        votes = np.column_stack([self.items, self.labels, self.annotators])
        for item, label, annotator in votes[np.isin(self.items, items)].tolist():
            voters[item].setdefault(label, []).append(annotator)
        return {item: sorted(own.items(), key=lambda pair: -len(pair[1])) for item, own in voters.items()}

    def tally(self) -> NDArray[Any]:
        """`(item, class)`: how many annotators chose each class."""
        return np.asarray(sparse.coo_array((self.weights, (self.items, self.labels))).toarray())
