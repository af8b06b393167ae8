"""Nearest neighbours in O(N log N), from a forest of median splits with an exact search in each leaf."""

from collections.abc import Iterator

import torch
from torch import Tensor

LEAF_SIZE = 1024
TREES = 10
EXACT_UP_TO = 4 * LEAF_SIZE
_QUERIES_AT_ONCE = 256


def nearest_neighbours(points: Tensor, count: int, seed: int) -> Tensor:
    """Rows of each point's `count` nearest others by Euclidean distance, nearest first: `(N, count)`.

    Exact up to `EXACT_UP_TO` points. Beyond that, a neighbour is missed if every tree parts the two.
    """
    size = len(points)
    count = min(count, size - 1)
    points = points - points.mean(0)  # distances come from inner products, which an offset would swamp
    generator = torch.Generator().manual_seed(seed)
    # Shuffled, ties and duplicates don't follow the file's order, which often follows the label.
    everyone = torch.randperm(size, generator=generator)
    if size <= max(EXACT_UP_TO, 4 * count):
        trees: list[Iterator[Tensor]] = [iter([everyone])]
    else:
        trees = [_leaves(points, everyone, max(LEAF_SIZE, 4 * count), generator) for _ in range(TREES)]

    best = torch.full((size, count), -1)
    distances = points.new_full((size, count), torch.inf)
    for leaves in trees:
        for leaf in leaves:
            _search(points, leaf, best, distances)
    return best


def _leaves(points: Tensor, rows: Tensor, leaf_size: int, generator: torch.Generator) -> Iterator[Tensor]:
    if len(rows) <= leaf_size:
        yield rows
        return
    sample = points[rows[torch.randint(len(rows), (32,), generator=generator)]]
    sample -= sample.mean(0)
    # One power step leans a random direction towards where the points spread, which parts fewer neighbours.
    direction = torch.randn(len(sample), generator=generator, dtype=points.dtype) @ sample
    direction = sample @ direction @ sample
    for half in rows[(points[rows] @ direction).argsort(stable=True)].chunk(2):
        yield from _leaves(points, half, leaf_size, generator)


def _search(points: Tensor, leaf: Tensor, best: Tensor, distances: Tensor) -> None:
    """Improve `best` and `distances` with the pairs inside one leaf."""
    members, count = points[leaf], best.shape[1]
    squared_norms = members.square().sum(1)
    for start in range(0, len(leaf), _QUERIES_AT_ONCE):
        part = slice(start, start + _QUERIES_AT_ONCE)
        rows = leaf[part]
        # The query's own squared norm is left out: it changes no ranking.
        block = torch.addmm(squared_norms, members[part], members.T, alpha=-2)
        block.diagonal(start).fill_(torch.inf)
        near, places = block.topk(count, largest=False)
        found, known = leaf[places], best[rows]
        near[(found[:, :, None] == known[:, None, :]).any(2)] = torch.inf
        distances[rows], kept = torch.cat([distances[rows], near], 1).topk(count, largest=False)
        best[rows] = torch.cat([known, found], 1).gather(1, kept)
