"""A batch's gradients as a few numbers each, for the store, clustering and the mislabel tracker."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from exgrad.streaming import StepStream


def sketches_and_norms(
    losses: Tensor,
    parameters: Mapping[str, Tensor],
    dim: int,
    seed: int,
    kind: Literal["rank_one", "kronecker"] = "rank_one",
) -> tuple[Tensor, Tensor]:
    """From one pass, in at least single precision. Gradients with at most `dim` entries are kept whole."""
    stream = StepStream(losses, parameters)
    is_whole = sum(map(torch.numel, parameters.values())) <= dim
    found = stream.each(lambda part: part.stack()) if is_whole else stream.sketch(dim, seed=seed, kind=kind)
    norms = stream.norms()
    stream.close()
    if not is_whole:
        return found.result(), norms.result()
    stacks = ChainMap(*found.result())
    columns = [stacks[name].reshape(len(losses), -1).to(losses.device) for name in parameters]
    return torch.cat(columns, 1), norms.result()
