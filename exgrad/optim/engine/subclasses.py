"""Checks of what a researcher's own `statistics` and `directions` return."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from exgrad import Gradients
from exgrad.checks import describe
from exgrad.errors import ExgradError
from exgrad.optim.engine.batch import Batch
from exgrad.optim.engine.checked import Slot

_TOLERANCE = 0.02  # for half precision


def is_ours(method: Callable[..., Any]) -> bool:
    return method.__module__.startswith("exgrad.")


def require_means(statistics: Callable[[Gradients], Any], g: Gradients, whole: Batch) -> bool:
    """Raise unless the statistics of two parts of `g` average to those of the `whole`. False if `g` cannot tell."""
    if len(g) < 2:
        return False
    first, second = (Batch.of(statistics(part), part) for part in (g[:1], g[1:]))
    for statistic, tree in (first + second).means.items():
        means = whole.means[statistic]
        alike = all(mean.shape == means[name].shape for name, mean in tree.items())
        error = sum(float(mean.dist(means[name])) for name, mean in tree.items()) if alike else float("inf")
        if error > _TOLERANCE * sum(float(mean.norm()) for mean in means.values()):
            raise ExgradError(
                f"The statistic {statistic!r} is not a mean over the examples, so accumulated calls and ranks cannot "
                "be combined. Return means, such as g.mean() and g.second_moment(), or g itself, and form sums, "
                "variances and quantiles from them in directions()."
            )
    return True


def checked_directions(directions: Any, slots: list[Slot]) -> list[Tensor]:
    found = [] if directions is None else list(directions)
    if len(found) != len(slots):
        raise ExgradError(
            f"directions() gave {len(found)} tensors for {len(slots)} slots. Return or yield one for each, in order."
        )
    for direction, slot in zip(found, slots, strict=True):
        if not isinstance(direction, Tensor) or direction.shape != slot.parameter.shape:
            raise ExgradError(
                f"directions() gave {describe(direction)} for {slot.name}, which has shape "
                f"{tuple(slot.parameter.shape)}. Give each slot a tensor of its parameter's shape."
            )
    return found
