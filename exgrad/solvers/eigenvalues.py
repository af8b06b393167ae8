"""The ends of the spectrum, by band Lanczos with full reorthogonalisation and thick restarts.

An operator whose products are not finite gets NaN, and the others in its batch are not affected.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.errors import ConvergenceWarning, ExgradError
from exgrad.solvers.operators import Operators, orthonormalise, random_vectors

# Past this length, orthogonalising costs more than a longer basis saves.
_LONGEST_BASIS = 128
_RESTART_COLUMNS = 2**14
# A given start is blurred, so that it holds this many tolerances of every eigenvector, and a larger eigenvalue
# than its own still shows in the residual. The blur's length has a bound, to leave the start its use.
_BLUR, _LONGEST_BLUR = 100, 0.3


@dataclass(frozen=True)
class Limits:
    """Iterate until each wanted pair has ‖Av − λv‖ ≤ max(rtol · ‖A‖, atol), which bounds λ's error too.

    ``rtol`` defaults to 1e-7 in float64, 1e-4 in float32 and 1e-2 in half precision. After ``max_steps``
    products per wanted eigenvalue there is a ``ConvergenceWarning``. The basis restarts rather than pass
    ``max_bytes``, but has at least 3k + 5 vectors for k eigenvalues.
    """

    rtol: float | None = None
    atol: float = 0.0
    max_steps: int = 1000
    max_bytes: int = 2**30
    seed: int = 0

    def __post_init__(self) -> None:
        if self.rtol is not None and not 0 < self.rtol < 1:
            raise ExgradError(f"rtol is {self.rtol}, but it is a relative error. Pass a number in (0, 1).")
        if self.max_steps < 1:
            raise ExgradError(f"max_steps is {self.max_steps}, which allows no work. Pass 1 or more.")

    def rtol_for(self, dtype: torch.dtype) -> float:
        return self.rtol or {torch.float64: 1e-7, torch.float32: 1e-4}.get(dtype, 1e-2)


_DEFAULTS = Limits()


class Eigenpairs(NamedTuple):
    values: Tensor  # (count, k)
    vectors: Tensor  # (count, k, size)


def spectral_norms(operators: Operators, limits: Limits = _DEFAULTS) -> Tensor:
    """Each operator's largest absolute eigenvalue, as ``(count,)``.

    >>> diagonals = torch.tensor([[1.0, -3.0, 2.0], [0.0, 0.0, 0.0]])
    >>> spectral_norms(Operators(lambda v: diagonals * v, 2, 3, torch.float32)).round(decimals=4)
    tensor([3., 0.])
    """

    def error(values: Tensor, errors: Tensor) -> Tensor:
        # The weaker end only has to be known well enough to rule it out.
        ends, errors = values[:, [0, -1]].abs(), errors[:, [0, -1]]
        return torch.minimum(errors, ends + 2 * errors - ends.amax(1, keepdim=True)).amax(1)

    return _solve(operators, limits, 1, error, both_ends=True).values([0, -1]).abs().amax(1)


def largest_eigenvalues(operators: Operators, k: int = 1, limits: Limits = _DEFAULTS) -> Tensor:
    """The k algebraically largest eigenvalues, repeats included, descending, as ``(count, k)``.

    >>> diagonal = torch.tensor([2.0, -5.0, 2.0, 1.0])
    >>> largest_eigenvalues(Operators(lambda v: diagonal * v, 1, 4, torch.float32), 3).round(decimals=4)
    tensor([[2., 2., 1.]])
    """
    return _solve_largest(operators, k, limits).values(list(range(k)))


def largest_eigenpairs(
    operators: Operators, k: int = 1, limits: Limits = _DEFAULTS, start: Tensor | None = None
) -> Eigenpairs:
    """As ``largest_eigenvalues``, with orthonormal eigenvectors. ``start`` is a guess at them."""
    return _solve_largest(operators, k, limits, start).pairs(list(range(k)))


def extreme_eigenpairs(operators: Operators, limits: Limits = _DEFAULTS) -> Eigenpairs:
    """The largest and the smallest eigenvalue, in that order, with their eigenvectors."""
    krylov = _solve(operators, limits, 1, lambda _, errors: errors[:, [0, -1]].amax(1), both_ends=True)
    return krylov.pairs([0, -1])


class _Krylov:
    """An orthonormal basis V, whose first ``done`` vectors have been multiplied and next ``band`` wait.

    A·V[j] = Σ_i projected[i, j] · V[i] for j < done. A band of k random starts sees up to k copies of a
    repeated eigenvalue, where a single start sees only one.
    """

    ritz_values: Tensor  # descending
    rotation: Tensor  # the Ritz vectors as columns, in the basis' coordinates

    def __init__(self, operators: Operators, band: int, limits: Limits, guesses: Tensor | None) -> None:
        length = min(operators.vectors_within(limits.max_bytes), _LONGEST_BASIS + 4 * band)
        length = max(length, 3 * band + 5)
        if length > operators.size:  # the whole space fits, so the last vectors are zeros that only wait
            length = operators.size + band
        self.operators, self.band, self.done = operators, band, 0
        self.generator = torch.Generator().manual_seed(limits.seed)
        self.basis = operators.empty_basis(length)
        self.projected = torch.zeros(operators.count, length, length, dtype=torch.float64, device="cpu")
        self.starts = self.projected.new_zeros(operators.count, band, length)  # the random ones, in the basis
        self.broken = torch.zeros(operators.count, dtype=torch.bool, device="cpu")
        blur = min(_BLUR * limits.rtol_for(operators.dtype), _LONGEST_BLUR / operators.size**0.5)
        for index in range(band):
            start = random_vectors(self.basis, self.generator)
            if guesses is None:
                self.starts[:, index, index] = 1
            else:
                guess, _ = orthonormalise(guesses[:, index].to(start), self.basis[:, :0], self.generator)
                start = guess.add_(start, alpha=blur)
            self.basis[:, index], _ = orthonormalise(start, self.basis[:, :index], self.generator)

    @property
    def is_full(self) -> bool:
        return self.done + self.band == self.basis.shape[1]

    def step(self) -> None:
        products, broken = self.operators.multiply(self.basis[:, self.done])
        self.broken |= broken
        end = self.done + self.band
        self.basis[:, end], coordinates = orthonormalise(products, self.basis[:, :end], self.generator)
        self.projected[:, : end + 1, self.done] = coordinates
        self.done += 1
        values, rotation = torch.linalg.eigh(self.projected[:, : self.done, : self.done], UPLO="U")
        self.ritz_values, self.rotation = values.flip(1), rotation.flip(2)

    def errors(self) -> Tensor:
        """Each Ritz pair's residual, enlarged where a small residual could hide a further eigenvalue.

        A random start holds 1/√size of each eigenvector. A Ritz vector that holds m times more of the start
        sits in a crowd, such as a Hessian's null space, where an outlier shows m times more faintly.
        """
        share = (self.starts[:, :, : self.done] @ self.rotation).square().mean(1)
        return (self._coupling().square().sum(1) * (share * self.operators.size).clamp_min(1)).sqrt()

    def restart(self, both_ends: bool) -> None:
        """Shrink the basis to the better half of the Ritz vectors, and those that wait."""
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


def _solve_largest(operators: Operators, k: int, limits: Limits, start: Tensor | None = None) -> _Krylov:
    if not 1 <= k <= operators.size:
        raise ExgradError(
            f"k is {k}, but the matrix has {operators.size} eigenvalues. Pass a k from 1 to {operators.size}."
        )
    return _solve(operators, limits, k, lambda _, errors: errors[:, :k].amax(1), both_ends=False, start=start)


def _solve(
    operators: Operators,
    limits: Limits,
    band: int,
    wanted_error: Callable[[Tensor, Tensor], Tensor],
    *,
    both_ends: bool,
    start: Tensor | None = None,
) -> _Krylov:
    rtol = limits.rtol_for(operators.dtype)
    krylov = _Krylov(operators, band, limits, start)
    settled = torch.zeros_like(krylov.broken)
    for step in range(1, band * limits.max_steps + 1):
        if krylov.is_full:
            krylov.restart(both_ends)
        krylov.step()
        if step < band:
            continue
        norms = krylov.ritz_values.abs().amax(1)
        errors = wanted_error(krylov.ritz_values, krylov.errors())
        # Subnormal products have too few digits for any relative tolerance.
        floor = max(limits.atol, torch.finfo(operators.basis_dtype).tiny)
        settled |= krylov.broken | (errors <= (rtol * norms).clamp_min(floor))
        if settled.all():
            return krylov
    warnings.warn(
        f"After {step} products, an eigenvalue may still be off by {(errors / norms)[~settled].max():.1e} of "
        f"the matrix's norm, against rtol={rtol:g}: others lie close to it. The result errs towards the "
        "middle of the spectrum. Raise max_steps or max_bytes, or loosen rtol.",
        ConvergenceWarning,
        stacklevel=4,
    )
    return krylov
