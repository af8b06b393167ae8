"""A batch of symmetric operators, and the step that grows an orthonormal basis for each."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from exgrad.checks import require_memory, within_free_memory, working_dtype

_BESIDE_THE_BASIS = 3  # vectors: a product, and the two that a backward pass needs to make it
_SLICE = 2**20  # entries to square at once


@dataclass(frozen=True)
class Operators:
    """``count`` independent symmetric matrices of ``size`` rows.

    ``matvec`` maps ``(count, size)`` to ``(count, size)``, row b by matrix b, and leaves its argument alone.
    It returns a new tensor, which the solvers overwrite.
    """

    matvec: Callable[[Tensor], Tensor]
    count: int
    size: int
    dtype: torch.dtype
    device: torch.device | str = "cpu"

    @property
    def basis_dtype(self) -> torch.dtype:
        """Half precision cannot keep a basis orthogonal."""
        return working_dtype(self.dtype)

    @property
    def vector_bytes(self) -> int:
        return max(1, self.count * self.size * self.basis_dtype.itemsize)

    def room_within(self, max_bytes: int, most: int) -> int:
        """How long a basis may be."""
        wanted = min(int(max_bytes), (most + _BESIDE_THE_BASIS) * self.vector_bytes)
        return within_free_memory(wanted, torch.device(self.device)) // self.vector_bytes - _BESIDE_THE_BASIS

    def require_room(self, length: int) -> None:
        vectors = length + _BESIDE_THE_BASIS
        subject = f"An iteration with {vectors} vectors of {self.count * self.size:,} entries"
        remedy = "Measure fewer parameters" + (", or use a smaller batch." if self.count > 1 else ".")
        require_memory(vectors * self.vector_bytes, torch.device(self.device), subject, remedy)

    def empty_basis(self, length: int) -> Tensor:
        self.require_room(length)
        return torch.empty(self.count, length, self.size, dtype=self.basis_dtype, device=self.device)

    def multiply(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The products, with zeros in place of rows that are not finite, and a mask of those rows."""
        products = self.matvec(vectors.to(self.dtype).contiguous()).detach().to(self.basis_dtype)
        broken = ~_peaks(products)[:, 0].isfinite()
        if broken.any():
            products.masked_fill_(broken[:, None], 0)
        return products, broken.cpu()


def orthonormalise(vectors: Tensor, basis: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Split each vector into its parts along ``basis`` (count, length, size) and one new unit direction.

    Returns the direction, in the vector's place, and the ``length + 1`` coordinates in float64 on the CPU. Where a
    vector lies in the basis already, the direction is random and its coordinate is zero.
    """
    directions, coordinates, lost = _project_twice(vectors, basis)
    if basis.shape[1] >= basis.shape[2]:
        coordinates[:, -1] = 0
        return directions.zero_(), coordinates
    coordinates[lost.cpu(), -1] = 0
    while lost.any():
        fresh, _, still_lost = _project_twice(random_vectors(basis, generator), basis)
        torch.where(lost[:, None], fresh, directions, out=directions)
        lost = lost & still_lost
    return directions, coordinates


def random_vectors(basis: Tensor, generator: torch.Generator) -> Tensor:
    """One draw for all operators, made on the CPU, so that neither batching nor the device changes it."""
    count, _, size = basis.shape
    return torch.randn(size, generator=generator, device="cpu").to(basis).expand(count, size).contiguous()


def _project_twice(vectors: Tensor, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    first, rest, first_norm = _project(vectors, basis)
    second, rest, second_norm = _project(rest, basis)
    coordinates = torch.cat([first + first_norm * second, first_norm * second_norm], 1)
    # A unit vector that shrinks much in a second projection was rounding error of the first.
    return rest, coordinates.cpu().double(), second_norm[:, 0] < 0.5


def _project(vectors: Tensor, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    with torch.autocast(basis.device.type, enabled=False):
        along = vectors[:, None] @ basis.mT
        vectors[:, None].baddbmm_(along, basis, alpha=-1)
    # A confident example's Hessian can be so small that its squares underflow.
    tiny = torch.finfo(vectors.dtype).tiny
    peak = _peaks(vectors).clamp_min(tiny)
    squares = [part.square().sum(1) for part in vectors.div_(peak).split(_SLICE, 1)]
    norm = torch.stack(squares, 1).sum(1, keepdim=True).sqrt()
    return along[:, 0], vectors.div_(norm.clamp_min(tiny)), norm * peak


def _peaks(vectors: Tensor) -> Tensor:
    return torch.maximum(vectors.amax(1, keepdim=True), -vectors.amin(1, keepdim=True))
