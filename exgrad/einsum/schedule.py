"""Turns an einsum and a contraction order into a flat list of kernels, and prices it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from opt_einsum import paths
from torch import Tensor

from exgrad.einsum import one_hot, pairs, patches
from exgrad.einsum.cost import Budget, Cost
from exgrad.einsum.expression import Einsum
from exgrad.einsum.operands import Operand
from exgrad.einsum.steps import Step, Steps, Value, line_up, put

Order: TypeAlias = Sequence[tuple[int, ...]]  # opt_einsum's format: pop these positions, append their product


class Schedule:
    """The steps for one einsum. One-hot rows are gathered first and scattered last, around the order."""

    def __init__(self, einsum: Einsum, budget: Budget, order: Order | None = None) -> None:
        steps = Steps(einsum, budget)
        identities = [id(operand) for operand in einsum.operands]
        values = [steps.operand(identities.index(id(part)), part, axes) for part, axes in einsum.factors()]
        values, scatters = one_hot.gather_all(steps, values)
        kept = _needed(set(einsum.output), scatters)
        values = [pairs.summed_alone(steps, value, _needed(kept, values, but=value)) for value in values]
        self.order = _best_order(values, kept, steps.sizes) if order is None else order
        for positions in self.order:
            result, *others = [values.pop(position) for position in sorted(positions, reverse=True)]
            while others:
                result = patches.contract(steps, others.pop(), result, _needed(kept, values + others))
            values.append(result)
        result = steps.materialized(values[0])
        while scatters:
            result = one_hot.scatter(steps, scatters.pop(), result, _needed(set(einsum.output), scatters))

        self.steps = list(steps.steps.values())
        self._result = result.register
        self._to_output = line_up(result.indices, einsum.output)
        # Whether the last kernel's own result is the output, and not a view of it or of an operand.
        self.makes_result = bool(self.steps) and result.indices == einsum.output
        if self.makes_result:
            self.cost = steps.total_cost().beside(Cost(scratch=-self.steps[-1].result_bytes))
        else:
            self.cost = steps.total_cost().beside(Cost(0, 2 * steps.bytes(einsum.output)))

    def run(self, operands: Sequence[Operand]) -> Tensor:
        return self._to_output(_evaluate(operands, self.steps)[self._result])

    def write(self, operands: Sequence[Operand], out: Tensor, add: bool) -> None:
        if self.makes_result and (last := self.steps[-1]).write:
            registers = _evaluate(operands, self.steps[:-1])
            last.write(out, add, *[registers[register] for register in last.inputs])
        else:
            put(out, add, self.run(operands))


def _best_order(values: list[Value], kept: set[str], sizes: dict[str, int]) -> Order:
    if len(values) < 3:
        return [tuple(range(len(values)))]
    inputs = [frozenset(value.indices) for value in values]
    # An index of length one gives the search nothing to go by, so all count as at least two.
    sizes = {index: max(2, size) for index, size in sizes.items()}
    order: Order = paths.auto(inputs, frozenset(kept), sizes)
    return order


def _needed(kept: set[str], values: Sequence[Value], but: Value | None = None) -> set[str]:
    return kept.union(*(value.indices for value in values if value is not but))


def _evaluate(operands: Sequence[Operand], steps: Sequence[Step]) -> list[Any]:
    registers: list[Any] = list(operands)
    for step in steps:
        registers.append(step.kernel(*map(registers.__getitem__, step.inputs)))
    return registers
