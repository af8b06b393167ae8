"""Making sure that all ranks measure one and the same model."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from exgrad.data.ranks import Ranks
from exgrad.data.sources import fingerprint
from exgrad.errors import ExgradError

_ENTRIES_COMPARED = 16  # per parameter


def require_same_weights(parameters: Mapping[Any, Tensor], ranks: Ranks, *, exact: bool = True) -> None:
    """Raise on every rank unless all hold the same weights.

    Equal updates keep replicas equal only if they start so to the last bit. A tool that only reads the model passes
    ``exact=False``, which compares a few entries of each parameter up to rounding.
    """
    if ranks.size == 1:
        return
    mine = {
        name: fingerprint([weight]) if exact else weight.detach().flatten()[:_ENTRIES_COMPARED].cpu().double()
        for name, weight in parameters.items()
    }
    _require_alike(ranks.gather_objects(mine), operator.eq if exact else _are_close)


def _are_close(mine: Tensor, theirs: Tensor) -> bool:
    return mine.shape == theirs.shape and torch.allclose(mine, theirs, rtol=1e-3, atol=1e-6, equal_nan=True)


def _require_alike(by_rank: list[dict[Any, Any]], are_alike: Callable[[Any, Any], bool]) -> None:
    first = by_rank[0]
    for rank, theirs in enumerate(by_rank[1:], start=1):
        for name in first | theirs:
            if name not in first or name not in theirs or not are_alike(first[name], theirs[name]):
                raise ExgradError(
                    f"{name} differs between ranks 0 and {rank}: they hold different weights or different models, so "
                    "their shares cannot be combined. Load the same weights on every rank, or wrap the model in "
                    "DistributedDataParallel, which copies rank 0's."
                )


@contextmanager
def one_model(model: nn.Module, ranks: Ranks, *, is_sharded: bool = False) -> Iterator[None]:
    """Check that the weights agree, and lend rank 0's buffers to the others.

    DistributedDataParallel copies buffers before a forward pass, so after a training step each rank has
    running statistics of its own.
    """
    if ranks.size == 1:
        yield
        return
    own = dict(model.named_buffers(remove_duplicate=False))
    require_same_weights({} if is_sharded else dict(model.named_parameters()), ranks, exact=False)
    hashes_by_rank = ranks.gather_objects({name: fingerprint([buffer]) for name, buffer in own.items()})
    _require_alike(hashes_by_rank, lambda *_: True)  # in their names
    differing = [name for name in own if len({hashes[name] for hashes in hashes_by_rank}) > 1]
    lent = ranks.from_first(lambda: {name: own[name].cpu() for name in differing})

    def put(name: str, buffer: torch.Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer)

    try:
        for name, buffer in lent.items():
            put(name, buffer.to(own[name].device))
        yield
    finally:
        for name in lent:
            put(name, own[name])
