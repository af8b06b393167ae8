"""Picks examples whose gradients, taken together, point as those of their whole class do."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from exgrad.cluster.geometry import directions, principal_positions

_LEFT_OUT = 0.11  # of the hardest examples, for a small subset. A model cannot learn them from so few others
_BLOCK = 2048  # the most examples that are compared in pairs
Directions = Callable[[Tensor], Tensor]  # from rows to unit vectors, (rows, checkpoints x sketch)


def picks(rows: Tensor, count: int, norms: Tensor, read: Directions) -> Iterator[Tensor]:
    """`count` of one class's `rows`. `norms` are the gradients', (N, checkpoints)."""
    own = norms[rows]
    hardness = (own / own.mean(0).clamp(min=torch.finfo(own.dtype).tiny)).mean(1)
    kept = hardness.argsort(stable=True)[: len(rows) - int(_LEFT_OUT * (len(rows) - count))]
    rows, weights = rows[kept], hardness[kept].sqrt().float() + 1e-6
    blocks = list(_blocks(rows, torch.arange(len(rows)), read))
    for block, share in zip(blocks, shares(count, [len(block) for block in blocks]), strict=True):
        if share:
            yield rows[block[_herd(read(rows[block]), weights[block], share)]]


def shares(count: int, sizes: list[int]) -> list[int]:
    """Whole numbers in proportion to `sizes` that add up to `count`.

    >>> shares(5, [10, 30, 10])
    [1, 3, 1]
    """
    ends = torch.tensor([0, *sizes]).cumsum(0)
    total = max(1, int(ends[-1]))
    found: list[int] = ((2 * count * ends + total) // (2 * total)).diff().tolist()
    return found


def _blocks(rows: Tensor, places: Tensor, read: Directions) -> Iterator[Tensor]:
    """Halves a large class along its greatest spread, again and again."""
    if len(places) <= _BLOCK:
        yield places
        return
    sample = read(rows[places[:: 1 + len(places) // 256]])
    sample -= sample.mean(0)
    axis = directions(principal_positions(sample) @ sample)
    positions = torch.cat([read(rows[some]) @ axis for some in places.split(_BLOCK)])
    for half in places[positions.argsort(stable=True)].chunk(2):
        yield from _blocks(rows, half, read)


def _herd(points: Tensor, weights: Tensor, count: int) -> Tensor:
    """Kernel herding (Chen, Welling and Smola, 2010): each pick brings the picks' mean nearest to the weighted one.

    The kernel is the cubed cosine, so that the picks also cover the directions that the mean would average out.
    """
    kernel = (points @ points.T).clamp_(min=0).pow_(3)
    target = kernel @ (weights / weights.sum())
    gains, chosen = -kernel.diagonal() / 2, []
    for _ in range(count):
        chosen.append(best := int(gains.add_(target).argmax()))
        gains -= kernel[best]
        gains[best] = -torch.inf
    return torch.tensor(chosen)
