"""A batch's gradients in the memory of a training step: as a few numbers each, or some parameters at a time."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Literal

import torch
from torch import Tensor

from exgrad import Gradients
from exgrad.data import Ranks
from exgrad.errors import ExgradError
from exgrad.streaming import StepStream

Parameters = Mapping[str, Tensor]


def for_each_part(
    losses: Tensor, parameters: Parameters, use: Callable[[Gradients, list[str]], object]
) -> None:
    """One pass, which hands `use` the gradients by some of the parameters at a time, and those parameters' names."""
    stream = StepStream(losses, parameters)
    handle = stream.each(lambda part: use(part, [leaf.name for leaf in part._layout.leaves]))
    stream.close()
    handle.result()  # it raises if the pass was refused


def sketches_and_norms(
    losses: Tensor,
    parameters: Parameters,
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


def require_same_map(ranks: Ranks, dim: int, seed: int, names: Iterable[str], *further: Hashable) -> None:
    if not ranks.agree(dim, seed, *names, *further):
        raise ExgradError(
            "The ranks would sketch their shares in different ways, which cannot be compared. "
            "Pass the same seed, sketch_dim, layers and other options on every rank."
        )
