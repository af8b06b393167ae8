"""A matrix U whose rows are per-example gradients, with a column per parameter entry. Vectors are flat float64."""

from collections.abc import Iterator
from itertools import accumulate, combinations_with_replacement, pairwise

import torch
from torch import Tensor

from exgrad import Gradients
from exgrad.checks import float64_device
from exgrad.data import Ranks
from exgrad.flat import FlatSpace
from exgrad.optim.engine.trees import Tree

MAX_BYTES = 2**28
# Forming the rows of a wide matrix multiplies its cost by about a layer's width. This is some seconds of a CPU.
_AFFORDABLE_PRODUCTS = 5e10


class Columns(FlatSpace):
    """Flat float64 vectors, whose trees have at least single precision."""

    def __init__(self, parameters: Tree) -> None:
        self.in_model = FlatSpace(parameters)  # on the model's device, and in its precision
        super().__init__(parameters, torch.float64, float64_device(self.in_model.device))
        self.eps = torch.finfo(self.precision).eps

    def unflatten(self, vectors: Tensor, *, widened: bool = True) -> Tree:
        return super().unflatten(vectors, widened=widened)


class Rows:
    """U as the factored gradients of several calls, in the model's precision. No row is ever formed.

    `stretch` multiplies each column by a number. A parameter whose numbers differ has its columns formed.
    """

    def __init__(self, pieces: list[Gradients], columns: Columns) -> None:
        self.columns, self._pieces = columns, pieces
        self.stretch = torch.ones(columns.size, dtype=torch.float64, device=columns.device)
        self._spans = _spans([len(piece) for piece in pieces])

    def __len__(self) -> int:
        return sum(map(len, self._pieces))

    @property
    def can_be_formed(self) -> bool:
        return len(self) ** 2 * self.columns.size <= _AFFORDABLE_PRODUCTS

    def stretch_by(self, factors: Tensor) -> None:
        self.stretch = self.stretch * factors

    def column_squares(self) -> Tensor:
        """The diagonal of UᵀU."""
        parts = (len(piece) * self.columns.flatten(piece.second_moment()) for piece in self._pieces)
        return sum(parts, torch.zeros_like(self.stretch)) * self.stretch.square()

    def times(self, vector: Tensor) -> Tensor:
        """U v."""
        tree = self.columns.unflatten(vector * self.stretch)
        return torch.cat([piece.dot(tree).to(vector.device).double() for piece in self._pieces])

    def combine(self, weights: Tensor) -> Tensor:
        """Uᵀ w."""
        total = torch.zeros_like(self.stretch)
        for piece, span in zip(self._pieces, self._spans, strict=True):
            total += self.columns.flatten(piece.sum(weights[span].to(self.columns.in_model.dtype)))
        return total.mul_(self.stretch)

    def gram(self, ranks: Ranks) -> Tensor:
        """U Uᵀ. Every rank holds all rows, and computes its share of the blocks."""
        gram = self.stretch.new_zeros(len(self), len(self))
        # A block on the diagonal is the cheaper kind, so those are dealt out last.
        pairs = sorted(combinations_with_replacement(range(len(self._pieces)), 2), key=lambda p: p[0] == p[1])
        blocks = [gram[self._spans[first], self._spans[second]] for first, second in pairs]
        for pair, block in list(zip(pairs, blocks, strict=True))[ranks.rank :: ranks.size]:
            self._add_products(block, *pair)
        ranks.sum_(blocks)
        return gram.triu_().add_(gram.triu(1).T)

    def _add_products(self, block: Tensor, first: int, second: int) -> None:
        ours, theirs = self._pieces[first], self._pieces[second]
        if (self.stretch == self.stretch[0]).all():
            block.addcmul_(
                ours.gram(None if first == second else theirs).to(block.device), self.stretch[0] ** 2
            )
            return
        for name, factors in zip(
            self.columns.parameters, self.stretch.split(self.columns.sizes), strict=True
        ):
            left, right = ours.select([name]), theirs.select([name])
            if factors.numel() and (factors == factors[0]).all():
                block.addcmul_(
                    left.gram(None if first == second else right).to(block.device), factors[0] ** 2
                )
            else:
                block.addmm_(
                    left.flat().to(block.device) * factors**2, right.flat().to(block.device).double().T
                )


class FormedRows(Rows):
    """U in float64, whatever the model's precision. If it exceeds `max_bytes`, each use forms it chunk by chunk."""

    def __init__(self, pieces: list[Gradients], columns: Columns, max_bytes: int = MAX_BYTES) -> None:
        height = max(1, max_bytes // (8 * columns.size))
        chunks = [
            piece if len(piece) <= height else piece[start : start + height]
            for piece in pieces
            for start in range(0, len(piece), height)
        ]
        super().__init__(chunks, columns)
        self._is_stretched = False
        self._kept: list[Tensor] = []
        if len(self) <= height:
            self._kept = [self._formed(at) for at in range(len(chunks))]

    def stretch_by(self, factors: Tensor) -> None:
        super().stretch_by(factors)
        self._is_stretched = True
        for chunk in self._kept:
            chunk.mul_(factors)

    def column_squares(self) -> Tensor:
        return sum((chunk.square().sum(0) for _, chunk in self._chunks()), torch.zeros_like(self.stretch))

    def times(self, vector: Tensor) -> Tensor:
        return torch.cat([vector[:0], *(chunk @ vector for _, chunk in self._chunks())])

    def combine(self, weights: Tensor) -> Tensor:
        total = torch.zeros_like(self.stretch)
        for span, chunk in self._chunks():
            total.addmv_(chunk.T, weights[span])
        return total

    def normal_matrix(self, weights: Tensor | None) -> Tensor:
        """Uᵀ diag(weights) U."""
        size = self.columns.size
        total = self.stretch.new_zeros(size, size)
        for span, chunk in self._chunks():
            weighted = chunk if weights is None else chunk * weights[span, None]
            # torch has no symmetric product. Leaving out what lies below four bands saves 3/8 of the work.
            for start in range(0, size, band := max(128, -(-size // 4))):
                rows = slice(start, start + band)
                total[rows, start:].addmm_(weighted[:, rows].T, chunk[:, start:])
        return total.triu_().add_(total.triu(1).T)

    def _add_products(self, block: Tensor, first: int, second: int) -> None:
        ours = self._formed(first)
        block.addmm_(ours, (ours if first == second else self._formed(second)).T)

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        return ((span, self._formed(at)) for at, span in enumerate(self._spans))

    def _formed(self, at: int) -> Tensor:
        if self._kept:
            return self._kept[at]
        chunk = self._pieces[at].flat().to(self.columns.device).double()
        return chunk * self.stretch if self._is_stretched else chunk


def _spans(lengths: list[int]) -> list[slice]:
    return [slice(*span) for span in pairwise(accumulate(lengths, initial=0))]
