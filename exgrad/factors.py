"""K-FAC's factors of a Fisher matrix, and their eigenvectors: what `optim.KFAC` and `influence` share."""

from torch import Tensor

from exgrad import Gradients
from exgrad.checks import as_float64, working_dtype
from exgrad.solvers.dense import eigen


def fisher_factors(
    rows: Gradients, count: int, max_dim: int | None
) -> dict[str, tuple[Tensor, Tensor] | None]:
    """For each parameter (L, R), with L ⊗ R ≈ Σ u uᵀ / `count` over the `rows` u, or None if it has no such form.

    An example may have several rows, as with a Gauss-Newton matrix's columns, and they add up.
    """
    pairs: dict[str, tuple[Tensor, Tensor] | None] = rows.kronecker_factors(max_dim)
    for name, pair in pairs.items():
        if pair is not None:
            left, right = (side.to(working_dtype(side.dtype)) for side in pair)
            pairs[name] = left.mul_(len(rows) / count), right
    return pairs


def eigenbasis(side: Tensor) -> tuple[Tensor, Tensor]:
    """A factor's eigenvalues and eigenvectors, in its dtype and on its device."""
    # Each entry is exact relative to its own row and column, which a solver in float32 would not preserve.
    values, vectors = eigen(as_float64(side))
    return values.to(side).contiguous(), vectors.to(side).contiguous()
