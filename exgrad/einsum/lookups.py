"""Products with one-hot rows, by gathering, comparing and scattering."""

from __future__ import annotations

from itertools import permutations

from exgrad.einsum import kernels
from exgrad.einsum.cost import Cost
from exgrad.einsum.operands import OneHot
from exgrad.einsum.steps import Steps, Value, alignment


def unchained(steps: Steps, values: list[Value]) -> list[Value]:
    """Where one-hot rows are picked by other one-hot rows, the smaller of the two is formed after all."""
    for pair in permutations(range(len(values)), 2):
        first, second = (values[position] for position in pair)
        chained = all(isinstance(value.unformed, OneHot) for value in (first, second))
        if chained and first.indices[-1] in second.indices[:-1]:
            smaller = min(pair, key=lambda position: steps.count(values[position].indices))
            values[smaller] = steps.formed(values[smaller])
    return values


def gather_all(steps: Steps, values: list[Value]) -> tuple[list[Value], list[Value]]:
    """Free every other value of each one-hot's class index. Returns them, and the one-hots still needed."""
    scatters = []
    while one_hot := next((value for value in values if isinstance(value.unformed, OneHot)), None):
        values.pop([value is one_hot for value in values].index(True))
        label = one_hot.indices[-1]
        if label in steps.output:
            scatters.append(one_hot)
        if not values or not (label in steps.output or any(label in value.indices for value in values)):
            values.append(one_hot)  # matched with itself, it leaves which ids are in range
        values = [_gather(steps, one_hot, value) if label in value.indices else value for value in values]
    return values, scatters


def _gather(steps: Steps, one_hot: Value, value: Value) -> Value:
    *ids, label = one_hot.indices
    others = tuple(index for index in value.indices if index not in one_hot.indices)
    indices = (*ids, *others)
    cost = Cost(0, 3 * steps.bytes(indices), steps.bytes(indices))
    if isinstance(value.unformed, OneHot):
        match = kernels.Match(alignment(ids, indices), alignment(value.indices[:-1], indices), steps.dtype)
        return steps.add(match, [one_hot, value], indices, cost)
    shared = [index for index in ids if index in value.indices]
    value = steps.formed(value)
    gather = kernels.Gather(value.dims((*shared, label, *others)), one_hot.dims(shared))
    return steps.add(gather, [one_hot, value], indices, cost)


def scatter(steps: Steps, one_hot: Value, value: Value, kept: set[str]) -> Value:
    *ids, label = one_hot.indices
    batch = tuple(index for index in ids if index in kept)
    ordered = (*batch, *(index for index in ids if index not in kept))
    others = tuple(index for index in value.indices if index not in ids)
    kernel = kernels.Scatter(one_hot.dims(ordered), len(batch), alignment(value.indices, ordered + others))
    size = steps.bytes(ordered + others)
    return steps.add(kernel, [one_hot, value], (*batch, label, *others), Cost(0, 4 * size, size))
