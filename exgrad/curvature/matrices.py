"""What a kind of curvature must provide. ``Curvature`` builds every quantity from it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from exgrad.capture import Capture, Options
from exgrad.capture.slow import SlowReason
from exgrad.curvature.plan import Stage
from exgrad.einsum.expression import Indices
from exgrad.einsum.norms import have_large_factors
from exgrad.einsum.plan import add_up
from exgrad.einsum.product import Product
from exgrad.einsum.reshaping import aligned
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.arguments import report_slow
from exgrad.first_order.trees import Layout
from exgrad.ownership.structure import parameter_views

Arrays: TypeAlias = list[EinsumSum | None]  # one for each parameter; None stands for zero
Vectors: TypeAlias = Sequence[Tensor | EinsumSum | None]  # a parameter's shape, with or without a leading N
EXAMPLES, ENTRIES, BOTH = slice(0, 1), slice(1, None), slice(None)  # which axes of (example, *axes) to keep
# The gradients that one batched pass may handle. Each pass pays for each node, so a long graph of small tensors, such
# as an unrolled recurrence, gets more: under a fixed bound its passes too would grow with its length.
_LEAST_BYTES, _BYTES_PER_NODE, _MOST_BYTES = 2**26, 2**17, 2**31
_MOST_COLUMNS = 256


class DiagonalPart(NamedTuple):
    """A summand of one parameter's diagonal: Σ_column left ⊙ right, or just ``right`` if ``left`` is None."""

    position: int
    left: EinsumSum | None  # (column, example, *axes), or (column, *axes) if it is the same for all examples
    right: EinsumSum

    @classmethod
    def of(cls, position: int, left: EinsumSum, right: EinsumSum) -> DiagonalPart:
        return cls(position, *aligned(left, right, 2, 2))

    def add_to(self, out: Tensor, keep: slice) -> None:
        right = self.right
        if self.left is None:
            add_up(right.keeping(keep).plans(right.budget(out.dtype)), out.view(right.shape[keep]), add=True)
        else:
            self._product(right.indices[1:][keep], out.dtype).run(out.view(right.shape[1:][keep]))

    def by_column(self, columns: range, keep: slice, dtype: torch.dtype) -> Tensor:
        """The summands of these columns, one after the other."""
        assert self.left is not None
        left = self.left.narrow(0, columns.start, len(columns))
        right = left if self.right is self.left else self.right.narrow(0, columns.start, len(columns))
        column, *axes = right.indices
        return self._replace(left=left, right=right)._product((column, *axes[keep]), dtype).run()

    def _product(self, output: Indices, dtype: torch.dtype) -> Product:
        assert self.left is not None
        indices = self.right.indices
        left = indices if self.left.ndim == self.right.ndim else (indices[0], *indices[2:])
        return product(self.left, self.right, (left, indices, output), dtype)


class Samples(NamedTuple):
    """Summands whose total is unbiased for the diagonal. Those that are drawn have a column for each probe."""

    exact: Iterator[DiagonalPart]
    drawn: Iterator[list[DiagonalPart]]  # for one batch of probes after the other
    is_deep: bool = False  # the noise of many nodes adds up in them


