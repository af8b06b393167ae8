"""From a model and a data set to a clustering."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from exgrad.checks import require_count, require_finite_rows, working_dtype
from exgrad.cluster.clustering import Clustering, check_clustering, numbered, require_same_examples
from exgrad.cluster.geometry import directions
from exgrad.cluster.partition import partition
from exgrad.data import Batch, Data, Group, Loss, Ranks, Runner
from exgrad.data.batch import leaves
from exgrad.data.layers import Layers, chosen_parameters
from exgrad.errors import ExgradError
from exgrad.store import GradientStore
from exgrad.store.rows import NO_CLASS
from exgrad.store.sketches import require_same_map, sketches_and_norms

_DEFAULT_CLUSTERS = 64
_NO_CLASSES = "within_class=True needs targets that are one whole-numbered class per example. Leave it out."


def cluster_gradients(
    model: nn.Module,
    data: Data | GradientStore,
    *,
    n_clusters: int | None = None,
    loss: Loss | None = None,
    layers: Layers = None,
    within_class: bool = False,
    warm_start: Clustering | None = None,
    labels: ArrayLike | None = None,
    on: Literal["gradients", "inputs"] = "gradients",
    sketch_dim: int = 128,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = False,
    group: Group = None,
) -> Clustering:
    """Partition the examples so that Σ_k n_k √v_k is small, v_k being the variance of cluster k's gradients.

    Under the best allocation, the variance of a stratified batch's gradient is the square of that sum, over
    N² times the batch size. Each gradient is kept as `sketch_dim` numbers, so memory is N x `sketch_dim`, and
    the result's variances are estimates unless there are at most that many parameters.

    Args:
        data: a data set, or a `GradientStore` of this model, whose sketches are then shortened to `sketch_dim`.
        n_clusters: 64 by default, or as many as `warm_start` has. About half the batch size works well.
        layers: use only these modules or parameters, given as objects or by name.
        within_class: let no cluster hold two classes.
        warm_start: an earlier clustering of the same examples to start from, which is quicker.
        labels: keep this partition, and only measure it.
        on: "inputs" clusters the inputs instead, and takes the variances from them.

    >>> inputs, targets = torch.tensor([[1.0], [1.1], [1.0], [0.9]]), torch.tensor([0, 0, 1, 1])
    >>> clustering = cluster_gradients(nn.Linear(1, 2), (inputs, targets), n_clusters=2, within_class=True)
    >>> clustering.labels
    tensor([0, 0, 1, 1])
    """
    ranks = Ranks(group)
    with ranks.together():
        if on not in ("gradients", "inputs"):
            raise ExgradError(f"on={on!r} is not something to cluster. Pass 'gradients' or 'inputs'.")
        if on == "inputs" and layers is not None:
            raise ExgradError("layers= chooses among gradients, which on='inputs' ignores. Leave one out.")
        if on == "inputs" and isinstance(data, GradientStore):
            raise ExgradError("A store holds no inputs to cluster. Leave on= out, or pass the data set.")
        if labels is not None and (n_clusters is not None or within_class or warm_start is not None):
            raise ExgradError(
                "labels= fixes the partition, so n_clusters, within_class and warm_start would have no "
                "effect. Leave them out."
            )
        sketch_dim, seed = require_count(sketch_dim, "sketch_dim"), require_count(seed, "seed", least=0)
        if isinstance(data, GradientStore):
            size = len(data)
        else:
            runner = Runner(model, data, loss, chunk_size, seed, progress, group, ordered=True)
            runner.description = "Sketching"
            size = runner.size
        fixed = start = None
        if labels is not None:
            fixed = numbered(labels, "labels")
            require_same_examples("labels", len(fixed), size)
        if warm_start is not None:
            check_clustering(warm_start, "warm_start")
            start = warm_start.labels
            require_same_examples("warm_start", len(start), size)
        if n_clusters is not None:
            why = f": no cluster is empty, so there are at least 1 and no more than the {size} examples"
            require_count(n_clusters, "n_clusters", most=size, why=why)

        if isinstance(data, GradientStore):
            if ranks.rank == 0:  # whose buffers the store was built with
                data._origin.require(model, layers, "The store")
                if data._probe is not None:
                    data._probe.require(model, {}, loss, loss is not None, "The store")
            features, classes = _from_store(data, sketch_dim, seed, within_class)
        else:
            parameters = chosen_parameters(runner.model, layers) if on == "gradients" else None
            features, classes = _sketch(runner, parameters, sketch_dim, seed, within_class)
        require_finite_rows(features.abs().amax(1).isfinite(), on)

        def cluster() -> dict[str, Any]:
            found = fixed
            if found is None:
                count = _cluster_count(n_clusters, warm_start, classes, size)
                found = partition(features, count, classes, start, polar=on == "gradients", seed=seed)
            # In float64, since the squares of large gradients overflow.
            norms = features.double().norm(dim=1).to(features) if on == "gradients" else None
            return Clustering(found, features=features).state_dict() | {"norms": norms}

        clustering = Clustering.from_state_dict(ranks.from_first(cluster))
    clustering.features = features
    return clustering


def _cluster_count(
    asked: int | None, warm_start: Clustering | None, classes: Tensor | None, size: int
) -> int:
    class_count = 1 if classes is None else int(classes.max()) + 1
    if asked is None:
        return max(class_count, min(size, warm_start.n_clusters if warm_start else _DEFAULT_CLUSTERS))
    if asked < class_count:
        raise ExgradError(
            f"n_clusters={asked} is fewer than the {class_count} classes, and within_class=True needs a "
            f"cluster for each. Ask for at least {class_count}."
        )
    return int(asked)


def _from_store(
    store: GradientStore, dim: int, seed: int, with_classes: bool
) -> tuple[Tensor, Tensor | None]:
    if with_classes and (store._classes == NO_CLASS).any():
        raise ExgradError(_NO_CLASSES)
    width = min(store._about.sketch_dim, store._about.entries)  # the rest is padding
    features = store.norms.new_empty(len(store), min(width, dim))
    shortened = _shortener(dim, seed)
    for rows, block in store.chunks():
        features[rows] = directions(shortened(block[:, :width])) * store.norms[rows, None]
    return features, numbered(store._classes, "targets") if with_classes else None


def _sketch(
    runner: Runner, parameters: dict[str, Tensor] | None, dim: int, seed: int, with_classes: bool
) -> tuple[Tensor, Tensor | None]:
    """Every example's features, of its gradient or else its inputs, and its class if asked for."""
    require_same_map(runner.ranks, dim, seed, parameters or ())
    shortened, widths = _shortener(dim, seed), set()

    def measure(batch: Batch) -> list[Tensor]:
        if parameters is None:
            flat = _flat_inputs(batch)
            widths.add(flat.shape[1])
            sketch = shortened(flat)
        else:
            sketch, norms = sketches_and_norms(runner.forward(batch)[0], parameters, dim, seed)
            # Exact norms are cheap, and much of the gain comes from them: let the sketch give only the direction.
            if sum(map(torch.numel, parameters.values())) > dim:
                sketch = directions(sketch) * norms[:, None]
        return [sketch, _classes(batch)] if with_classes else [sketch]

    with runner.measuring():
        features, *classes = runner.collect(measure)
    if len(widths := set().union(*runner.ranks.gather_objects(widths))) > 1:
        raise ExgradError(
            f"The inputs hold {min(widths)} numbers per example in one batch and {max(widths)} in another, "
            "so they cannot be compared. Pad them all to one size, or cluster the gradients."
        )
    return features, numbered(classes[0], "targets") if with_classes else None


