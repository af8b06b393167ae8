"""An unevaluated sum of networks. It is an operand too, so forming it in slices is one more plan."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from math import prod

import torch
from torch import Tensor

from exgrad.einsum.cost import Cost
from exgrad.einsum.memory import allocate
from exgrad.einsum.network import Indices, Network, unused_name
from exgrad.einsum.operands import Derived, Formable, Operand, Reshaped, Shape, map_operand
from exgrad.einsum.plan import Budget, Plan, plan_for


class Total(Formable):
    """One or more terms whose outputs have one shape."""

    def __init__(self, terms: Sequence[Network]) -> None:
        self.terms = tuple(terms)
        self._tensors = [tensor for term in terms for tensor in term.tensors()]
        self.requires_grad = any(tensor.requires_grad for tensor in self._tensors)
        self.device = self._tensors[0].device
        self._shape: Shape | None = None
        self._signature: Hashable = None

    @classmethod
    def of(cls, operand: Operand, indices: Indices) -> Total:
        return cls([Network.of(operand, indices)])

    @classmethod
    def sum(cls, terms: Sequence[Network], leading: int, shape: Shape | None = None) -> Total | None:
        """Of terms with equally many entries after their leading axes. Its axes split theirs, and ``shape``."""
        if not terms:
            return None
        shapes = {term.shape[leading:] for term in terms}
        shape = terms[0].shape[leading:] if shape is None else shape
        if shapes != {shape}:
            common = common_shape(shape, *shapes)
            terms = [reshape(term, leading, shape if common is None else common) for term in terms]
        return cls(terms)

    @property
    def shape(self) -> Shape:
        if self._shape is None:
            self._shape = self.terms[0].shape
        return self._shape

    @property
    def signature(self) -> Hashable:
        if self._signature is None:
            self._signature = tuple([term.signature for term in self.terms])
        return self._signature

    @property
    def indices(self) -> Indices:
        return self.terms[0].output

    @property
    def stored(self) -> Tensor | None:
        """The tensor that this is, if nothing is left to compute."""
        term = self.terms[0]
        plain = len(self.terms) == 1 and term.inputs == (term.output,)
        return term.operands[0] if plain and isinstance(term.operands[0], Tensor) else None

    def tensors(self) -> Iterator[Tensor]:
        return iter(self._tensors)

    def map(self, change: Callable[[Tensor], Tensor]) -> Total:
        return Total([term.map(change) for term in self.terms])

    def narrow(self, dim: int, start: int, length: int) -> Total:
        return Total([term.narrow(term.output[dim], start, length) for term in self.terms])

    def index_select(self, dim: int, index: Tensor) -> Total:
        return Total([term.select(term.output[dim], index) for term in self.terms])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Total:
        return Total([_split(term, term.output[dim], sizes) for term in self.terms])

    def can_rearrange(self, dim: int) -> bool:
        return all(term.can_rearrange(term.output[dim]) for term in self.terms)

    def slices_cheaply(self, dim: int) -> bool:
        return all(
            operand.slices_cheaply(axes.index(term.output[dim]))
            for term in self.terms
            for operand, axes in term.factors()
            if isinstance(operand, Formable) and term.output[dim] in axes
        )

    def scaled(self, weights: Tensor, dims: Shape) -> Total:
        """Times ``weights``, whose axes are these of the output."""
        return Total([term.times(weights, tuple(term.output[dim] for dim in dims)) for term in self.terms])

    def summed(self, dim: int) -> Total:
        return Total(
            [term._replace(output=term.output[:dim] + term.output[dim + 1 :]) for term in self.terms]
        )

    def interleaved(self) -> Total:
        """With its first two axes as one, along which the first varies fastest."""
        fast, slow = self.shape[:2]
        return Total([_interleaved(term, fast, slow) for term in self.terms])

    def reshaped(self, leading: int, shape: Shape) -> Total:
        """With exactly this shape after the leading axes."""
        if self.shape[leading:] == shape:
            return self
        return Total([reshape(term, leading, shape) for term in self.terms])

    def budget(self, dtype: torch.dtype, max_bytes: int) -> Budget:
        return Budget(dtype, self.device, max_bytes, self.requires_grad and torch.is_grad_enabled())

    def plans(self, dtype: torch.dtype, max_bytes: int) -> list[Plan]:
        budget = self.budget(dtype, max_bytes)
        return [plan_for(term, budget) for term in self.terms]

    def cost(self, dtype: torch.dtype, max_bytes: int) -> Cost:
        result = Cost(scratch=prod(self.shape) * dtype.itemsize)
        return reduce(Cost.then, [plan.cost for plan in self.plans(dtype, max_bytes)]).beside(result)

    def forms_directly(self, dtype: torch.dtype, max_bytes: int) -> bool:
        return all(plan.schedule.writes_directly for plan in self.plans(dtype, max_bytes))

    def form(self, dtype: torch.dtype, max_bytes: int, out: Tensor | None = None) -> Tensor:
        """The sum, in ``out`` or in a new tensor."""
        parts = zip(self.plans(dtype, max_bytes), self.terms, strict=True)
        return add_up([(plan, term.operands) for plan, term in parts], out)

    def write(self, dtype: torch.dtype, max_bytes: int, out: Tensor) -> None:
        """Into a tensor with the same leading axis and as many entries, whatever its dtype and layout."""
        if out.dtype == dtype and out[0].is_contiguous():
            self.form(dtype, max_bytes, out.view(self.shape))
            return
        step = max(1, max_bytes // 2 // (out[0].numel() * dtype.itemsize))
        for start in range(0, len(out), step):
            window = out[start : start + step]
            window.copy_(self.narrow(0, start, len(window)).form(dtype, max_bytes // 2).reshape(window.shape))


def aligned(left: Total, right: Total, left_leading: int, right_leading: int) -> tuple[Total, Total]:
    """Both with one shape after their leading axes."""
    shapes = left.shape[left_leading:], right.shape[right_leading:]
    if shapes[0] == shapes[1]:
        return left, right
    common = common_shape(*shapes) or shapes[0]
    return left.reshaped(left_leading, common), right.reshaped(right_leading, common)


def add_up(
    parts: Sequence[tuple[Plan, Sequence[Operand]]], out: Tensor | None = None, add: bool = False
) -> Tensor:
    """Run plans with results of one shape, and add these in ``out`` or in a new tensor."""
    first = parts[0][0]
    if out is None and len(parts) == 1 and first.schedule.writes_result:
        return first.run(parts[0][1])
    if first.budget.differentiable:
        total = reduce(torch.add, [plan.run(operands) for plan, operands in parts])
        return total if out is None else out.add_(total) if add else out.copy_(total)
    if out is None:
        out = allocate(first.shape, first.budget.dtype, first.budget.device)
    for number, (plan, operands) in enumerate(parts):
        plan.write(operands, out, add=add or number > 0)
    return out


def common_shape(*shapes: Sequence[int]) -> Shape | None:
    """The coarsest shape that splits every axis of these equally large ones, if there is one."""
    bounds = sorted({1, *(prod(shape[dim:]) for shape in shapes for dim in range(len(shape)))}, reverse=True)
    pairs = list(pairwise(bounds))
    return None if any(outer % inner for outer, inner in pairs) else tuple(a // b for a, b in pairs)


def reshape(term: Network, leading: int, shape: Shape) -> Network:
    """The term with this shape after the leading axes: by splitting indices, or else as one operand."""
    if term.shape[leading:] == shape:
        return term
    if refined := _refine(term, leading, shape):
        return refined
    indices = (*term.output[:leading], *(f"axis{dim}" for dim in range(len(shape))))
    return Network.of(Reshaped(Total([term]), leading, shape, ()), indices)


def _refine(term: Network, leading: int, shape: Shape) -> Network | None:
    sizes = term.sizes
    # An index of length one may leave the output, since summing over it changes nothing.
    long = [index for index in term.output[leading:] if sizes[index] > 1]
    term = term._replace(output=(*term.output[:leading], *long))
    remaining = [size for size in shape if size > 1]
    for index in long:
        count = next((n for n in range(1, len(remaining) + 1) if prod(remaining[:n]) == sizes[index]), None)
        if count is None or (count > 1 and not term.can_rearrange(index)):
            return None
        if count > 1:
            term = _split(term, index, remaining[:count])
        remaining = remaining[count:]
    for dim, size in enumerate(shape, leading):
        if size == 1:
            term = _with_unit_axis(term, dim)
    return term


def _with_unit_axis(term: Network, dim: int) -> Network:
    name = unused_name("unit", term.sizes)
    output = (*term.output[:dim], name, *term.output[dim:])
    for position, operand in enumerate(term.operands):
        if isinstance(operand, Tensor):
            operands = (*term.operands[:position], operand.unsqueeze(0), *term.operands[position + 1 :])
            inputs = (*term.inputs[:position], (name, *term.inputs[position]), *term.inputs[position + 1 :])
            return Network(operands, inputs, output)
    return term.times(torch.ones(1, device=next(term.tensors()).device), (name,))._replace(output=output)


def _interleaved(term: Network, fast: int, slow: int) -> Network:
    first, second = term.output[:2]
    places = torch.arange(fast * slow, device=next(term.tensors()).device)
    operands, inputs = [], []
    for operand, axes in term.factors():
        if first in axes and second in axes:
            dims = axes.index(second), axes.index(first)
            if isinstance(operand, Total):
                order = [*reversed(dims), *(dim for dim in range(len(axes)) if dim not in dims)]
                operand = Total([t._replace(output=tuple(t.output[d] for d in order)) for t in operand.terms])
                operand = operand.interleaved()
            elif isinstance(operand, Derived) and isinstance(operand.source, Total):
                operand = replace(operand, source=operand.source.interleaved(), free=operand.free - 1)
            else:
                operand = map_operand(operand, lambda tensor: tensor.movedim(dims, (0, 1)).flatten(0, 1))  # noqa: B023
                operand = replace(operand, free=operand.free - 1) if isinstance(operand, Derived) else operand
            axes = (second, *(index for index in axes if index not in (first, second)))
        elif first in axes:
            operand = operand.index_select(axes.index(first), places % fast)
            axes = tuple(second if index == first else index for index in axes)
        elif second in axes:
            operand = operand.index_select(axes.index(second), places // fast)
        operands.append(operand)
        inputs.append(axes)
    return Network(tuple(operands), tuple(inputs), term.output[1:])


def _split(term: Network, index: str, sizes: Sequence[int]) -> Network:
    used = term.sizes
    return term.split(index, {unused_name(f"{index}.{part}", used): size for part, size in enumerate(sizes)})
