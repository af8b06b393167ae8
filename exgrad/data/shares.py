"""Which rank reads which rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from exgrad.data.ranks import Ranks
from exgrad.data.sources import Source, fingerprint
from exgrad.errors import ExgradError


class Share(NamedTuple):
    chunks: list[Tensor]  # what this rank reads, in the source's numbering
    rows: list[Tensor]  # the same, as positions in the whole data set
    total: int


def find_share(source: Source, ranks: Ranks) -> Share:
    size, sampler = sum(map(len, source.chunks)), source.sampler
    sizes, parts = zip(*ranks.gather_objects((size, None if sampler is None else sampler.rank)), strict=True)
    if None in parts and set(parts) != {None}:
        raise ExgradError(
            "Only some ranks read through a DistributedSampler, so their rows cannot be matched. "
            "Pass the same kind of data on every rank."
        )
    if sampler is not None:
        if len(set(parts)) < sampler.num_replicas:
            raise ExgradError(
                f"The DistributedSampler cuts the data into {sampler.num_replicas} shares, but only "
                f"{len(set(parts))} would be measured. Pass group=torch.distributed.group.WORLD with each rank's "
                "own sampler, or pass the dataset itself."
            )
        return _without_repeats(source, ranks)
    if ranks.size > 1 and len(set(sizes)) == 1 and _identical(source, ranks):
        mine = source.chunks[ranks.rank :: ranks.size]
        return Share(mine, mine, size)
    start = sum(sizes[: ranks.rank])
    return Share(source.chunks, [chunk + start for chunk in source.chunks], sum(sizes))


def _identical(source: Source, ranks: Ranks) -> bool:
    # Different shares nearly always differ in their first chunk, which saves reading the rest.
    first, rest = source.chunks[:1], source.chunks[1:]
    return ranks.agree(fingerprint(source.read(first))) and ranks.agree(fingerprint(source.read(rest)))


def _without_repeats(source: Source, ranks: Ranks) -> Share:
    """The first rank to name an index reads it."""
    named = ranks.gather_objects(torch.cat([torch.empty(0, dtype=torch.int64), *source.chunks]).numpy())
    indices, first = np.unique(np.concatenate(named), return_index=True)
    is_first = torch.zeros(sum(map(len, named)), dtype=torch.bool)
    is_first[first] = True
    mine = is_first.split([len(indices) for indices in named])[ranks.rank]
    masks = mine.split([len(chunk) for chunk in source.chunks])
    chunks = [chunk[mask] for chunk, mask in zip(source.chunks, masks, strict=True) if mask.any()]
    known = torch.from_numpy(indices)
    return Share(chunks, [torch.searchsorted(known, chunk) for chunk in chunks], len(indices))
