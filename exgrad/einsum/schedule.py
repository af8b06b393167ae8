"""Turns a network and a contraction order into a list of kernels, and prices it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import opt_einsum
import torch
from torch import Tensor

from exgrad.einsum import lookups, pairs, windows
from exgrad.einsum.cost import Cost
from exgrad.einsum.network import Network
from exgrad.einsum.operands import Operand
from exgrad.einsum.steps import Step, Steps, Value, alignment

Order: TypeAlias = Sequence[tuple[int, ...]]  # opt_einsum's format: pop these positions, append their product
Scratch: TypeAlias = dict[int, Tensor]  # by slot


class Schedule(Steps):
    """The steps for one network. One-hot rows are gathered first and scattered last, around the order."""

    def __init__(
        self, network: Network, dtype: torch.dtype, max_bytes: int, order: Order | None = None
    ) -> None:
        super().__init__(network, dtype, max_bytes)
        identities = [id(operand) for operand in network.operands]
        values = [self.operand(identities.index(id(part)), part, axes) for part, axes in network.factors()]
        values, scatters = lookups.gather_all(self, lookups.unchained(self, values))
        kept = {*network.output, *(index for one_hot in scatters for index in one_hot.indices)}
        values = [
            pairs.summed_alone(
                self, value, kept.union(*(other.indices for other in values if other is not value))
            )
            for value in values
        ]
        self.order = self._find_order(values, kept) if order is None else order
        for positions in self.order:
            result, *others = [values.pop(position) for position in sorted(positions, reverse=True)]
            while others:
                other = others.pop()
                result = windows.contract(
                    self, other, result, kept.union(*(v.indices for v in values + others))
                )
            values.append(result)
        result = self.formed(values[0])
        while scatters:
            one_hot = scatters.pop()
            result = lookups.scatter(
                self, one_hot, result, set(network.output).union(*(s.indices for s in scatters))
            )

        self.result = result.slot
        self.to_output = alignment(result.indices, network.output)
        self.is_view = result.slot < self.first_free_slot
        self.writes_result = not self.is_view and self.to_output.order is None
        self.writes_directly = self.writes_result and self.steps[-1].kernel.writes_directly
        if self.writes_result:
            self.cost = self.cost._replace(scratch=self.cost.scratch - self.last_result_bytes)
        else:
            self.cost = self.cost.beside(Cost(0, 2 * self.bytes(network.output)))

    def run(self, operands: Sequence[Operand]) -> Tensor:
        return self.to_output(self._evaluate(operands, self.steps)[self.result])

    def write(
        self, operands: Sequence[Operand], out: Tensor, add: bool, scratch: Scratch | None = None
    ) -> None:
        """``scratch`` keeps arrays from one call to the next, whose operands must have the same shapes."""
        if self.writes_result:
            values = self._evaluate(operands, self.steps[:-1], scratch)
            kernel, sources = self.steps[-1]
            kernel.write(out, add, *[values[slot] for slot in sources])
        else:
            result = self._evaluate(operands, self.steps, scratch)[self.result]
            (out.add_ if add else out.copy_)(self.to_output(result))

    @staticmethod
    def _evaluate(
        operands: Sequence[Operand], steps: Sequence[Step], scratch: Scratch | None = None
    ) -> list[Any]:
        values: list[Any] = list(operands)
        for slot, (kernel, sources) in enumerate(steps, len(values)):
            inputs = [values[source] for source in sources]
            if scratch and slot in scratch:
                kernel.write(result := scratch[slot], False, *inputs)
            else:
                result = kernel(*inputs)
                if scratch is not None and kernel.writes_directly:
                    scratch[slot] = result
            values.append(result)
        return values

    def _find_order(self, values: list[Value], kept: set[str]) -> Order:
        if len(values) < 3:
            return [tuple(range(len(values)))]
        # An index of length one gives the search nothing to go by, so all count as at least two.
        letters = {index: opt_einsum.get_symbol(number) for number, index in enumerate(self.sizes)}
        inputs = ["".join(letters[index] for index in value.indices) for value in values]
        output = "".join(
            letter for index, letter in letters.items() if index in kept and letter in "".join(inputs)
        )
        shapes = [tuple(max(2, self.sizes[index]) for index in value.indices) for value in values]
        order: Order
        order, _ = opt_einsum.contract_path(
            f"{','.join(inputs)}->{output}", *shapes, shapes=True, optimize="auto"
        )
        return order
