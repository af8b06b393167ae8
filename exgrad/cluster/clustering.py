"""A partition of a data set, with what a sampler needs to know about each part."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from exgrad.checks import require_count, require_finite_rows, require_state, working_dtype
from exgrad.cluster import geometry
from exgrad.cluster.plot import plot_clustering
from exgrad.errors import ExgradError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1  # of its state, and of the samplers'
_MOST_CLUSTERS_TO_LINK = 2000  # linking takes their number squared


class Clustering:
    """Which cluster each example is in, and each cluster's size and variance.

    `labels` has one integer or string per example; clusters are numbered from 0 in the labels' sorted order.
    Give either `variances`, one per cluster, or `features`, one row per example, from which
    v_k = mean |x_i − μ_k|² follows. With neither, all variances are 1, and draws go by size alone.

    Attributes, all on the CPU: `labels` (N,), `sizes` (K,), `variances` (K,), and `features` (N, d) or None.

    >>> clustering = Clustering(["b", "a", "b"], features=[[0.0], [5.0], [4.0]])
    >>> clustering.labels, clustering.sizes, clustering.variances
    (tensor([1, 0, 1]), tensor([1, 2]), tensor([0., 4.]))
    """

    def __init__(
        self, labels: ArrayLike, variances: ArrayLike | None = None, *, features: ArrayLike | None = None
    ) -> None:
        self.labels = numbered(labels, "labels")
        self.sizes = torch.bincount(self.labels)
        self.features: Tensor | None = None
        self.variances = torch.ones(self.n_clusters)
        # All rows, cluster by cluster, with similar ones next to each other as far as the features tell.
        self._order = self.labels.argsort(stable=True)
        self._norms: Tensor | None = None  # of the gradients, where the features stand for those
        if features is not None and variances is not None:
            raise ExgradError("Both variances and features were given, and they may disagree. Pass only one.")
        if features is not None:
            self._measure(_floats(features, "features"))
        elif variances is not None:
            self.variances = _floats(variances, "variances").clone()
        if self.variances.shape != (self.n_clusters,):
            raise ExgradError(
                f"variances has shape {tuple(self.variances.shape)}, but the labels form {self.n_clusters} "
                "clusters. Pass one variance for each label that occurs, in the labels' sorted order."
            )
        if not (self.variances.isfinite() & (self.variances >= 0)).all():
            raise ExgradError(
                "Some variances are negative or not finite, so draws cannot follow them. Pass finite "
                "variances of 0 or more; if they come from gradients, scale the loss down."
            )

    def _measure(self, features: Tensor) -> None:
        if features.ndim == 0 or len(features) != len(self.labels) or features.numel() == 0:
            raise ExgradError(
                f"features has shape {tuple(features.shape)}, but there are {len(self.labels)} labels. "
                "Pass one row of features per example."
            )
        self.features = features.reshape(len(features), -1)
        require_finite_rows(self.features.abs().amax(1).isfinite(), "features")
        points, scale = geometry.unit_scale(self.features)
        _, centers, variances = geometry.moments(points, self.labels, self.n_clusters)
        self.variances = (variances.double() * scale * scale).to(points.dtype)
        members, ordered = geometry.members(self.labels), []
        for k in _similar_side_by_side(centers):
            rows = members[k]
            if len(rows) > 2:
                rows = rows[geometry.principal_positions(points[rows] - centers[k]).argsort(stable=True)]
            ordered.append(rows)
        self._order = torch.cat(ordered)

    @property
    def n_clusters(self) -> int:
        """K, the number of clusters."""
        return len(self.sizes)

    def __repr__(self) -> str:
        return f"Clustering({len(self.labels)} examples in {self.n_clusters} clusters)"

    def typical(self, count: int = 5) -> list[Tensor]:
        """For each cluster, the rows of up to `count` examples nearest to its centre, nearest first.

        >>> Clustering([0, 0, 0, 1], features=[[0.0], [2.0], [7.0], [9.0]]).typical(2)
        [tensor([1, 0]), tensor([3])]
        """
        count = require_count(count, "count")
        if self.features is None:
            raise ExgradError(
                "This clustering has no features, so no example is nearer to a centre than another. Build it "
                "with features=, or with cluster_gradients(model, data, labels=clustering.labels)."
            )
        points, _ = geometry.unit_scale(self.features)
        centers = geometry.moments(points, self.labels, self.n_clusters).centers
        distances = geometry.residuals(points, self.labels, centers).norm(dim=1)
        return [rows[distances[rows].argsort(stable=True)[:count]] for rows in geometry.members(self.labels)]

    def plot(self) -> "Figure":
        """Each cluster's size against its spread and, given features, a map of the examples."""
        return plot_clustering(self.labels, self.sizes, self.variances, self.features)

    def state_dict(self) -> dict[str, Any]:
        """All that sampling and a warm start need, for `torch.save`. The features are left out."""
        return {
            "format_version": FORMAT_VERSION,
            "labels": self.labels.clone(),
            "variances": self.variances.clone(),
            "order": self._order.clone(),
            "norms": None if self._norms is None else self._norms.clone(),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """The clustering that `state_dict()` saved.

        >>> Clustering.from_state_dict(Clustering([0, 1, 1]).state_dict())
        Clustering(3 examples in 2 clusters)
        """
        require_state(state, FORMAT_VERSION, {"labels", "variances", "order", "norms"}, "Clustering")
        clustering = cls(state["labels"], state["variances"])
        order = torch.as_tensor(state["order"]).cpu().clone()
        norms = None if state["norms"] is None else _floats(state["norms"], "norms").clone()
        is_permutation = order.sort().values.equal(torch.arange(len(clustering.labels)))
        is_order = is_permutation and len(clustering.labels[order].unique_consecutive()) == len(
            clustering.sizes
        )
        are_norms = norms is None or (norms.shape == order.shape and (norms.isfinite() & (norms >= 0)).all())
        if not (is_order and are_norms):
            raise ExgradError(
                "The parts of this Clustering state do not fit together: it was changed after it was saved. "
                "Load an unchanged one, or cluster again."
            )
        clustering._order, clustering._norms = order, norms
        return clustering


def numbered(labels: Any, name: str) -> Tensor:
    """`labels` as 0, 1, ... in their sorted order."""
    try:
        array = labels.detach().cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels)
        if array.ndim == 1 and len(array) and (array == array).all():
            return torch.from_numpy(np.unique(array, return_inverse=True)[1]).long()
    except (TypeError, ValueError):
        pass
    raise ExgradError(
        f"The {name} are empty, nested, partly missing or of mixed types, so they do not name one cluster "
        "per example. Pass a flat sequence of integers or of strings."
    )


