"""A batch's gradients as a few numbers each, for the store, clustering and the mislabel tracker."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

import exgrad


def sketches_and_norms(
    losses: Tensor,
    parameters: Mapping[str, Tensor],
    dim: int,
    seed: int,
    kind: Literal["rank_one", "kronecker"] = "rank_one",
) -> tuple[Tensor, Tensor]:
    """From one pass, in at least single precision. Gradients with at most `dim` entries are kept whole."""
    g = exgrad.gradients(losses, parameters)
    if sum(map(torch.numel, parameters.values())) > dim:
        return g.sketch(dim, seed=seed, kind=kind), g.norms()
    return g.flat().to(g.norms().dtype), g.norms()
