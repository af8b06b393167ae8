"""Turns an einsum and a contraction order into a flat list of kernels, and prices it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import opt_einsum
from torch import Tensor

from exgrad.einsum import one_hot, pairs, patches
from exgrad.einsum.cost import Budget, Cost
from exgrad.einsum.expression import Einsum
from exgrad.einsum.operands import Operand
from exgrad.einsum.steps import Alignment, Step, Steps, Value

Order: TypeAlias = Sequence[tuple[int, ...]]  # opt_einsum's format: pop these positions, append their product
Scratch: TypeAlias = dict[int, Tensor]  # by register


class Schedule(Steps):
    """The steps for one einsum. One-hot rows are gathered first and scattered last, around the order."""

    def __init__(self, einsum: Einsum, budget: Budget, order: Order | None = None) -> None:
        super().__init__(einsum, budget)
        identities = [id(operand) for operand in einsum.operands]
        values = [self.operand(identities.index(id(part)), part, axes) for part, axes in einsum.factors()]
        values, scatters = one_hot.gather_all(self, values)
        kept = _needed(set(einsum.output), scatters)
        values = [
            pairs.summed_alone(self, value, _needed(kept, [other for other in values if other is not value]))
            for value in values
        ]
        self.order = self._find_order(values, kept) if order is None else order
        for positions in self.order:
            result, *others = [values.pop(position) for position in sorted(positions, reverse=True)]
            while others:
                result = patches.contract(self, others.pop(), result, _needed(kept, values + others))
            values.append(result)
        result = self.materialized(values[0])
        while scatters:
            result = one_hot.scatter(self, scatters.pop(), result, _needed(set(einsum.output), scatters))

        self._result, self._to_output = result.register, Alignment.of(result.indices, einsum.output)
        # Whether the last kernel's own result is the output, and not a view of it or of an operand.
        self.writes_result = result.register >= self.first_free_register and self._to_output.order is None
        self.writes_directly = self.writes_result and self.steps[-1].kernel.writes_directly
        if self.writes_result:
            self.cost = self.cost._replace(scratch=self.cost.scratch - self.last_result_bytes)
        else:
            self.cost = self.cost.beside(Cost(0, 2 * self.bytes(einsum.output)))

    def run(self, operands: Sequence[Operand]) -> Tensor:
        result: Tensor = _evaluate(operands, self.steps)[self._result]
        return result if self.writes_result else self._to_output(result)

    def write(
        self, operands: Sequence[Operand], out: Tensor, add: bool, scratch: Scratch | None = None
    ) -> None:
        """``scratch`` keeps arrays from one call to the next, whose operands must have the same shapes."""
        if self.writes_result:
            registers, (kernel, inputs) = _evaluate(operands, self.steps[:-1], scratch), self.steps[-1]
            kernel.write(out, add, *map(registers.__getitem__, inputs))
        else:
            result = _evaluate(operands, self.steps, scratch)[self._result]
            (out.add_ if add else out.copy_)(self._to_output(result))

    def _find_order(self, values: list[Value], kept: set[str]) -> Order:
        if len(values) < 3:
            return [tuple(range(len(values)))]
        letters = {index: opt_einsum.get_symbol(number) for number, index in enumerate(self.sizes)}
        inputs = ",".join("".join(letters[index] for index in value.indices) for value in values)
        output = "".join(letter for index, letter in letters.items() if index in kept and letter in inputs)
        # An index of length one gives the search nothing to go by, so all count as at least two.
        shapes = [tuple(max(2, self.sizes[index]) for index in value.indices) for value in values]
        order: Order = opt_einsum.contract_path(f"{inputs}->{output}", *shapes, shapes=True, optimize="auto")[
            0
        ]
        return order


def _needed(kept: set[str], others: Sequence[Value]) -> set[str]:
    return kept.union(*(value.indices for value in others))


def _evaluate(
    operands: Sequence[Operand], steps: Sequence[Step], scratch: Scratch | None = None
) -> list[Any]:
    registers: list[Any] = list(operands)
    read = registers.__getitem__
    for kernel, inputs in steps:
        if scratch and len(registers) in scratch:
            kernel.write(result := scratch[len(registers)], False, *map(read, inputs))
        else:
            result = kernel(*map(read, inputs))
            if scratch is not None and kernel.writes_directly:
                scratch[len(registers)] = result
        registers.append(result)
    return registers
