"""An unevaluated sum of einsums. It is an operand too, so computing it in slices is one more plan."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from math import prod
from operator import attrgetter

import torch
from torch import Tensor

from exgrad.einsum.cost import DEFAULT_MAX_BYTES, Budget, Cost
from exgrad.einsum.expression import Einsum, Indices, unused_name
from exgrad.einsum.memory import to_device
from exgrad.einsum.operands import Deferred, Operand, Shape
from exgrad.einsum.plan import AnyPlan, add_up, plan_for
from exgrad.einsum.segments import row_index, select

_requires_grad, _signature = attrgetter("requires_grad"), attrgetter("signature")


class EinsumSum(Deferred):
    """One or more *terms*, whose outputs have one shape."""

    def __init__(self, terms: Sequence[Einsum]) -> None:
        self.terms, self.indices = terms, terms[0].output
        self._tensors = (
            terms[0].tensors() if len(terms) == 1 else [t for term in terms for t in term.tensors()]
        )
        self.device = self._tensors[0].device
        self._shape: Shape | None = None
        self._signature: Hashable = None

    @classmethod
    def of(cls, operand: Operand, indices: Indices) -> EinsumSum:
        return cls([Einsum.stored(operand, indices)])

    @property
    def shape(self) -> Shape:
        if self._shape is None:
            self._shape = self.terms[0].shape
        return self._shape

    @property
    def signature(self) -> Hashable:
        if self._signature is None:
            self._signature = tuple(map(_signature, self.terms))
        return self._signature

    @property
    def requires_grad(self) -> bool:
        return any(map(_requires_grad, self._tensors))

    @property
    def stored(self) -> Tensor | None:
        """The tensor that this is, if nothing is left to compute."""
        operands, inputs, output = self.terms[0]
        plain = len(self.terms) == 1 and inputs == (output,)
        return operands[0] if plain and isinstance(operands[0], Tensor) else None

    @property
    def can_cancel(self) -> bool:
        """Whether entries are sums, whose parts may be far larger than they are."""
        return len(self.terms) > 1 or any(self.terms[0].size(index) > 1 for index in self.terms[0].summed)

    @property
    def is_ragged(self) -> bool:
        return any(map(row_index, self.terms))

    def rounded(self) -> EinsumSum:
        return EinsumSum([term.rounded() for term in self.terms])

    def tensors(self) -> Sequence[Tensor]:
        return self._tensors

    def map(self, change: Callable[[Tensor], Tensor]) -> EinsumSum:
        return EinsumSum([term.map(change) for term in self.terms])

    def narrow(self, dim: int, start: int, length: int) -> EinsumSum:
        return EinsumSum([term.narrow(term.output[dim], start, length) for term in self.terms])

    def index_select(self, dim: int, index: Tensor) -> EinsumSum:
        return EinsumSum([select(term, term.output[dim], index) for term in self.terms])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> EinsumSum:
        return EinsumSum([split_index(term, term.output[dim], sizes) for term in self.terms])

    def can_rearrange(self, dim: int) -> bool:
        return all(term.can_rearrange(term.output[dim]) for term in self.terms)

    def slices_cheaply(self, dim: int) -> bool:
        return all(term.slices_cheaply(term.output[dim]) for term in self.terms)

    def scaled(self, weights: Tensor) -> EinsumSum:
        """Times ``weights``, which have its leading axes."""
        weights = weights if weights.device == self.device else to_device(weights, self.device)
        return EinsumSum([term.times(weights, term.output[: weights.ndim]) for term in self.terms])

    def keeping(self, axes: slice) -> EinsumSum:
        """Summed over all its other axes."""
        return EinsumSum([term.keeping(term.output[axes]) for term in self.terms])

    def budget(self, dtype: torch.dtype, max_bytes: int = DEFAULT_MAX_BYTES) -> Budget:
        return Budget(dtype, self.device, max_bytes, torch.is_grad_enabled() and self.requires_grad)

    def plans(self, budget: Budget) -> list[tuple[AnyPlan, Sequence[Operand]]]:
        return [(plan_for(term, budget), term.operands) for term in self.terms]

    def cost(self, budget: Budget) -> Cost:
        costs = [plan.exact_cost(operands) for plan, operands in self.plans(budget)]
        return reduce(Cost.then, costs).beside(Cost(scratch=prod(self.shape) * budget.dtype.itemsize))

    def fills_directly(self, budget: Budget) -> bool:
        return all(plan.writes_directly for plan, _ in self.plans(budget))

    def materialize(self, budget: Budget, out: Tensor | None = None) -> Tensor:
        return add_up(self.plans(budget), out)

    def dense(self, dtype: torch.dtype, max_bytes: int = DEFAULT_MAX_BYTES) -> Tensor:
        return self.materialize(self.budget(dtype, max_bytes))


def split_index(term: Einsum, index: str, sizes: Sequence[int]) -> Einsum:
    names = [unused_name(f"{index}.{part}", term.indices) for part in range(len(sizes))]
    return term.split(index, dict(zip(names, sizes, strict=True)))
