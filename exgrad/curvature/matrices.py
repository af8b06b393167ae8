"""What a kind of curvature must provide. ``Curvature`` builds every quantity from it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from exgrad.capture import Capture, Options
from exgrad.capture.slow import SlowReason
from exgrad.curvature.cost import Stage
from exgrad.curvature.summands import ENTRIES, EXAMPLES, Arrays, Summand, product
from exgrad.einsum.norms import square, squared_norms
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.arguments import report_slow
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.trees import Layout
from exgrad.flat import FlatSpace
from exgrad.ownership.owners import ONE_EACH
from exgrad.solvers.lanczos import spectral_norms
from exgrad.solvers.operators import Operators

Vectors: TypeAlias = Mapping[int, Tensor | EinsumSum]  # as ``Arrays``, with or without a leading N


class Samples(NamedTuple):
    """Summands whose total is unbiased for the diagonal."""

    exact: Iterable[Summand]
    draw: Callable[[slice], list[Summand]] = lambda _: []  # with a column for each of these probes
    step: int = 1  # the probes that one pass can take
    is_deep: bool = False  # the noise of many nodes adds up in them


class Matrices(ABC):
    """One symmetric matrix for each of ``count`` examples. A *position* is a parameter's number in ``wrt``."""

    can_split = False  # whether the call that made them takes ``mixing=``

    def __init__(self, layout: Layout, tensors: Sequence[Tensor], count: int) -> None:
        self.layout, self.tensors, self.count = layout, tensors, count
        self.leaves, self.everything = layout.leaves, range(len(tensors))
        self.dtype, self.device = layout.working, layout.leaves[0].device
        self._reported: set[int] = set()

    @abstractmethod
    def products(self, vectors: Vectors) -> Arrays:
        """H_i·v_i, unevaluated."""

    @abstractmethod
    def diagonal(self) -> Iterator[Summand]: ...

    @abstractmethod
    def samples(self, probes: int, seed: int) -> Samples: ...

    @abstractmethod
    def squared_frobenius(self, positions: Sequence[int]) -> Tensor:
        """Of the diagonal block that these parameters span."""

    @abstractmethod
    def stages(self, quantity: str) -> list[Stage]:
        """The passes that this quantity takes."""

    @abstractmethod
    def scratch_bytes(self, quantity: str) -> int:
        """Roughly what those passes hold at once."""

    @abstractmethod
    def cheaper_call(self, quantity: str) -> str | None:
        """The approximation to advise instead."""

    def groups(self) -> list[tuple[slice, Matrices]]:
        """Consecutive examples and their matrices, for the per-example quantities."""
        return [(slice(0, self.count), self)]

    def products_by_group(self, vectors: Vectors) -> list[Gradients]:
        return [group.gradients(group.products(self.share(vectors, rows))) for rows, group in self.groups()]

    def share(self, vectors: Vectors, rows: slice) -> Vectors:
        """What these examples get."""
        count = rows.stop - rows.start
        stacks = self.stacks(vectors) if count < self.count else []
        return {**vectors, **{at: vectors[at].narrow(0, rows.start, count) for at in stacks}}

    def summed_product(self, vectors: Vectors) -> dict[int, Tensor]:
        """Σ_i H_i·v_i. Vectors that differ between examples go to the ``groups``."""
        arrays = self.products(vectors)
        return {
            at: leaf.shaped(arrays[at].keeping(ENTRIES).dense(leaf.working)) if at in arrays else leaf.zeros()
            for at, leaf in enumerate(self.leaves)
        }

    def traces(self) -> Tensor:
        """(example, parameter)."""
        return self.traces_of(self.diagonal())

    def traces_of(self, summands: Iterable[Summand]) -> Tensor:
        traces = [torch.zeros(self.count, dtype=leaf.working, device=leaf.device) for leaf in self.leaves]
        for summand in summands:
            summand.add_to(traces[summand.position], EXAMPLES)
        return torch.stack([trace.to(self.device, self.dtype) for trace in traces], 1)

    def spectral_norms(self, positions: Sequence[int]) -> Tensor:
        space = FlatSpace({at: self.leaves[at] for at in positions})

        def times(vectors: Tensor) -> Tensor:
            products: Tensor = self.gradients(self.products(space.unflatten(vectors)), positions).flat()
            return products

        operators = Operators(times, self.count, space.size, space.dtype, space.device)
        return spectral_norms(operators).to(self.device, self.dtype) if space.size else self.zeros()

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(self.count, *shape, dtype=self.dtype, device=self.device)

    def gradients(self, arrays: Arrays, positions: Sequence[int] = (), count: int | None = None) -> Gradients:
        positions = positions or self.everything
        layout = self.layout._replace(leaves=tuple(self.leaves[at] for at in positions))
        return Gradients._of(layout, [arrays.get(at) for at in positions], count or self.count)

    def inner(self, arrays: Arrays, vectors: Vectors, leading: str = "n") -> Tensor:
        """⟨array, vector⟩ over all parameters, with the arrays' ``leading`` axes."""
        result, stacks = self.zeros(), self.stacks(vectors)
        for at in sorted(arrays.keys() & vectors.keys()):
            array, vector, own = arrays[at], vectors[at], "n" if at in stacks else ""
            if isinstance(vector, Tensor):
                shared = slice(len(leading) - len(own), None)
                entries = vector.detach().to(self.leaves[at].device).reshape(array.shape[shared])
                vector = EinsumSum.of(entries, array.indices[shared])
            result = result + self.contract(f"{leading},{own}->{leading}", at, array, vector)
        return result

    def contract(self, equation: str, position: int, left: EinsumSum, right: EinsumSum) -> Tensor:
        """The ``product`` of two of this parameter's arrays, on the device of results."""
        return product(equation, left, right, self.leaves[position].working).to(self.device)

    def squared_norms(self, arrays: Arrays, kept: Sequence[int]) -> dict[int, Tensor]:
        found = squared_norms([square(array, kept, self.leaves[at].working) for at, array in arrays.items()])
        return {at: squares.values.to(self.device) for at, squares in zip(arrays, found, strict=True)}

    def slopes(
        self, gradients: Arrays, vectors: Vectors, targets: Sequence[Tensor]
    ) -> tuple[Capture, Tensor]:
        """A capture of the numbers ⟨g_i, v_i⟩, for gradients that have a graph, and ones to seed it with."""
        with torch.enable_grad():
            slopes = self.inner(gradients, vectors)
        return Capture([slopes], [ONE_EACH], self.count, targets), torch.ones_like(slopes)

    def run(
        self, capture: Capture, seeds: Sequence[Tensor], positions: Sequence[int], **options: bool
    ) -> Arrays:
        """Of a capture whose targets are the parameters at ``positions``."""

        def report(slow: dict[int, SlowReason]) -> None:
            self.report({positions[number]: reason for number, reason in slow.items()})

        found = capture.run(seeds, Options(**options, report=report)).gradients
        return {at: array for at, array in zip(positions, found, strict=True) if array is not None}

    def report(self, slow: dict[int, SlowReason]) -> None:
        new = {at: reason for at, reason in slow.items() if at not in self._reported}
        report_slow(new, self.layout, can_split=self.can_split)
        self._reported.update(slow)

    def stacks(self, vectors: Vectors) -> list[int]:
        """The positions of those that have a leading N."""
        return [at for at, v in vectors.items() if isinstance(v, EinsumSum) or v.ndim > self.tensors[at].ndim]
