"""The ends of the spectrum, and its distribution, by Lanczos iteration.

An operator whose products are not finite gets NaN, and the others in its batch are not affected.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from exgrad.checks import require_count, require_size
from exgrad.errors import ConvergenceWarning, ExgradError, warn
from exgrad.solvers.krylov import Eigenpairs, Krylov, Recurrence
from exgrad.solvers.operators import Operators, orthonormalise

MAX_STEPS, MAX_BYTES = 1000, 2**30
_LONGEST_BASIS = 128  # past this length, orthogonalising costs more than a longer basis saves
_ENDS = [0, -1]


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


_DEFAULTS = Limits()


def spectral_norms(operators: Operators, limits: Limits = _DEFAULTS) -> Tensor:
    """Each operator's largest absolute eigenvalue, as ``(count,)``.

    >>> diagonals = torch.tensor([[1.0, -3.0, 2.0], [0.0, 0.0, 0.0]])
    >>> spectral_norms(Operators(lambda v: diagonals * v, 2, 3, torch.float32)).round(decimals=4)
    tensor([3., 0.])
    """
    return _solve(operators, limits, None, only_size=True).values(_ENDS).abs().amax(1)


def largest_eigenvalues(operators: Operators, k: int = 1, limits: Limits = _DEFAULTS) -> Tensor:
    """The k algebraically largest eigenvalues, repeats included, descending, as ``(count, k)``.

    >>> diagonal = torch.tensor([2.0, -5.0, 2.0, 1.0])
    >>> largest_eigenvalues(Operators(lambda v: diagonal * v, 1, 4, torch.float32), 3).round(decimals=4)
    tensor([[2., 2., 1.]])
    """
    return _solve(operators, limits, _checked(k, operators)).values(list(range(k)))


def largest_eigenpairs(
    operators: Operators, k: int = 1, limits: Limits = _DEFAULTS, start: Tensor | None = None
) -> Eigenpairs:
    """As ``largest_eigenvalues``, with orthonormal eigenvectors. ``start`` is a guess at them."""
    return _solve(operators, limits, _checked(k, operators), start).pairs(list(range(k)))


def extreme_eigenpairs(operators: Operators, limits: Limits = _DEFAULTS) -> Eigenpairs:
    """The largest and the smallest eigenvalue, in that order, with their eigenvectors."""
    return _solve(operators, limits, None).pairs(_ENDS)


def quadrature(operators: Operators, starts: Tensor, steps: int, *, max_bytes: int) -> tuple[Tensor, Tensor]:
    """Nodes and weights, each ``(count, min(steps, size))``, in float64 on the CPU.

    For each start v, Σ_j weight_j · f(node_j) = vᵀf(A)v / vᵀv for polynomials f of degree below 2 · steps.
    Each new vector is orthogonalised against as many earlier ones as fit in ``max_bytes``, and at least two.
    A short memory repeats some nodes, but the copies share one weight, so the sum stays right.

    >>> diagonal = torch.tensor([1.0, 1.0, 1.0, 5.0])
    >>> operators = Operators(lambda v: diagonal * v, 1, 4, torch.float32)
    >>> [part.round(decimals=4).tolist() for part in quadrature(operators, torch.ones(1, 4), 2, max_bytes=99)]
    [[[1.0, 5.0]], [[0.75, 0.25]]]
    """
    steps = min(steps, operators.size)
    krylov = Recurrence(operators, 1, max(2, operators.room_within(max_bytes, steps)))
    orthonormalise(krylov.basis[:, 0].copy_(starts), krylov.basis[:, :0], krylov.generator)
    for _ in range(steps):
        krylov.extend()
    krylov.diagonalise()
    nodes = krylov.ritz_values.masked_fill(krylov.broken[:, None], math.nan)
    return nodes.flip(1), krylov.rotation[:, 0].square().flip(1)


def _checked(k: int, operators: Operators) -> int:
    return require_count(k, "k", most=operators.size, why=f" on a matrix with {operators.size} eigenvalues")


def _solve(
    operators: Operators, limits: Limits, k: int | None, start: Tensor | None = None, only_size: bool = False
) -> Krylov:
    """For the k largest eigenvalues, or else for both ends: with ``only_size``, for the one further from zero."""
    size, rtol, both_ends = operators.size, limits.rtol_for(operators.dtype), k is None
    band = 1 if k is None else k
    shortest = 3 * band + 5  # that restarts well
    length = operators.room_within(limits.max_bytes, _LONGEST_BASIS + 4 * band)
    krylov: Krylov
    if length < shortest < size and k == 1:
        krylov = Recurrence(operators, 1, 2, limits.seed, start, rtol)
    else:  # if the whole space fits, the last vectors are zeros that only wait
        length = max(length, shortest)
        krylov = Krylov(operators, band, length if length <= size else size + band, limits.seed, start, rtol)
    # Subnormal products have too few digits for any relative tolerance.
    floor = max(limits.atol, torch.finfo(operators.basis_dtype).tiny)
    settled = torch.zeros_like(krylov.broken)
    for step in range(1, band * limits.max_steps + 1):
        krylov.extend(both_ends)
        krylov.diagonalise()
        if step < band:
            continue
        sizes, errors = krylov.ritz_values.abs(), krylov.errors()[:, _ENDS if both_ends else slice(k)]
        norms = sizes.amax(1, keepdim=True)
        if only_size:  # the weaker end only has to be known well enough to rule it out
            errors = torch.minimum(errors, sizes[:, _ENDS] + 2 * errors - norms)
        settled |= krylov.broken | (errors <= (rtol * norms).clamp_min(floor)).all(1)
        if settled.all():
            return krylov
    warn(
        f"After {step} products, an eigenvalue may still be off by {(errors / norms)[~settled].max():.1e} of "
        f"the matrix's norm, against rtol={rtol:g}: others lie close to it. The result errs towards the "
        "middle of the spectrum. Raise max_steps or max_bytes, or loosen rtol.",
        ConvergenceWarning,
    )
    return krylov
