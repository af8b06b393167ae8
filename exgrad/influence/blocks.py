"""What the exact and the sketched scores have in common."""

from typing import NamedTuple

from torch import Tensor

RELATIVE_DAMPING = 0.1  # of the mean eigenvalue


class Block(NamedTuple):
    """The scores (queries, rows), on the CPU."""

    queries: Tensor
    rows: Tensor
    scores: Tensor


def default_damping(mean_eigenvalue: float) -> float:
    return RELATIVE_DAMPING * mean_eigenvalue or 1.0  # a Fisher of zero has no scale to go by


def over_norms(values: Tensor, norms: Tensor) -> Tensor:
    """Divides in place. A gradient of zero has no direction, and its cosines are zero."""
    return values.div_(norms.masked_fill(norms == 0, 1))
