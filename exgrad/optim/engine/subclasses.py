"""What the engine must find out about a researcher's own `statistics` and `directions`."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from exgrad import Gradients
from exgrad.checks import describe
from exgrad.errors import ExgradError
from exgrad.optim.engine.batch import Batch, Law
from exgrad.optim.engine.examples import ReducedExamples
from exgrad.optim.engine.slots import Slot, Tree, local

Statistics = Callable[[Gradients], Any]

_TOLERANCE = 0.02  # for half precision
_PROBE = 2.0**10  # a factor that rounds nothing, and is large enough to meet a bound, as that of `g.clip`


def is_ours(method: Callable[..., Any]) -> bool:
    return method.__module__.startswith("exgrad.")


class StatisticsTrial:
    """Tries a subclass's `statistics` on the first gradients that can tell how they behave."""

    def __init__(self) -> None:
        self._laws: dict[str, Law] = {}
        self._are_means = False

    def laws(
        self, statistics: Statistics, g: Gradients, batch: Batch, examples: ReducedExamples
    ) -> dict[str, Law]:
        if is_ours(statistics):  # all of those are second moments
            return dict.fromkeys(batch.means, Law(2))
        if (examples.earlier or examples.ranks.size > 1) and not self._are_means:
            self._are_means = _require_means(statistics, g, batch)
        if batch.means.keys() - self._laws.keys():
            self._laws = _laws(statistics, g, batch, examples.parameters) | self._laws
        return self._laws


def _laws(statistics: Statistics, g: Gradients, batch: Batch, parameters: Tree) -> dict[str, Law]:
    """How each mean of `batch` follows a factor on the gradients. One that is zero or not finite cannot tell."""
    factors = (-_PROBE, 1 / _PROBE)
    probed = {f: Batch.of(statistics(g._times(dict.fromkeys(parameters, f))), g).means for f in factors}
    laws = {}
    for statistic, tree in batch.means.items():
        if 0 < _size(tree) < math.inf:
            growth = _size(probed[-_PROBE][statistic]) / _size(tree)
            degree = round(math.log(growth, _PROBE), 2) if 1 <= growth < math.inf else 0.0
            is_entrywise = all(n in parameters and t.shape == parameters[n].shape for n, t in tree.items())
            laws[statistic] = Law(None)
            for law in (Law(degree, is_odd, is_entrywise) for is_odd in (False, True)):
                if all(_agree(probed[factor][statistic], tree, law.power(factor)) for factor in factors):
                    laws[statistic] = law
    return laws


def _require_means(statistics: Statistics, g: Gradients, whole: Batch) -> bool:
    """Raise unless the statistics of two parts of `g` average to those of the `whole`. False if `g` cannot tell."""
    if len(g) < 2 or not all(_size(tree) < math.inf for tree in whole.means.values()):
        return False
    first, second = (Batch.of(statistics(part), part) for part in (g[:1], g[1:]))
    for statistic, tree in (first + second).means.items():
        if not _agree(tree, whole.means[statistic]):
            raise ExgradError(
                f"The statistic {statistic!r} is not a mean over the examples, so accumulated calls and ranks cannot "
                "be combined. Return means, such as g.mean() and g.second_moment(), or g itself, and form sums, "
                "variances and quantiles from them in directions()."
            )
    return True


def _size(tree: Tree) -> float:
    return sum(float(mean.abs().sum()) for mean in tree.values())


def _agree(tree: Tree, expected: Tree, factor: float = 1.0) -> bool:
    if any(mean.shape != expected[name].shape for name, mean in tree.items()):
        return False
    error = _size({name: mean / factor - expected[name] for name, mean in tree.items()})
    return error <= _TOLERANCE * _size(expected)


def checked_directions(directions: Any, slots: list[Slot]) -> list[Tensor]:
    found = [] if directions is None else list(directions)
    if len(found) != len(slots):
        raise ExgradError(
            f"directions() gave {len(found)} tensors for {len(slots)} slots. Return or yield one for each, in order."
        )
    for direction, slot in zip(found, slots, strict=True):
        if not isinstance(direction, Tensor) or direction.shape != local(slot.parameter).shape:
            raise ExgradError(
                f"directions() gave {describe(direction)} for {slot.name}, which has shape "
                f"{tuple(slot.parameter.shape)}. Give each slot a tensor of its parameter's shape."
            )
    return found
