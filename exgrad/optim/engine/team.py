"""The ranks that train one model together, and how the statistics of their examples join."""

import io
import math
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from exgrad.data import Group, Ranks, require_same_weights
from exgrad.errors import ExgradError
from exgrad.optim.engine.batch import Batch
from exgrad.optim.engine.trees import Tree, grads_of, is_sharded, peaks


class Team:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._weights_compared = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Team, (
            self._group if isinstance(self._group, bool) else None,
        )  # a process group cannot be copied

    def ranks(self, optimizer: Optimizer) -> Ranks:
        if self._group is not None or not (dist.is_available() and dist.is_initialized()):
            return Ranks(self._group)
        first = optimizer.param_groups[0]["params"][0]
        if is_sharded(first):
            return Ranks(first.device_mesh.get_group() if first.device_mesh.ndim == 1 else True)
        if dist.get_world_size() > 1:
            raise ExgradError(
                f"This job has {dist.get_world_size()} ranks, but the optimizer was given no group=. Its "
                "statistics do not go through DistributedDataParallel's averaging, so each replica would "
                "follow its own examples. Pass group=torch.distributed.group.WORLD to train one model together, "
                "or group=False to keep this rank on its own."
            )
        return Ranks(None)

    def require_same_weights(self, ranks: Ranks, parameters: Tree) -> None:
        """Once, since equal steps keep them so."""
        if not self._weights_compared:
            require_same_weights(parameters, ranks)
            self._weights_compared = True


def has_replicas(ranks: Ranks, parameters: Tree) -> bool:
    """Whether several ranks each hold all parameters, and the statistics of their own examples."""
    return ranks.size > 1 and not any(map(is_sharded, parameters.values()))


def joined(batch: Batch, gradient: Tree, ranks: Ranks, parameters: Tree) -> tuple[Batch, Tree]:
    """All ranks' examples in rank order, and their mean gradient: one gather and one flat all-reduce."""
    means = batch.means | {".grad": gradient}
    forms = {
        (key, name): (mean.shape, mean.dtype) for key, tree in means.items() for name, mean in tree.items()
    }
    packed = {statistic: [_packed(pieces)] for statistic, pieces in batch.pieces.items()}
    gathered = ranks.gather_objects((replace(batch, means={}, pieces=packed), forms))
    whole = sum((outline for outline, _ in gathered), Batch())
    first = next(iter(parameters.values()))
    whole.pieces = {statistic: _unpacked(shares, first.device) for statistic, shares in whole.pieces.items()}

    # A rank lacks the statistics of a parameter that its examples did not use.
    forms = {key: form for _, theirs in gathered for key, form in theirs.items()}
    for (statistic, name), (shape, dtype) in forms.items():
        mean = means.get(statistic, {}).get(name)
        mean = parameters.get(name, first).new_zeros(shape, dtype=dtype) if mean is None else mean
        whole.means.setdefault(statistic, {})[name] = mean * (batch.size / whole.size)
    ranks.sum_([mean for tree in whole.means.values() for mean in tree.values()])
    return whole, whole.means.pop(".grad", {})


def joined_as_averaged(batch: Batch, ranks: Ranks, parameters: Tree) -> Batch:
    """All ranks' examples, after DistributedDataParallel has averaged their `.grad`."""
    total = math.hypot(*peaks(grads_of(parameters)).values())
    totals, sizes, weights = zip(*ranks.gather_objects((total, batch.size, batch.weight)), strict=True)
    if not all(math.isclose(total, theirs, rel_tol=1e-5) for theirs in totals):
        raise ExgradError(
            ".grad differs between the ranks, whose replicas would drift apart: reduce() leaves the averaging "
            "to DistributedDataParallel. Wrap the model in it and run the last pass of a step outside "
            "no_sync(), or call optimizer.backward(losses), which averages by itself."
        )
    weight = math.fsum(size * weight for size, weight in zip(sizes, weights, strict=True)) / max(
        sum(sizes), 1
    )
    whole, _ = joined(batch.with_weight(weight), {}, ranks, parameters)
    return replace(whole, weight=weight / ranks.size)


def gather_pieces(pieces: list[Any], ranks: Ranks, device: torch.device) -> list[Any]:
    """Every rank's pieces, in rank order."""
    return pieces if ranks.size == 1 else _unpacked(ranks.gather_objects(_packed(pieces)), device)


def _packed(pieces: list[Any]) -> bytes:
    file = io.BytesIO()
    torch.save(pieces, file)
    return file.getvalue()


def _unpacked(shares: list[bytes], device: torch.device) -> list[Any]:
    # A rank reads its own pieces back too, so that all compute on the same bytes and round alike.
    files = map(io.BytesIO, shares)
    return [piece for file in files for piece in torch.load(file, map_location=device, weights_only=False)]
