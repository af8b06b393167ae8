"""The picture of a clustering."""

from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from exgrad.cluster.geometry import directions, unit_scale
from exgrad.data import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_POINTS = 5000
_MOST_NUMBERED = 100


def plot_clustering(labels: Tensor, sizes: Tensor, variances: Tensor, features: Tensor | None) -> "Figure":
    pyplot = require("matplotlib.pyplot", extra="plot")
    panels = 1 if features is None else 2
    figure, axes = pyplot.subplots(
        1, panels, figsize=(5.5 * panels, 4.5), layout="constrained", squeeze=False
    )
    colors = pyplot.get_cmap("tab20")(torch.arange(len(sizes)).numpy() % 20)
    _plot_clusters(axes[0, 0], sizes, variances.sqrt(), colors)
    if features is not None:
        shown = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:_MOST_POINTS]
        _plot_examples(axes[0, 1], features[shown], colors[labels[shown].numpy()])
    return cast("Figure", figure)


def _plot_clusters(axes: Any, sizes: Tensor, spreads: Tensor, colors: Any) -> None:
    costs = (sizes * spreads).double()
    areas = 15 + 150 * costs / (costs.max() or 1)
    axes.scatter(sizes.numpy(), spreads.numpy(), s=areas.numpy(), c=colors, alpha=0.8, linewidths=0)
    if len(sizes) <= _MOST_NUMBERED:
        for k, place in enumerate(zip(sizes.tolist(), spreads.tolist(), strict=True)):
            axes.annotate(str(k), place, fontsize=6, ha="center", va="center")
    _log_scale(axes, spreads)
    axes.set(
        xscale="log",
        xlabel="size $n_k$",
        ylabel=r"spread $\sqrt{v_k}$",
        title="Clusters: a larger dot gets more draws",
    )


def _plot_examples(axes: Any, features: Tensor, colors: Any) -> None:
    points, scale = unit_scale(features.double())
    unit = directions(points)
    unit -= unit.mean(0)
    along = unit @ torch.linalg.svd(unit, full_matrices=False).Vh[0]
    norms = points.norm(dim=1) * scale
    axes.scatter(along.numpy(), norms.numpy(), s=5, c=colors, linewidths=0)
    _log_scale(axes, norms)
    axes.set(
        xlabel="direction (first principal component)",
        ylabel="norm",
        title="Examples, colored by cluster",
    )


def _log_scale(axes: Any, values: Tensor) -> None:
    """A logarithmic y axis that still has a place for zero."""
    if values.min() > 0:
        axes.set_yscale("log")
    elif values.max() > 0:
        threshold = 10 ** float(values[values > 0].min().log10().floor())
        axes.set_yscale("symlog", linthresh=threshold, linscale=0.3)
        axes.set_ylim(-threshold / 2, 1.5 * float(values.max()))
