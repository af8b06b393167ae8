"""Printable accounts of plans."""

from functools import reduce

from exgrad.einsum.cost import Budget, Cost
from exgrad.einsum.product import Product
from exgrad.einsum.sums import EinsumSum


class Explanation(str):
    """Text that an interactive prompt shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def describe(work: Product | EinsumSum, budget: Budget) -> tuple[list[str], Cost]:
    """The steps that running it takes, one a line, and their cost."""
    if isinstance(work, Product):
        route, plans = "factored: " if work.route.factored else "materialized: ", work.plans()
    else:
        route, plans = "", work.plans(budget)
    steps = route + "; + ".join(plan.describe(operands) for plan, operands in plans)
    return steps.split("; "), reduce(Cost.then, [plan.exact_cost(operands) for plan, operands in plans])
