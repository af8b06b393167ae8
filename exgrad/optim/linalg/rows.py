"""A matrix U whose rows are per-example gradients, with a column per parameter entry. Vectors are flat float64."""

from collections.abc import Iterator
from itertools import accumulate, combinations_with_replacement, pairwise

import torch
from torch import Tensor

from exgrad import Gradients
from exgrad.checks import float64_device
from exgrad.data import Ranks
from exgrad.flat import FlatSpace
from exgrad.optim.engine.slots import Tree

MAX_BYTES = 2**28
# Forming the rows of a wide matrix multiplies its cost by about a layer's width. This is some seconds of a CPU.
_AFFORDABLE_PRODUCTS = 5e10


class Float64Space(FlatSpace):
    """Flat float64 vectors, whose trees have at least single precision. The model's is `eps`."""

    def __init__(self, parameters: Tree) -> None:
        self.in_model = FlatSpace(parameters)  # on the model's device, and in its precision
        super().__init__(parameters, torch.float64, float64_device(self.in_model.device))
        self.eps = torch.finfo(self.precision).eps

    def unflatten(self, vectors: Tensor, *, widened: bool = True) -> Tree:
        return super().unflatten(vectors, widened=widened)


class Rows:
    """U as the factored gradients of several calls, in the model's precision. No row is ever formed."""

    def __init__(self, pieces: list[Gradients], space: Float64Space) -> None:
        self.pieces, self.space = pieces, space
        self._spans = [slice(*span) for span in pairwise(accumulate(map(len, pieces), initial=0))]

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    @property
    def gain_by_forming(self) -> bool:
        """A Gram matrix in float32 hides all singular values below 3e-4 of the largest."""
        is_coarse = self.space.precision != torch.float64
        return is_coarse and len(self) ** 2 * self.space.size <= _AFFORDABLE_PRODUCTS

    def stretch(self, factors: Tensor) -> None:
        """Multiply each column by its number. Only a parameter whose numbers are equal stays factored."""
        tree = self.space.unflatten(factors)
        tree |= {name: part.max() for name, part in tree.items() if part.numel() and part.min() == part.max()}
        self.pieces = [piece._times(tree) for piece in self.pieces]

    def column_squares(self) -> Tensor:
        """The diagonal of UᵀU."""
        return sum((len(g) * self.space.flatten(g.second_moment()) for g in self.pieces), self.space.zeros())

    def times(self, vector: Tensor) -> Tensor:
        """U v."""
        tree = self.space.unflatten(vector)
        return torch.cat([piece.dot(tree).to(vector.device).double() for piece in self.pieces])

    def combine(self, weights: Tensor) -> Tensor:
        """Uᵀ w."""
        total = self.space.zeros()
        for piece, span in zip(self.pieces, self._spans, strict=True):
            self.space.add_(total, piece.sum(weights[span].to(self.space.in_model.dtype)))
        return total

    def gram(self, ranks: Ranks) -> Tensor:
        """U Uᵀ. Every rank holds all rows, and computes its share of the blocks."""
        gram = torch.zeros(len(self), len(self), dtype=torch.float64, device=self.space.device)
        # A block on the diagonal is the cheaper kind, so those are dealt out last.
        pairs = sorted(combinations_with_replacement(range(len(self.pieces)), 2), key=lambda p: p[0] == p[1])
        blocks = [gram[self._spans[first], self._spans[second]] for first, second in pairs]
        for pair, block in list(zip(pairs, blocks, strict=True))[ranks.rank :: ranks.size]:
            block.copy_(self._products(*pair).to(block.device))
        ranks.sum_(blocks)
        return gram.triu_().add_(gram.triu(1).T)

    def _products(self, first: int, second: int) -> Tensor:
        return self.pieces[first].gram(None if first == second else self.pieces[second])


class FormedRows(Rows):
    """U in float64, whatever the model's precision. If it exceeds `max_bytes`, each use forms it chunk by chunk."""

    def __init__(self, rows: Rows, max_bytes: int = MAX_BYTES) -> None:
        height = max(1, max_bytes // (8 * rows.space.size))
        chunks = [
            piece if len(piece) <= height else piece[start : start + height]
            for piece in rows.pieces
            for start in range(0, len(piece), height)
        ]
        super().__init__(chunks, rows.space)
        self._factors: Tensor | None = None
        self._kept: list[Tensor] = []
        if len(self) <= height:
            self._kept = [self._formed(at) for at in range(len(chunks))]

    def stretch(self, factors: Tensor) -> None:
        self._factors = factors
        for chunk in self._kept:
            chunk.mul_(factors)

    def column_squares(self) -> Tensor:
        return sum((chunk.square().sum(0) for _, chunk in self._chunks()), self.space.zeros())

    def times(self, vector: Tensor) -> Tensor:
        return torch.cat([vector[:0], *(chunk @ vector for _, chunk in self._chunks())])

    def combine(self, weights: Tensor) -> Tensor:
        return sum((weights[span] @ chunk for span, chunk in self._chunks()), self.space.zeros())

    def normal_matrix(self, weights: Tensor | None) -> Tensor:
        """Uᵀ diag(weights) U."""
        size = self.space.size
        total = self.space.zeros(size)
        for span, chunk in self._chunks():
            weighted = chunk if weights is None else chunk * weights[span, None]
            # torch has no symmetric product. Leaving out what lies below four bands saves 3/8 of the work.
            for start in range(0, size, band := max(128, -(-size // 4))):
                rows = slice(start, start + band)
                total[rows, start:].addmm_(weighted[:, rows].T, chunk[:, start:])
        return total.triu_().add_(total.triu(1).T)

    def _products(self, first: int, second: int) -> Tensor:
        ours = self._formed(first)
        return ours @ (ours if first == second else self._formed(second)).T

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        return ((span, self._formed(at)) for at, span in enumerate(self._spans))

    def _formed(self, at: int) -> Tensor:
        if self._kept:
            return self._kept[at]
        chunk = self.pieces[at].flat().to(self.space.device).double()
        return chunk if self._factors is None else chunk * self._factors
