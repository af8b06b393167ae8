"""Products with H = mean H_i, and with polynomials in the H_i, one batch of examples at a time."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import TypeVar

import torch
from torch import Tensor

from exgrad import Curvature, hessians
from exgrad.data import Batch
from exgrad.sharpness.landscape import Landscape
from exgrad.sharpness.repeatability import check_same_twice
from exgrad.solvers.operators import Operators

T = TypeVar("T")

# operators(linear, squared, spread) is linear·H + squared·H² + spread·Σ, where Σ = mean H_i² − H².
OperatorFactory = Callable[..., Operators]


def solve_on(landscape: Landscape, progress: bool, solve: Callable[[OperatorFactory], T]) -> T:
    """Run ``solve``, which makes the operators it needs, and give its result to all ranks."""
    with landscape.measuring(progress):
        each = HessianBatches(landscape)
        return landscape.iterate(each.multiply, lambda multiply: solve(partial(each.operators, multiply)))


class HessianBatches:
    """The examples' Hessians. They are built anew on each pass, unless one batch holds them all."""

    def __init__(self, landscape: Landscape) -> None:
        self.landscape = landscape
        self.operators(self.multiply).require_room(2)
        self._only = list(self._build(landscape.runner)) if len(landscape.runner) == 1 else None
        # At zero weights the losses repeat even under dropout, but the Hessian does not.
        probe = landscape.signs(torch.Generator().manual_seed(landscape.seed))[None]
        sources = self._only or self._build(landscape.runner), self._build(landscape.redrawn)
        first, second = (_pooled(self._mean_products(probe, batches)[0]) for batches in sources)
        check_same_twice("Hessians", first, second, torch.finfo(landscape.precision).eps)

    def __iter__(self) -> Iterator[tuple[int, Curvature]]:
        """Each batch's number of examples, and their Hessians."""
        for count, curvature in self._only or self._build(self.landscape.runner):
            yield count, curvature
            del curvature
            self.landscape.advance(count)

    def operators(
        self,
        multiply: Callable[..., Tensor],
        linear: float = 0,
        squared: float = 0,
        spread: float = 0,
        count: int = 1,
    ) -> Operators:
        def matvec(vectors: Tensor) -> Tensor:
            return multiply(vectors.to(self.landscape.dtype), linear, squared, spread)

        return Operators(matvec, count, self.landscape.size, self.landscape.precision, self.landscape.device)

    def multiply(self, vectors: Tensor, linear: float, squared: float, spread: float) -> Tensor:
        products, twice = self._mean_products(vectors, self, twice=bool(spread))
        again = self._mean_products(products, self)[0] if squared != spread else None
        result = products.mul_(linear)
        if spread:
            result.add_(twice, alpha=spread)
        return result if again is None else result.add_(again, alpha=squared - spread)

    def _build(self, batches: Iterable[Batch]) -> Iterator[tuple[int, Curvature]]:
        for batch in batches:
            yield len(batch.rows), hessians(self.landscape.losses(batch), self.landscape.parameters)

    def _mean_products(
        self, vectors: Tensor, batches: Iterable[tuple[int, Curvature]], *, twice: bool = False
    ) -> tuple[Tensor, Tensor]:
        """H·v for each vector, and from the same pass mean H_i·H_i·v, which is empty unless ``twice``."""
        landscape, trees = self.landscape, [self.landscape.unflatten(vector) for vector in vectors]
        # Made at its first use, so that with one batch it does not lie beside the backward pass's own vectors.
        totals = cache(partial(landscape.zeros, len(vectors) * (1 + twice)))
        for count, curvature in batches:
            mean = curvature.mean()
            for row, tree in enumerate(trees):
                landscape.add_(totals()[row], mean.matvec(tree), count)
                if twice:
                    landscape.add_(totals()[len(vectors) + row], curvature.squared_matvec(tree))
            del curvature, mean  # or this batch's graph would lie beside the next one's
        means = landscape.mean_over_examples(totals(), "The Hessian")
        return means[: len(vectors)], means[len(vectors) :]


def _pooled(products: Tensor) -> Tensor:
    """Enough of them to compare."""
    return torch.stack([part.sum() for part in products.flatten().chunk(256)])
