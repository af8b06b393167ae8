"""The bases that Lanczos iterations grow, and the eigenpairs that they give."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from exgrad.solvers.operators import Operators, orthonormalise, random_vectors

_RESTART_COLUMNS = 2**14
# A given start is blurred, so that it holds this many tolerances of every eigenvector, and a larger eigenvalue
# than its own still shows in the residual. The blur's length has a bound, to leave the start its use.
_BLUR, _LONGEST_BLUR = 100, 0.3


class Eigenpairs(NamedTuple):
    values: Tensor  # (count, k)
    vectors: Tensor  # (count, k, size)


class Krylov:
    """Band Lanczos with thick restarts.

    It holds an orthonormal basis V, whose first ``done`` vectors have been multiplied and next ``band`` wait.

    A·V[j] = Σ_i projected[i, j] · V[i] for j < done. A band of k random starts sees up to k copies of a
    repeated eigenvalue, where a single start sees only one.
    """

    ritz_values: Tensor  # descending
    rotation: Tensor  # the Ritz vectors as columns, in the basis' coordinates

    def __init__(
        self,
        operators: Operators,
        band: int,
        length: int,
        seed: int = 0,
        guesses: Tensor | None = None,
        rtol: float = 0,
    ) -> None:
        self.operators, self.band, self.done = operators, band, 0
        self._seed, self._guesses = int(seed), guesses
        self._blur = min(_BLUR * rtol, _LONGEST_BLUR / operators.size**0.5)
        self.basis = operators.empty_basis(length)
        self.projected = torch.zeros(operators.count, length, length, dtype=torch.float64, device="cpu")
        self.starts = self.projected.new_zeros(operators.count, band, length)  # the random ones, in the basis
        self.broken = torch.zeros(operators.count, dtype=torch.bool, device="cpu")
        self._begin()

    def _begin(self) -> None:
        self.generator = torch.Generator().manual_seed(self._seed)
        for index in range(self.band):
            start = random_vectors(self.basis, self.generator)
            if self._guesses is None:
                self.starts[:, index, index] = 1
            else:
                guess = self.basis[:, index].copy_(self._guesses[:, index])
                start.mul_(self._blur).add_(orthonormalise(guess, self.basis[:, :0], self.generator)[0])
            self.basis[:, index], _ = orthonormalise(start, self.basis[:, :index], self.generator)

    def extend(self, both_ends: bool = False) -> None:
        """By one product."""
        if self.done + self.band >= self.basis.shape[1]:
            self._restart(both_ends)
        products, broken = self.operators.multiply(self.basis[:, self.done])
        self.broken |= broken
        end = self.done + self.band
        self.basis[:, end], coordinates = orthonormalise(products, self.basis[:, :end], self.generator)
        self.projected[:, : end + 1, self.done] = coordinates
        self.done += 1

    def diagonalise(self) -> None:
        values, rotation = torch.linalg.eigh(self.projected[:, : self.done, : self.done], UPLO="U")
        self.ritz_values, self.rotation = values.flip(1), rotation.flip(2)

    def errors(self) -> Tensor:
        """Each Ritz pair's residual, enlarged where a small residual could hide a further eigenvalue.

        A random start holds 1/√size of each eigenvector. A Ritz vector that holds m times more of the start
        sits in a crowd, such as a Hessian's null space, where an outlier shows m times more faintly.
        """
        share = (self.starts[:, :, : self.done] @ self.rotation).square().mean(1)
        return (self._coupling().square().sum(1) * (share * self.operators.size).clamp_min(1)).sqrt()

    def _restart(self, both_ends: bool) -> None:
        """Shrink a full basis to the better half of the Ritz vectors, and those that wait."""
        kept = (self.done + self.band) // 2
        low = kept // 2 if both_ends else 0
        indices = [*range(kept - low), *range(self.done - low, self.done)]
        rotation, coupling = self.rotation[:, :, indices], self._coupling()[:, :, indices]
        for columns in self.basis.split(_RESTART_COLUMNS, dim=2):  # in slices, to need no second basis
            columns[:, :kept] = self._combine(indices, columns)
        self.basis[:, kept : kept + self.band] = self.basis[:, self.done :]
        self.starts[:, :, :kept] = self.starts[:, :, : self.done] @ rotation
        self.starts[:, :, kept:] = 0
        self.projected.zero_()
        self.projected[:, :kept, :kept] = torch.diag_embed(self.ritz_values[:, indices])
        self.projected[:, kept : kept + self.band, :kept] = coupling
        self.done = kept

    def values(self, indices: list[int]) -> Tensor:
        values = self.ritz_values[:, indices].masked_fill(self.broken[:, None], math.nan)
        return values.to(self.operators.dtype).to(self.operators.device)

    def pairs(self, indices: list[int]) -> Eigenpairs:
        return Eigenpairs(self.values(indices), self._combine(indices, self.basis).to(self.operators.dtype))

    def _coupling(self) -> Tensor:
        return self.projected[:, self.done : self.done + self.band, : self.done] @ self.rotation

    def _combine(self, indices: list[int], basis: Tensor) -> Tensor:
        with torch.autocast(basis.device.type, enabled=False):
            return self.rotation[:, :, indices].mT.to(basis) @ basis[:, : self.done]


class Recurrence(Krylov):
    """Plain Lanczos, with a band of one. It holds only the last ``length`` vectors, and so never restarts.

    The basis loses its orthogonality once an eigenvalue has converged. That repeats the eigenvalue, but moves none.
    """

    def extend(self, both_ends: bool = False) -> None:
        done, window = self.done, self.basis.shape[1]
        self.projected, self.starts = pad(self.projected, (0, 1, 0, 1)), pad(self.starts, (0, 1))
        products, broken = self.operators.multiply(self.basis[:, done % window])
        self.broken |= broken
        direction, coordinates = orthonormalise(products, self.basis[:, : done + 1], self.generator)
        self.basis[:, (done + 1) % window] = direction
        self.projected[:, done : done + 2, done] = coordinates[:, [done % window, -1]]
        self.projected[:, done, done + 1] = coordinates[:, -1]
        self.done += 1

    def _combine(self, indices: list[int], basis: Tensor) -> Tensor:
        """By running the recurrence again, which takes as many products once more."""
        self._begin()
        steps, self.done = self.done, 0
        vectors = torch.zeros_like(basis[:, 0])
        for step, weights in enumerate(self.rotation[:, :steps, indices].to(basis).unbind(1)):
            if step:
                self.extend()
            vectors.addcmul_(basis[:, step % basis.shape[1]], weights)
        return orthonormalise(vectors, basis[:, :0], self.generator)[0][:, None]
