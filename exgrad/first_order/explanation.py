"""``Gradients.explain``: the plans that a quantity runs, as a table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor

from exgrad.einsum.cost import Cost
from exgrad.einsum.product import Product
from exgrad.einsum.table import Explanation, tabulate
from exgrad.einsum.total import Total
from exgrad.errors import ExgradError
from exgrad.first_order import quantities
from exgrad.first_order.quantities import Part
from exgrad.first_order.trees import Layout

_TYPICAL_SKETCH = 256


def _blank(part: Part, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=part.leaf.working, device=part.leaf.device)


def _sketch(part: Part) -> Product:
    return quantities.projection(part, *(_blank(part, _TYPICAL_SKETCH, length) for length in part.leaf.sides))


_WORK: dict[str, Callable[[Part], list[Product | Total]]] = {
    "norms": lambda part: [quantities.squared_norms(part)],
    "clip": lambda part: [quantities.squared_norms(part)],
    "stack": lambda part: [part.total],
    "flat": lambda part: [part.total],
    "sum": lambda part: [part.total.summed(0)],
    "mean": lambda part: [part.total.summed(0)],
    "second_moment": lambda part: [quantities.squares(part)],
    "moments": lambda part: [quantities.squares(part)],
    "variance": lambda part: [quantities.squares(part)],
    "gram": lambda part: [quantities.gram(part)],
    "dot": lambda part: [quantities.dot(part, _blank(part, *part.leaf.shape))],
    "sketch": lambda part: [_sketch(part)],
    "outer_moments": lambda part: [quantities.outer_moment(part, side, False) for side in part.sides],
}


def explain(
    quantity: str, layout: Layout, parts: Mapping[int, Part], rules: Sequence[tuple[int, str]]
) -> Explanation:
    if quantity not in _WORK:
        raise ExgradError(f"There is no quantity {quantity!r} to explain. Choose among {', '.join(_WORK)}.")
    rows = []
    for position, leaf in enumerate(layout.leaves):
        if (part := parts.get(position)) is None:
            rows.append((str(leaf.name), "none", "zero", "nothing to do", Cost()))
            continue
        orders, costs = [], []
        for work in _WORK[quantity](part):
            if isinstance(work, Product):
                orders.append(work.describe())
                costs.append(work.route.cost)
            else:
                plans = work.plans(leaf.working, part.max_bytes)
                orders.append(" + ".join(map(str, plans)))
                costs += [plan.cost for plan in plans]
        names = dict.fromkeys(name for targets, name in rules if targets >> position & 1)
        equation = " + ".join(dict.fromkeys(term.equation for term in part.total.terms))
        rows.append((str(leaf.name), ", ".join(names), equation, "; ".join(orders), reduce(Cost.then, costs)))
    return tabulate(rows)