class Matrices(ABC):
    """One symmetric matrix for each of ``count`` examples."""

    can_split = False  # whether the call that made them takes ``mixing=``

    def __init__(self, layout: Layout, tensors: Sequence[Tensor], count: int) -> None:
        self.layout, self.tensors, self.count = layout, tensors, count
        self.everything = range(len(tensors))
        self._reported: set[int] = set()

    @abstractmethod
    def products(self, vectors: Vectors) -> Arrays:
        """H_i·v_i, unevaluated."""

    @abstractmethod
    def diagonal(self) -> Iterator[DiagonalPart]: ...

    @abstractmethod
    def samples(self, probes: int, seed: int) -> Samples: ...

    @abstractmethod
    def squared_frobenius(self, position: int | None) -> Tensor:
        """Of the whole matrices, or of one parameter's diagonal blocks."""

    @abstractmethod
    def stages(self, quantity: str) -> list[Stage]:
        """The passes that this quantity takes."""

    @abstractmethod
    def scratch_bytes(self, quantity: str) -> int:
        """Roughly what those passes hold at once."""

    @abstractmethod
    def cheaper_call(self, quantity: str) -> str | None:
        """The approximation to advise in its place."""

    def summed_product(self, vectors: Vectors) -> list[Tensor]:
        """Σ_i H_i·v_i. Vectors that differ between examples go to the ``separated`` matrices."""
        return [
            leaf.zeros() if array is None else leaf.shaped(array.keeping(ENTRIES).dense(leaf.working))
            for leaf, array in zip(self.layout.leaves, self.products(vectors), strict=True)
        ]

    def traces(self) -> Tensor:
        """(example, parameter)."""
        return self.traces_of(self.diagonal())

    def traces_of(self, parts: Iterable[DiagonalPart]) -> Tensor:
        traces = [
            torch.zeros(self.count, dtype=leaf.working, device=leaf.device) for leaf in self.layout.leaves
        ]
        for part in parts:
            part.add_to(traces[part.position], EXAMPLES)
        return torch.stack([trace.to(self.zeros()) for trace in traces], 1)

    def spectral(self, position: int | None) -> Tensor | None:
        """The spectral norms, where they can be had without iterating."""
        return None

    def separated(self) -> list[Matrices]:
        """Matrices for consecutive groups of examples, for the per-example quantities."""
        return [self]

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(self.count, *shape, dtype=self.layout.working, device=self.layout.leaves[0].device)

    def inner(self, arrays: Arrays, leading: int, vectors: Vectors) -> Tensor:
        """⟨array, vector⟩ over all parameters, for each position along the arrays' leading axes."""
        result = self.zeros()
        for array, vector, leaf in zip(arrays, vectors, self.layout.leaves, strict=True):
            if array is None or vector is None:
                continue
            own = 1 if isinstance(vector, EinsumSum) else vector.ndim - len(leaf.shape)
            if isinstance(vector, Tensor):
                entries = vector.detach().to(leaf.device).reshape(array.shape[leading - own :])
                vector = EinsumSum.of(entries, array.indices[leading - own :])
            array, vector = aligned(array, vector, leading, own)
            equation = array.indices, array.indices[leading - own :], array.indices[:leading]
            result = result + product(array, vector, equation, leaf.working).run().to(result.device)
        return result

    def capture(
        self, capture: Capture, seeds: Sequence[Tensor], positions: Sequence[int], columns: bool
    ) -> Arrays:
        """Runs a capture whose targets are the parameters at ``positions``. The others get None."""

        def report(slow: dict[int, SlowReason]) -> None:
            self.report({positions[number]: reason for number, reason in slow.items()})

        found = capture.run(seeds, Options(columns=columns, report=report)).gradients
        by_position = dict(zip(positions, found, strict=True))
        return [by_position.get(position) for position in self.everything]

    def report(self, slow: dict[int, SlowReason]) -> None:
        new = {at: reason for at, reason in slow.items() if at not in self._reported}
        report_slow(new, self.layout, can_split=self.can_split)
        self._reported.update(slow)


def product(
    left: EinsumSum, right: EinsumSum, equation: tuple[Indices, Indices, Indices], dtype: torch.dtype
) -> Product:
    """By the cheaper route, unless multiplying the factors of both sides with each other could overflow."""
    chosen = Product(left, right, equation, dtype)
    risky = chosen.route.factored and left.stored is None and right.stored is None
    sides = [side.tensors() for side in {left, right}]
    return chosen.materialized() if risky and any(have_large_factors(sides, [dtype] * 2)) else chosen


def diagonal_of_columns(arrays: Arrays, signs: Tensor) -> Iterator[DiagonalPart]:
    """That of Σ_c sign_c · u_c · u_cᵀ."""
    positive = bool((signs >= 0).all())
    for position, array in enumerate(arrays):
        if array is not None:
            yield DiagonalPart(position, array if positive else array.scaled(signs), array)


def entries_per_column(capture: Capture) -> int:
    """A pass stops above the views of weights, of which a recurrence has some at every step."""
    graph = capture.graph
    views = [graph.nodes[at] for at in parameter_views(graph.topology) if graph.topology.below[at]]
    return graph.entries() - sum(prod(shape) for node in views for shape in node.shapes)


def columns_per_pass(capture: Capture, itemsize: int, extra_entries: int = 0) -> int:
    each = max(1, (entries_per_column(capture) + extra_entries) * itemsize)
    allowed = min(_MOST_BYTES, max(_LEAST_BYTES, _BYTES_PER_NODE * len(capture.graph.nodes)))
    return max(1, min(_MOST_COLUMNS, allowed // each))


def probes_per_pass(capture: Capture, itemsize: int) -> int:
    """A batched pass is checked by a plain one, which a small batch does not repay."""
    step = columns_per_pass(capture, itemsize)
    return step if step >= 8 else 1
