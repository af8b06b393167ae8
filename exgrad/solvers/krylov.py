"""The bases that Lanczos iterations grow, and the eigenpairs that they give."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from exgrad.checks import require_count, require_size
from exgrad.errors import ExgradError
from exgrad.solvers.operators import Operators, orthonormalise, random_vectors

MAX_STEPS, MAX_BYTES = 1000, 2**30
_RESTART_COLUMNS = 2**14
# A given start is blurred, so that it holds this many tolerances of every eigenvector, and a larger eigenvalue
# than its own still shows in the residual. The blur's length has a bound, to leave the start its use.
_BLUR, _LONGEST_BLUR = 100, 0.3


@dataclass(frozen=True)
class Limits:
    """Iterate until each wanted pair has ‖Av − λv‖ ≤ max(rtol · ‖A‖, atol), which bounds λ's error too.

    ``rtol`` defaults to 1e-7 in float64, 1e-4 in float32 and 1e-2 in half precision. After ``max_steps``
    products per wanted eigenvalue there is a ``ConvergenceWarning``. The vectors keep within ``max_bytes``,
    down to three for the largest eigenvalue alone, and 3k + 6 for k of them or for both ends.
    """

    rtol: float | None = None
    atol: float = 0.0
    max_steps: int = MAX_STEPS
    max_bytes: int = MAX_BYTES
    seed: int = 0

    def __post_init__(self) -> None:
        if self.rtol is not None and require_size(self.rtol, "rtol") >= 1:
            raise ExgradError(f"rtol is {self.rtol}, but it is a relative error. Pass a number in (0, 1).")
        require_count(self.max_steps, "max_steps")
        require_size(self.max_bytes, "max_bytes", zero=True)
        require_count(self.seed, "seed", least=0)

    def rtol_for(self, dtype: torch.dtype) -> float:
        return self.rtol or {torch.float64: 1e-7, torch.float32: 1e-4}.get(dtype, 1e-2)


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
        self, operators: Operators, band: int, length: int, limits: Limits, guesses: Tensor | None
    ) -> None:
        self.operators, self.band, self.done = operators, band, 0
        self.generator = torch.Generator().manual_seed(int(limits.seed))
        self.basis = operators.empty_basis(length)
        self.projected = torch.zeros(operators.count, length, length, dtype=torch.float64, device="cpu")
        self.starts = self.projected.new_zeros(operators.count, band, length)  # the random ones, in the basis
        self.broken = torch.zeros(operators.count, dtype=torch.bool, device="cpu")
        self._begin(limits, guesses)

    def _begin(self, limits: Limits, guesses: Tensor | None) -> None:
        blur = min(_BLUR * limits.rtol_for(self.operators.dtype), _LONGEST_BLUR / self.operators.size**0.5)
        for index in range(self.band):
            start = random_vectors(self.basis, self.generator)
            if guesses is None:
                self.starts[:, index, index] = 1
            else:
                guess = self.basis[:, index].copy_(guesses[:, index])
                start.mul_(blur).add_(orthonormalise(guess, self.basis[:, :0], self.generator)[0])
            self.basis[:, index], _ = orthonormalise(start, self.basis[:, :index], self.generator)

    def extend(self) -> None:
        """By one product."""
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

    def make_room(self, both_ends: bool) -> None:
        """Shrink a full basis to the better half of the Ritz vectors, and those that wait."""
        if self.done + self.band < self.basis.shape[1]:
            return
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
    """Plain Lanczos, which holds only the last ``window`` vectors, and so never restarts.

    The basis loses its orthogonality once an eigenvalue has converged. That repeats the eigenvalue, but moves none.
    """

    def __init__(self, operators: Operators, window: int, limits: Limits, guesses: Tensor | None) -> None:
        super().__init__(operators, 1, window, limits, guesses)
        self._window, self._origin = window, (limits, guesses)

    def make_room(self, both_ends: bool = False) -> None:
        self.projected, self.starts = pad(self.projected, (0, 1, 0, 1)), pad(self.starts, (0, 1))

    def extend(self) -> None:
        done, window = self.done, self._window
        products, broken = self.operators.multiply(self.basis[:, done % window])
        self.broken |= broken
        direction, coordinates = orthonormalise(products, self.basis[:, : done + 1], self.generator)
        self.basis[:, (done + 1) % window] = direction
        self.projected[:, done : done + 2, done] = coordinates[:, [done % window, -1]]
        self.projected[:, done, done + 1] = coordinates[:, -1]
        self.done += 1

    def _combine(self, indices: list[int], basis: Tensor) -> Tensor:
        """By running the recurrence again, which takes as many products once more."""
        limits, guesses = self._origin
        self.generator.manual_seed(int(limits.seed))
        self._begin(limits, guesses)
        steps, self.done = self.done, 0
        vectors = torch.zeros_like(basis[:, 0])
        for step, weights in enumerate(self.rotation[:, :steps, indices].to(basis).unbind(1)):
            if step:
                self.extend()
            vectors.addcmul_(basis[:, step % self._window], weights)
        return orthonormalise(vectors, basis[:, :0], self.generator)[0][:, None]