def check_clustering(value: Any, name: str = "clustering") -> None:
    if not isinstance(value, Clustering):
        raise ExgradError(
            f"{name} is a {type(value).__name__}, not a Clustering. "
            "Pass what cluster_gradients() returned, or wrap your own labels: Clustering(labels)."
        )


def require_same_examples(name: str, covered: int, size: int) -> None:
    if covered != size:
        raise ExgradError(
            f"{name} covers {covered} examples, but the data has {size} examples: it belongs to other data. "
            "Pass the data that it was made for, or make a new one."
        )


def _floats(values: Any, name: str) -> Tensor:
    """A CPU tensor in float64 if `values` are, and in float32 otherwise."""
    try:
        tensor = torch.as_tensor(values if isinstance(values, Tensor | list | tuple) else np.array(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ExgradError(f"The {name} are not an array of numbers ({error}). Pass a tensor.") from error
    return tensor.detach().to("cpu", working_dtype(tensor.dtype))


def _similar_side_by_side(centers: Tensor) -> list[int]:
    """An order of the clusters, for a batch so small that neighbours have to share a draw."""
    from scipy.cluster.hierarchy import leaves_list, linkage

    if not 2 < len(centers) <= _MOST_CLUSTERS_TO_LINK:
        return list(range(len(centers)))
    distances = torch.pdist(geometry.directions(centers.double()))
    return list(leaves_list(linkage(distances.numpy(), "average")))
