"""Lanczos iterations on a batch of symmetric operators, known only by their products. Internal to exgrad."""

from exgrad.solvers.eigenvalues import (
    extreme_eigenpairs,
    largest_eigenpairs,
    largest_eigenvalues,
    spectral_norms,
)
from exgrad.solvers.krylov import MAX_BYTES, MAX_STEPS, Limits
from exgrad.solvers.operators import Operators
from exgrad.solvers.quadrature import quadrature

__all__ = [
    "MAX_BYTES",
    "MAX_STEPS",
    "Limits",
    "Operators",
    "extreme_eigenpairs",
    "largest_eigenpairs",
    "largest_eigenvalues",
    "quadrature",
    "spectral_norms",
]
