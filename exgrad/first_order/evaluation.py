"""The quantities over all the parameters, as lists by position, with the guards on their precision."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar

import torch
from torch import Tensor

from exgrad.einsum.memory import allocate
from exgrad.einsum.product import Product, can_cancel, is_cancelled, root, squared_norms
from exgrad.einsum.template import Filled, tensors_in
from exgrad.einsum.total import Total
from exgrad.first_order import quantities
from exgrad.first_order.quantities import Part
from exgrad.first_order.trees import Layout
from exgrad.recording import Deviation

# By position: the squared norms, and whether the factored route failed them.
Squares: TypeAlias = dict[int, tuple[Tensor, bool]]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _recorded(
    method: Callable[Concatenate[Evaluation, Arguments], Result],
) -> Callable[Concatenate[Evaluation, Arguments], Result]:
    """For a method whose arguments are flags. Where the capture was recorded, its work is recorded too."""

    @functools.wraps(method)
    def run(self: Evaluation, /, *args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        totals, known = self.totals, self.squares
        if not isinstance(totals, Filled):
            return method(self, *args, **keywords)

        def compute(inputs: list[Tensor]) -> tuple[Result, Squares]:
            twin = Evaluation(self.layout, totals.template.fill(inputs), self.count, self.max_bytes)
            given = zip(known, inputs[len(totals.tensors) :], strict=True)
            twin.squares = {position: (square, known[position][1]) for position, square in given}
            return method(twin, *args, **keywords), twin.squares

        leaves = [leaf[1:] for leaf in self.layout.leaves]  # without their names
        flags = [(position, failed) for position, (_, failed) in known.items()]
        memo = totals.template.memos[method, args, *keywords.items(), self.max_bytes, *leaves, *flags]
        with suppress(Deviation):
            result, self.squares = memo.call(
                compute, [*totals.tensors, *[pair[0] for pair in known.values()]]
            )
            return result
        return method(self, *args, **keywords)

    return run


class Evaluation:
    def __init__(self, layout: Layout, totals: Sequence[Total | None], count: int, max_bytes: int) -> None:
        self.layout, self.totals, self.count, self.max_bytes = layout, totals, count, max_bytes
        self.squares: Squares = {}  # kept for clipping, and for the guards of other quantities

    @functools.cached_property
    def parts(self) -> dict[int, Part]:
        return {
            position: Part(leaf, total, self.max_bytes)
            for position, (leaf, total) in enumerate(zip(self.layout.leaves, self.totals, strict=True))
            if total is not None
        }

    @property
    def _is_differentiable(self) -> bool:
        return torch.is_grad_enabled() and self._has_graph

    @property
    def _has_graph(self) -> bool:
        return any(tensor.requires_grad for tensor in tensors_in(self.totals))

    @_recorded
    def norms(self) -> Tensor:
        squares = self._squares_of(list(self.parts))
        return root(self.added([squares[position][0] for position in self.parts], self.count))

    @_recorded
    def norms_by_parameter(self) -> list[Tensor]:
        squares = self._squares_of(list(self.parts))
        return [
            root(squares[position][0]) if position in squares else self.added([], self.count)
            for position in range(len(self.totals))
        ]

    @_recorded
    def sums(self, averaged: bool) -> list[Tensor]:
        return self._each(lambda _, part: self.averaged(_sum(part)) if averaged else _sum(part))

    @_recorded
    def second_moments(self) -> list[Tensor]:
        return self._each(
            lambda position, _: self.averaged(_squares(self.safely(position, quantities.squares)))
        )

    @_recorded
    def moments(self) -> tuple[list[Tensor], list[Tensor]]:
        pairs = {position: self._moments(position) for position in self.parts}
        return self._each(lambda at, _: pairs[at][0]), self._each(lambda at, _: pairs[at][1])

    def variances(self) -> list[Tensor]:
        return self._each(self._variance)

    @_recorded
    def own_gram(self) -> Tensor:
        return self.gram(self)

    def gram(self, other: Evaluation) -> Tensor:
        result = self.added([], self.count, other.count)
        for position in sorted(self.parts.keys() & other.parts.keys()):
            theirs, device = other.parts[position].total, self.parts[position].leaf.device
            theirs = theirs if theirs.device == device else theirs.map(lambda tensor: tensor.to(device))  # noqa: B023
            product = self.safely(position, functools.partial(quantities.gram, other=theirs), other)
            result += product.run().to(result.device)
        return result

    @_recorded
    def stacks(self) -> list[Tensor]:
        if self._is_differentiable:
            return self._each(lambda _, part: part.total.form(part.leaf.working, self.max_bytes), self.count)
        buffers = [
            allocate((self.count, *leaf.shape), leaf.dtype, leaf.device) for leaf in self.layout.leaves
        ]
        self.write(buffers)
        return buffers

    @_recorded
    def flat(self, dtype: torch.dtype) -> Tensor:
        layout = self.layout
        if self._is_differentiable:
            return layout.flatten(self.stacks(), self.count).to(dtype)
        result = allocate((self.count, layout.size), dtype, layout.leaves[0].device)
        windows = zip(result.split([leaf.size for leaf in layout.leaves], 1), layout.leaves, strict=True)
        self.write([window.view(self.count, *leaf.shape) for window, leaf in windows])
        return result

    def write(self, buffers: Sequence[Tensor]) -> None:
        for position, buffer in enumerate(buffers):
            if (part := self.parts.get(position)) is None:
                buffer.zero_()
            else:
                part.total.write(part.leaf.working, self.max_bytes, buffer)

    def safely(
        self, position: int, make: Callable[[Part], Product], other: Evaluation | None = None
    ) -> Product:
        """The planner's choice, unless that is the factored route and the gradients cancel."""
        product = make(self.parts[position])
        if product.route.factored and any(
            can_cancel(side.parts[position].total) and side._squares_of([position])[position][1]
            for side in {self, other or self}
        ):
            return make(self.parts[position]._replace(formed=True))
        return product

    def added(self, pieces: Sequence[Tensor], *shape: int) -> Tensor:
        device = self.layout.leaves[0].device
        if not pieces:
            return torch.zeros(shape, dtype=self.layout.working, device=device)
        return torch.stack([piece if piece.device == device else piece.to(device) for piece in pieces]).sum(0)

    def averaged(self, fresh: Tensor) -> Tensor:
        return fresh / self.count if fresh.requires_grad else fresh.div_(self.count)

    def _each(self, compute: Callable[[int, Part], Tensor], *leading: int) -> list[Tensor]:
        return [
            leaf.shaped(compute(at, self.parts[at]), *leading) if at in self.parts else leaf.zeros(*leading)
            for at, leaf in enumerate(self.layout.leaves)
        ]

    def _squares_of(self, positions: Sequence[int]) -> Mapping[int, tuple[Tensor, bool]]:
        # What was computed under no_grad cannot serve a later call that wants a graph.
        known = self.squares if torch.is_grad_enabled() or not self._has_graph else dict(self.squares)
        parts = {position: self.parts[position] for position in positions if position not in known}
        products = [quantities.squared_norms(part) for part in parts.values()]
        known.update(zip(parts, squared_norms(products), strict=True))
        return known

    def _moments(self, position: int) -> tuple[Tensor, Tensor]:
        part, product = self.parts[position], self.safely(position, quantities.squares)
        if product.route.factored or part.total.requires_grad or part.total.stored is not None:
            total, squares = _sum(part), _squares(product)
        else:
            squares, total = quantities.squares_and_sum(product)
        return self.averaged(total), self.averaged(squares)

    def _variance(self, position: int, part: Part) -> Tensor:
        mean, moment = self._moments(position)
        variance = moment - mean.square()
        if is_cancelled(variance, moment).any():  # similar gradients: centre them before squaring
            with torch.no_grad():
                centred, _ = quantities.squares_and_sum(quantities.squares(part._replace(formed=True)), mean)
            return self.averaged(centred) + (variance - variance.detach())
        return variance


def _sum(part: Part) -> Tensor:
    return part.total.summed(0).form(part.leaf.working, part.max_bytes)


def _squares(product: Product) -> Tensor:
    squares = product.run()
    may_be_negative = product.route.factored and can_cancel(product.left) and not squares.requires_grad
    return squares.clamp_min_(0) if may_be_negative else squares
