"""The ends of the spectrum, by Lanczos iteration.

An operator whose products are not finite gets NaN, and the others in its batch are not affected.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from exgrad.checks import require_count
from exgrad.errors import ConvergenceWarning
from exgrad.solvers.krylov import Eigenpairs, Krylov, Limits, Recurrence
from exgrad.solvers.operators import Operators

# Past this length, orthogonalising costs more than a longer basis saves.
_LONGEST_BASIS = 128
_DEFAULTS = Limits()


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


def _solve_largest(operators: Operators, k: int, limits: Limits, start: Tensor | None = None) -> Krylov:
    k = require_count(k, "k", most=operators.size, why=f" on a matrix with {operators.size} eigenvalues")
    return _solve(operators, limits, k, lambda _, errors: errors[:, :k].amax(1), both_ends=False, start=start)


def _open(operators: Operators, limits: Limits, band: int, both_ends: bool, start: Tensor | None) -> Krylov:
    shortest = 3 * band + 5  # that restarts well
    length = operators.room_within(limits.max_bytes, _LONGEST_BASIS + 4 * band)
    if length < shortest < operators.size and band == 1 and not both_ends:
        return Recurrence(operators, 2, limits, start)
    length = max(length, shortest)
    # If the whole space fits, the last vectors are zeros that only wait.
    return Krylov(
        operators, band, length if length <= operators.size else operators.size + band, limits, start
    )


def _solve(
    operators: Operators,
    limits: Limits,
    band: int,
    wanted_error: Callable[[Tensor, Tensor], Tensor],
    *,
    both_ends: bool,
    start: Tensor | None = None,
) -> Krylov:
    rtol = limits.rtol_for(operators.dtype)
    krylov = _open(operators, limits, band, both_ends, start)
    settled = torch.zeros_like(krylov.broken)
    for step in range(1, band * limits.max_steps + 1):
        krylov.make_room(both_ends)
        krylov.extend()
        krylov.diagonalise()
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
