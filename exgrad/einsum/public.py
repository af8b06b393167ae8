"""``lazy``: the planner behind an ordinary einsum equation."""

from __future__ import annotations

from functools import reduce
from math import prod

import torch
from torch import Tensor

from exgrad.checks import describe_bytes, require_memory, working_dtype
from exgrad.eager import eager
from exgrad.einsum.cost import DEFAULT_MAX_BYTES, full_precision
from exgrad.einsum.explanation import Explanation, describe
from exgrad.einsum.expression import Einsum, Indices
from exgrad.einsum.norms import safe_sqrt, square, squared_norms
from exgrad.einsum.product import Product
from exgrad.einsum.sums import EinsumSum
from exgrad.errors import ExgradError


class Lazy:
    """An unevaluated einsum, made by ``lazy``. It reads its operands when it is evaluated.

    >>> outer = lazy("i,j->ij", torch.tensor([3.0, 4.0]), torch.ones(4))
    >>> outer.shape, outer.norm()
    (torch.Size([2, 4]), tensor(10.))
    """

    def __init__(self, einsum: Einsum, max_bytes: int) -> None:
        self._einsum = einsum
        self._sum = EinsumSum([einsum])
        self._max_bytes = max_bytes
        self._dtype = reduce(torch.promote_types, [tensor.dtype for tensor in einsum.tensors()])
        self._working = working_dtype(self._dtype)

    def __repr__(self) -> str:
        return f"Lazy({self._einsum.equation!r}, shape={tuple(self.shape)})"

    @property
    def shape(self) -> torch.Size:
        """The shape of the tensor."""
        return torch.Size(self._einsum.shape)

    @eager
    def dense(self) -> Tensor:
        """The tensor itself."""
        size, device = prod(self.shape) * self._working.itemsize, self._sum.device
        require_memory(size, device, "The dense result", "Use norm(), or slice the operands.")
        if self._is_empty():
            return torch.zeros(self.shape, dtype=self._dtype, device=device)
        with full_precision():
            return self._sum.dense(self._working, self._max_bytes).to(self._dtype)

    @eager
    def norm(self, keep: str = "") -> Tensor:
        """The Frobenius norm over all output indices but those in ``keep``, which the result has in that order."""
        shape, device = [self.shape[dim] for dim in self._dims(keep)], self._sum.device
        require_memory(prod(shape) * self._working.itemsize, device, "The result", "Keep fewer indices.")
        if self._is_empty():
            return torch.zeros(shape, dtype=self._dtype, device=device)
        with full_precision():
            (squares,) = squared_norms([self._square(keep)])
            return safe_sqrt(squares.values).to(self._dtype)

    @eager
    def explain(self, keep: str = "") -> str:
        """The plans that ``dense()`` and ``norm(keep)`` run, with their FLOPs and scratch bytes."""
        lines, budget = [self._einsum.equation], self._sum.budget(self._working, self._max_bytes)
        works: dict[str, Product | EinsumSum] = {"dense": self._sum, "norm": self._square(keep)}
        for name, work in works.items():
            steps, cost = describe(work, budget)
            lines.append(f"{name}: {cost.flops:.3g} FLOPs, {describe_bytes(cost.scratch)} of scratch memory")
            lines += [f"    {step}" for step in steps]
        return Explanation("\n".join(lines))

    def _square(self, keep: str) -> Product:
        return square(self._sum, self._dims(keep), self._working, self._max_bytes)

    def _is_empty(self) -> bool:
        return any(tensor.numel() == 0 for tensor in self._einsum.tensors())

    def _dims(self, keep: str) -> list[int]:
        output, letters = self._einsum.output, keep.replace(" ", "")
        if len(set(letters) & set(output)) != len(letters):
            raise ExgradError(
                f"keep={keep!r} is not a choice among the output indices {''.join(output)!r}. "
                "Name each index to keep once."
            )
        return [output.index(letter) for letter in letters]


@eager
def lazy(equation: str, *operands: Tensor, max_bytes: int = DEFAULT_MAX_BYTES) -> Lazy:
    """An einsum that is evaluated only as far as a question about it requires.

    The equation has one letter per axis, as for ``torch.einsum``, and no ellipsis.

    >>> a, b = torch.ones(4, 300), torch.ones(4, 300)
    >>> lazy("ni,nj->nij", a, b).norm(keep="n").round()  # the (4, 300, 300) array is never formed
    tensor([300., 300., 300., 300.])
    """
    inputs, output = _parse(equation)
    if len(inputs) != len(operands):
        raise ExgradError(
            f"{equation!r} has {len(inputs)} inputs but got {len(operands)}. Pass one tensor for each."
        )
    sizes: dict[str, int] = {}
    for number, (operand, indices) in enumerate(zip(operands, inputs, strict=True)):
        if not isinstance(operand, Tensor) or not operand.is_floating_point():
            found = operand.dtype if isinstance(operand, Tensor) else type(operand).__name__
            raise ExgradError(f"Operand {number} is {found}. Pass a real floating-point tensor.")
        if operand.ndim != len(indices):
            raise ExgradError(
                f"Operand {number} has shape {tuple(operand.shape)} but the indices {''.join(indices)!r}. "
                "Give each axis one letter."
            )
        for index, size in zip(indices, operand.shape, strict=True):
            if sizes.setdefault(index, size) != size:
                raise ExgradError(
                    f"Index {index!r} has length {sizes[index]}, but {size} in operand {number}. "
                    "Axes are not broadcast: expand the operand, or use another letter."
                )
    factors = [_diagonal(operand, indices) for operand, indices in zip(operands, inputs, strict=True)]
    return Lazy(Einsum.of(output, *factors), max_bytes)


def _parse(equation: str) -> tuple[tuple[Indices, ...], Indices]:
    left, arrow, output = equation.replace(" ", "").partition("->")
    letters = left.replace(",", "")
    if not arrow:
        output = "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    if not all(letter.isalpha() for letter in letters + output):
        raise ExgradError(
            f"{equation!r} is not an equation such as 'ij,jk->ik'. Name every axis by one letter."
        )
    if len(set(output) & set(letters)) != len(output):
        raise ExgradError(
            f"The output of {equation!r} repeats an index or has one that no input has. Correct it."
        )
    return tuple(tuple(indices) for indices in left.split(",")), tuple(output)


def _diagonal(operand: Tensor, indices: Indices) -> tuple[Tensor, Indices]:
    """The operand with each repeated index taken along its diagonal."""
    for second, index in enumerate(indices):
        if (first := indices.index(index)) != second:
            others = tuple(name for dim, name in enumerate(indices) if dim not in (first, second))
            return _diagonal(operand.diagonal(0, first, second), (*others, index))
    return operand, indices