def _flat_inputs(batch: Batch) -> Tensor:
    count = len(batch.rows)
    tensors = [leaf for leaf in leaves(batch.inputs) if isinstance(leaf, Tensor) and leaf.ndim]
    if not tensors or any(len(tensor) != count for tensor in tensors):
        raise ExgradError(
            "The inputs are not tensors with one row per example, which on='inputs' needs. Build a "
            "Clustering from labels of your own, or cluster the gradients."
        )
    flat = torch.cat([tensor.reshape(count, -1) for tensor in tensors], dim=1)
    return flat.to(working_dtype(flat.dtype))


def _shortener(dim: int, seed: int) -> Callable[[Tensor], Tensor]:
    """A random projection of rows that have more than `dim` entries."""

    @lru_cache(maxsize=1)
    def projection(width: int) -> Tensor:
        return torch.randn(width, dim, generator=torch.Generator().manual_seed(seed)).div_(dim**0.5)

    return lambda rows: rows if rows.shape[1] <= dim else rows @ projection(rows.shape[1]).to(rows)


def _classes(batch: Batch) -> Tensor:
    targets, count = batch.targets, len(batch.rows)
    if isinstance(targets, Tensor) and targets.numel() == count and (targets == targets.long()).all():
        return targets.reshape(count).long().cpu()
    raise ExgradError(_NO_CLASSES)
