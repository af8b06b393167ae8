"""What the exact and the sketched scores have in common."""

from typing import Literal, NamedTuple

from torch import Tensor

from exgrad.data import Group, Loss
from exgrad.data.layers import Layers
from exgrad.influence.ekfac import EKFAC

CurvatureChoice = Literal["ekfac"] | EKFAC | None


class InfluenceOptions(NamedTuple):
    curvature: CurvatureChoice
    damping: float | None
    normalize: bool
    layers: Layers
    loss: Loss | None
    query_loss: Loss | None
    max_bytes: int
    chunk_size: int | None
    seed: int
    progress: bool
    group: Group


class ScoreBlock(NamedTuple):
    """The scores (queries, rows), on the CPU."""

    queries: Tensor
    rows: Tensor
    scores: Tensor


def default_damping(trace: float, examples: int, entries: int) -> float:
    """Relative to the directions that the examples span. Much weaker ones rest on less than one example."""
    return 0.3 * trace / min(examples, entries) or 1.0  # a Fisher of zero has no scale to go by


def over_norms(values: Tensor, norms: Tensor) -> Tensor:
    """Divides in place. A gradient of zero has no direction, and its cosines are zero."""
    return values.div_(norms.masked_fill(norms == 0, 1))
