"""The ranks that train one model together, and how the statistics of their examples join."""

import io
import math
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from exgrad.data import Group, Ranks, require_same_weights
from exgrad.errors import ExgradError
from exgrad.optim.engine.batch import Batch
from exgrad.optim.engine.peaks import Peaks
from exgrad.optim.engine.slots import Tree, is_sharded


class Team:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._weights_compared = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A process group cannot be copied."""
        return Team, (self._group if isinstance(self._group, bool) else None,)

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

    def check_replicas(self, ranks: Ranks, parameters: Tree) -> bool:
        """Whether several ranks each hold all parameters. They must start alike, and equal steps keep them so."""
        has_replicas = ranks.size > 1 and not any(map(is_sharded, parameters.values()))
        if has_replicas and not self._weights_compared:
            require_same_weights(parameters, ranks)
            self._weights_compared = True
        return has_replicas


def joined(batch: Batch, gradient: Tree, ranks: Ranks, parameters: Tree) -> tuple[Batch, Tree]:
    """All ranks' examples in rank order, and their mean gradient: one gather and one flat all-reduce."""
    means, first = batch.means | {".grad": gradient}, next(iter(parameters.values()))
    forms = {(key, name): (mean.shape, mean.dtype) for key in means for name, mean in means[key].items()}
    outlines = gathered((replace(batch, means={}), forms), ranks, first.device)
    whole = sum((outline for outline, _ in outlines), Batch())

    # A rank lacks the statistics of a parameter that its examples did not use.
    forms = {key: form for _, theirs in outlines for key, form in theirs.items()}
    for (statistic, name), (shape, dtype) in forms.items():
        mean = means.get(statistic, {}).get(name)
        mean = parameters.get(name, first).new_zeros(shape, dtype=dtype) if mean is None else mean
        whole.means.setdefault(statistic, {})[name] = mean * (batch.size / whole.size)
    ranks.sum_([mean for tree in whole.means.values() for mean in tree.values()])
    return whole, whole.means.pop(".grad", {})


def joined_as_averaged(batch: Batch, peaks: Peaks, ranks: Ranks, parameters: Tree) -> Batch:
    """All ranks' examples, after DistributedDataParallel has averaged their `.grad`, which has these `peaks`."""
    total = math.hypot(*peaks.values())
    totals, sizes, weights = zip(*ranks.gather_objects((total, batch.size, batch.weight)), strict=True)
    if not all(math.isclose(total, theirs, rel_tol=1e-5) for theirs in totals):
        raise ExgradError(
            ".grad differs between the ranks, whose replicas would drift apart: reduce() leaves the averaging "
            "to DistributedDataParallel. Wrap the model in it and run the last pass of a step outside "
            "no_sync(), or call optimizer.backward(losses), which averages by itself."
        )
    weight = fmean(weights, sizes) if any(sizes) else 0.0
    whole, _ = joined(batch.with_weight(weight), {}, ranks, parameters)
    return replace(whole, weight=weight / ranks.size)


def gathered(value: Any, ranks: Ranks, device: torch.device) -> list[Any]:
    """Every rank's value, with its tensors on `device`. A rank reads its own back too, so that all round alike."""
    if ranks.size == 1:
        return [value]
    file = io.BytesIO()
    torch.save(value, file)
    shares = ranks.gather_objects(file.getvalue())
    return [torch.load(io.BytesIO(share), map_location=device, weights_only=False) for share in shares]
