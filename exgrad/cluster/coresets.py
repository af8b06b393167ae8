"""A subset to train on from scratch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from exgrad.checks import describe, require_count
from exgrad.cluster.geometry import directions, members
from exgrad.cluster.herding import picks, shares
from exgrad.cluster.sampler import require_subset_size
from exgrad.data import Data, Group, Loss, Ranks, Runner
from exgrad.data.layers import Layers, chosen_parameters
from exgrad.errors import ExgradError
from exgrad.store import GradientStore
from exgrad.store.rows import NO_CLASS, classes_of


def coreset(
    checkpoints: Sequence[nn.Module | GradientStore],
    data: Data | None,
    size: int,
    *,
    sketch_dim: int = 1024,
    layers: Layers = None,
    loss: Loss | None = None,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = False,
    group: Group = None,
) -> Tensor:
    """`size` distinct rows of `data`, in its order, to train a new model on without weights.

    Each class gets its share. Its hardest tenth is left out, and the picks cover the directions of the others'
    gradients at all checkpoints, with some preference for hard examples.

    Args:
        checkpoints: about five copies of a model from one short run, or their stores of `data`.
        data: may be None if all checkpoints are stores.
        layers: use only these modules or parameters, by name or as objects of the first module.

    >>> data = torch.randn(40, 3), torch.arange(40) % 2
    >>> rows = coreset([nn.Linear(3, 2)], data, 10)
    >>> data[1][rows].bincount()
    tensor([5, 5])
    """
    ranks = Ranks(group)
    with ranks.together():
        seed = require_count(seed, "seed", least=0)
        modules = _modules_among(checkpoints)
        if data is None and modules:
            raise ExgradError(
                "data is None, but a module has to be run on it. Pass the data set, or only stores."
            )
        names = list(chosen_parameters(modules[0], layers)) if modules and layers is not None else None
        model = modules[0] if modules else nn.Identity()
        runner = None if data is None else Runner(model, data, group=group, ordered=True)
        size = require_subset_size(size, len(checkpoints[0]) if runner is None else runner.size)  # type: ignore[arg-type]
    build = partial(
        GradientStore.build, sketch_dim=sketch_dim, layers=names, loss=loss, chunk_size=chunk_size
    )
    # Each checkpoint gets a map of its own, so that their errors average out.
    stores = [
        one
        if isinstance(one, GradientStore)
        else build(one, data, seed=seed + at, progress=progress, group=group)  # type: ignore[arg-type]
        for at, one in enumerate(checkpoints)
    ]
    with ranks.together():
        _require_one_data_set(stores, None if modules else runner)
        return ranks.from_first(lambda: _choose(stores, size))


def _choose(stores: list[GradientStore], size: int) -> Tensor:
    def read(rows: Tensor) -> Tensor:
        parts = [directions(torch.from_numpy(store.sketches[rows.numpy()])).float() for store in stores]
        return torch.cat(parts, 1).div_(len(stores) ** 0.5)

    classes, norms = stores[0]._classes, torch.stack([store.norms for store in stores], 1)
    groups = members(classes.unique(return_inverse=True)[1])
    if (classes == NO_CLASS).any() or len(groups) > size:
        groups = (torch.arange(len(classes)),)
    counts = [1 + share for share in shares(size - len(groups), [len(rows) - 1 for rows in groups])]
    chosen = [
        part for rows, count in zip(groups, counts, strict=True) for part in picks(rows, count, norms, read)
    ]
    return torch.cat(chosen).sort().values


def _modules_among(checkpoints: Sequence[object]) -> list[nn.Module]:
    is_list = isinstance(checkpoints, list | tuple) and len(checkpoints) > 0
    if not is_list or not all(isinstance(one, nn.Module | GradientStore) for one in checkpoints):
        raise ExgradError(
            f"checkpoints is {describe(checkpoints)}, but not a list of modules or stores. Pass a list with a "
            "copy.deepcopy(model) from each epoch of a short run, or with their GradientStores."
        )
    if len(set(map(id, checkpoints))) < len(checkpoints):
        raise ExgradError(
            "checkpoints holds one object several times, and so only its last weights. Keep a copy.deepcopy(model) "
            "of each checkpoint."
        )
    return [one for one in checkpoints if isinstance(one, nn.Module)]


def _require_one_data_set(stores: list[GradientStore], runner: Runner | None) -> None:
    classes = [store._classes for store in stores]
    if runner is not None:
        classes += runner.collect(lambda batch: [classes_of(batch)])
    if not all(torch.equal(classes[0], other) for other in classes):
        raise ExgradError(
            f"The stores and the data differ in their examples or classes (they have {[*map(len, classes)]} rows), so "
            "their rows do not match. Build every store from this data set, in one order."
        )
