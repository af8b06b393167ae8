"""An unevaluated sum of einsums. It is an operand too, so computing it in slices is one more plan."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, reduce
from math import prod

import torch
from torch import Tensor

from exgrad.einsum.cost import DEFAULT_MAX_BYTES, Budget, Cost
from exgrad.einsum.expression import Einsum, Indices, unused_name
from exgrad.einsum.memory import to_device
from exgrad.einsum.operands import Deferred, Operand, Shape
from exgrad.einsum.plan import AnyPlan, add_up, plan_for
from exgrad.einsum.segments import row_index, select


class EinsumSum(Deferred):
    """One or more *terms*, whose outputs have one shape."""

    def __init__(self, terms: Sequence[Einsum]) -> None:
        self.terms = terms
        self.indices = terms[0].output
        self._tensors = [tensor for term in terms for tensor in term.tensors()]
        self.device = self._tensors[0].device

    @classmethod
    def of(cls, operand: Operand, indices: Indices) -> EinsumSum:
        return cls([Einsum.stored(operand, indices)])

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.terms[0].shape

    @cached_property
    def signature(self) -> Hashable:
        return tuple([term.signature for term in self.terms])

    @property
    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in self._tensors)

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

    def materialize(self, budget: Budget, out: Tensor | None = None) -> Tensor:
        return add_up(self.plans(budget), out)

    def dense(self, dtype: torch.dtype, max_bytes: int = DEFAULT_MAX_BYTES) -> Tensor:
        return self.materialize(self.budget(dtype, max_bytes))


def split_index(term: Einsum, index: str, sizes: Sequence[int]) -> Einsum:
    names = [unused_name(f"{index}.{part}", term.indices) for part in range(len(sizes))]
    return term.split(index, dict(zip(names, sizes, strict=True)))
