"""Groups of equal or nearly equal examples. Only neighbours are compared, so no step is N x N."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.feature_extraction.text import HashingVectorizer

from exgrad.mislabel.findings import Findings, some
from exgrad.mislabel.signals.neighbours import nearest_neighbours

_CLOSE = 0.2  # of the distance to the farthest neighbour
_PAIRS_BY_CHANCE = 0.05  # in the whole data set
_HALVINGS, _SINGLED_OUT = 4, 12
_FALSE_SHARE = 0.1  # of the groups of equal rows
_SHARED_PHRASES = 0.75
_TEXTS_COMPARED = 3  # of each row's neighbours
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # scripts in which each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def group_duplicates(contents: NDArray[Any], neighbours: NDArray[Any], near: NDArray[Any]) -> NDArray[Any]:
    """A number per group, in the order of the rows, and -1 for a row that is in none.

    Rows are joined if their `contents` are equal, and with the `neighbours` that `near` marks.
    """
    size = len(contents)
    _, firsts, kinds = np.unique(contents, return_index=True, return_inverse=True)
    ends = np.r_[np.arange(size), near.nonzero()[0]], np.r_[firsts[kinds], neighbours[near]]
    indices = np.array(ends, np.int32)  # as older SciPy needs them
    links = sparse.coo_array((np.ones(len(ends[0])), indices), (size, size))
    _, parts = connected_components(links, directed=False)
    shared = np.bincount(parts) > 1
    return np.asarray(np.where(shared, shared.cumsum() - 1, -1)[parts])


def unless_by_chance(
    contents: Callable[[NDArray[Any]], NDArray[Any]], width: int, otherwise: Any
) -> NDArray[Any]:
    """The rows' contents, or `otherwise` where two rows may well be equal by chance.

    `contents(columns)` gives one number per row. If a others share some of a row's columns, and b the rest, a
    data set of such rows has about ab / 2 equal pairs. Several partings allow for columns that go together.
    """
    whole = contents(np.arange(width))
    _, firsts, kinds, counts = np.unique(whole, return_index=True, return_inverse=True, return_counts=True)

    def sharers(columns: NDArray[Any]) -> Any:
        _, places, sizes = np.unique(contents(columns)[firsts], return_inverse=True, return_counts=True)
        return np.maximum(sizes[places] - 1, np.mean(sizes[places] > 1))  # having none may be luck

    # One column, or a few that say the same, tell only by how rarely their values recur.
    recurs = np.mean(counts > 1) > 0.01 if width == 1 else width <= 4 and counts.mean() > 5
    pairs, rng = np.full(len(firsts), np.inf if recurs else 0), np.random.default_rng(0)
    if width > 1 and counts.max() > 1:
        parts = [rng.permutation(width)[::2] for _ in range(_HALVINGS)]
        for part in [*parts, *rng.permutation(width)[:_SINGLED_OUT, None]]:
            pairs = np.maximum(pairs, sharers(part) * sharers(np.delete(np.arange(width), part)) / 2)
    bearable = max(_PAIRS_BY_CHANCE, _FALSE_SHARE * min(np.sum(counts > 1), np.sum(counts == 1)))
    return np.where(pairs[kinds] < bearable, whole, otherwise)


def distances(points: NDArray[Any], neighbours: NDArray[Any]) -> NDArray[Any]:
    return np.column_stack([np.linalg.norm(points - points[others], axis=1) for others in neighbours.T])


def far_closer_than_chance(
    points: NDArray[Any], neighbours: NDArray[Any], columns: NDArray[Any]
) -> NDArray[Any]:
    """In d dimensions, a neighbour lies within a share r of the farthest one's distance with chance r^d.

    `columns` numbers the user's column behind each entry of a point.
    """
    apart = distances(points, neighbours)
    middle, farthest = np.median(apart, axis=1), apart.max(1)
    growth = np.median(np.log(farthest[middle > 0] / middle[middle > 0])) if middle.any() else 0
    share = min(_CLOSE, (_PAIRS_BY_CHANCE / apart.size) ** (growth / math.log(2)))  # the exponent is 1 / d
    # The farthest neighbour of a row in a small, remote class lies in another class.
    near: NDArray[Any] = (apart > 0) & (apart < share * np.minimum(farthest, np.median(farthest))[:, None])
    return near & (apart < _closest_by_chance(points, columns % 2 == 1)) if near.any() else near


def _closest_by_chance(points: NDArray[Any], half: NDArray[Any]) -> float:
    """Categories and rounded numbers have no one dimension. Rows that are spliced at random show what is usual."""
    rng = np.random.default_rng(0)
    spliced = points[np.unique(points @ rng.random(len(half)), return_index=True)[1]]
    spliced[:, half] = rng.permutation(spliced[:, half])
    apart = np.sort(distances(spliced, nearest_neighbours(torch.from_numpy(spliced), 1, 0).numpy())[:, 0])
    count = min(80, len(apart) - 1)
    few, many = apart[count // 8], apart[count]
    # Pairs get eight times rarer from `many` to `few`, and so again in each further step.
    return float(few and few * (few / many) ** math.log(max(1, count / 16 / _PAIRS_BY_CHANCE), 8))


def share_their_wording(texts: Sequence[str], neighbours: NDArray[Any]) -> NDArray[Any]:
    """By the overlap of their words and pairs of words, regardless of case and punctuation."""
    phrases = HashingVectorizer(analyzer=_phrases, binary=True, norm=None, n_features=2**24, dtype=np.float32)
    marks = phrases.transform(texts)
    counts, near = marks.getnnz(1), np.zeros(neighbours.shape, bool)
    for place, others in enumerate(neighbours.T[:_TEXTS_COMPARED]):
        shared = marks.multiply(marks[others]).getnnz(1)
        near[:, place] = (shared > 0) & (shared >= _SHARED_PHRASES * (counts + counts[others] - shared))
    return near


def _phrases(text: str) -> list[str]:
    words = _WORD.findall(text.casefold())
    return words + [" ".join(pair) for pair in pairwise(words)]


def duplicate_notes(findings: Findings) -> list[str]:
    kinds = {
        "Groups of equal or nearly equal rows": findings.duplicate_groups(),
        "Groups of duplicates with conflicting labels": findings.conflicts(),
        "Groups of duplicates that lie in more than one split": findings.across_splits(),
    }
    return [
        f"{title}: {len(groups):,}, such as rows {some([findings.rows[group[:4]].tolist() for group in groups], 10)}."
        for title, groups in kinds.items()
        if groups
    ]
