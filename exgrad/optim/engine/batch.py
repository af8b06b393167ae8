"""The statistics of some examples: how they follow a change of the gradients, and join over calls and ranks."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from exgrad import Gradients
from exgrad.checks import describe, working_dtype
from exgrad.errors import ExgradError
from exgrad.optim.engine.changes import Factors
from exgrad.optim.engine.slots import Tree, local

WHOLE = ""  # in place of a parameter's name, for a statistic of all parameters


class Law(NamedTuple):
    """If the gradients are multiplied by c, a statistic is multiplied by |c|^degree, and by c's sign if it is odd."""

    degree: float | None  # None if no power of c will do
    is_odd: bool = False
    is_entrywise: bool = False  # then c may differ from entry to entry

    def power(self, factor: float | Tensor | None) -> Any:
        """What the statistic is multiplied by, or None if it cannot follow."""
        if isinstance(factor, Tensor):
            return factor**self.degree if self.degree and self.is_entrywise else None
        if factor is None:
            return None
        if self.degree is None:
            return 1.0 if math.isclose(factor, 1, rel_tol=1e-5) else None
        return math.copysign(abs(factor) ** self.degree, factor if self.is_odd else 1)


@dataclass
class Batch:
    """The statistics of the `size` examples since the last step. `batch[name]` is one of them."""

    size: int = 0
    # Means over the examples, by statistic and parameter name. What is absent counts as zero.
    means: dict[str, Tree] = field(default_factory=dict)
    # What cannot be averaged, such as factored gradients, in the order of the examples.
    pieces: dict[str, list[Any]] = field(default_factory=dict)
    # By statistic. One without a law, such as the Fisher, describes the model and stays as it is.
    laws: dict[str, Law] = field(default_factory=dict)
    # The parameters that some example used, and those of which something has set entries to zero.
    names: set[str] = field(default_factory=set)
    masked: set[str] = field(default_factory=set)
    # What each example's gradient is multiplied by in `.grad`. The statistics do not hold this factor yet.
    weight: float = 1.0
    # Why the statistics do not belong to `.grad`, so that no step can be taken.
    refusal: str | None = None

    @classmethod
    def of(cls, statistics: Any, g: Gradients) -> "Batch":
        """From what an optimizer's `statistics(g)` returned."""
        if not isinstance(statistics, Mapping):
            raise ExgradError(
                f"statistics() returned {describe(statistics)}, which names no statistic. Return a dict, such as "
                "{'square': g.second_moment()}."
            )
        batch = cls(len(g))
        for name, value in statistics.items():
            tree = {WHOLE: value} if isinstance(value, Tensor) else value
            if isinstance(value, Gradients):
                batch.pieces[name] = [value]
                batch.laws[name] = Law(1, is_odd=True, is_entrywise=True)
            elif isinstance(tree, Mapping) and all(isinstance(mean, Tensor) for mean in tree.values()):
                batch.means[name] = used(tree, g.unused_parameters)
            else:
                raise ExgradError(
                    f"The statistic {name!r} is {describe(value)} that cannot be averaged. Return a dict with one "
                    "tensor for each parameter, one tensor, or a Gradients. Pairs go under two names."
                )
        return batch

    def __getitem__(self, statistic: str) -> Any:
        if statistic in self.pieces:
            return self.pieces[statistic]
        return self.means[statistic].get(WHOLE, self.means[statistic])

    def scaled(self, factors: Factors) -> "Batch":
        """The statistics that the examples would have had with their gradients multiplied by `factors`."""
        factors = {name: factor for name, factor in factors.items() if not _is_one(factor)}
        masked = {name for name, factor in factors.items() if _has_zeros(factor)}
        batch = replace(self, means=dict(self.means), pieces=dict(self.pieces), masked=self.masked | masked)
        for statistic, law in self.laws.items() if factors else ():
            powers = {name: law.power(factor) for name, factor in factors.items()}
            tree = self.means.get(statistic, {})
            if WHOLE in tree:
                alike = {powers.get(name, 1.0) for name in self.names}
                powers[WHOLE] = alike.pop() if len(alike) == 1 else None
            if lost := [name for name, power in powers.items() if power is None]:
                return replace(self, refusal=_cannot_follow(statistic, lost[0], factors.get(lost[0])))
            if statistic in self.pieces:
                batch.pieces[statistic] = [g._times(powers) for g in self.pieces[statistic]]
            else:
                changed = {name: mean * powers[name] for name, mean in tree.items() if name in powers}
                batch.means[statistic] = tree | changed
        return batch

    def with_weight(self, weight: float) -> "Batch":
        """The same terms of `.grad`, with another part of their factor held by the statistics."""
        if not weight:
            return self
        return replace(self.scaled(dict.fromkeys(self.names, self.weight / weight)), weight=weight)

    def __add__(self, later: "Batch") -> "Batch":
        """The batch of both sets of examples."""
        if not (self.size and later.size):
            return replace(self if self.size else later, refusal=self.refusal or later.refusal)
        share = later.size / (self.size + later.size)
        weight = self.weight + share * (later.weight - self.weight)
        first, second = self.with_weight(weight), later.with_weight(weight)
        both = Batch(first.size + second.size, laws=first.laws | second.laws, weight=weight)
        both.names = first.names | second.names
        both.masked = first.masked | second.masked
        both.refusal = first.refusal or second.refusal
        for key in first.means | second.means:
            both.means[key] = blend(first.means.get(key, {}), second.means.get(key, {}), share)
        for key in first.pieces | second.pieces:
            both.pieces[key] = first.pieces.get(key, []) + second.pieces.get(key, [])
        return both


def used(tree: Any, unused: Collection[str]) -> Tree:
    """`tree` in the precision of statistics, without the parameters that the losses do not depend on."""
    return {name: local(t).to(working_dtype(t.dtype)) for name, t in tree.items() if name not in unused}


def blend(first: Tree, second: Tree, share: float) -> Tree:
    """(1 − share) · first + share · second, where what is absent counts as zero."""
    tree = {name: mean * (1 - share) for name, mean in first.items() if name not in second}
    for name, mean in second.items():
        tree[name] = first[name].to(mean.dtype).lerp(mean, share) if name in first else mean * share
    return tree


def _is_one(factor: float | Tensor | None) -> bool:
    return isinstance(factor, float) and math.isclose(factor, 1, rel_tol=1e-12)


def _has_zeros(factor: float | Tensor | None) -> bool:
    return not factor.all() if isinstance(factor, Tensor) else factor == 0


def _cannot_follow(statistic: str, name: str, factor: float | Tensor | None) -> str:
    if name == WHOLE:
        change = "The parameters' gradients were scaled by different factors"
        remedy = "Clip them all together"
    elif factor is None:
        change = f"The gradient of {name} was changed otherwise than by scaling, masking or clipping"
        remedy = "Add any penalty to each loss, or pass weight_decay="
    elif isinstance(factor, Tensor):
        change = f"The gradient of {name} was changed entry by entry after the backward pass"
        remedy = "Clip by norm, and mask in a hook on the parameter"
    else:
        change = f"The gradient of {name} is {factor:.3g} times that of the examples' mean loss"
        remedy = "Do not clip it, and weight each accumulated loss by its share of the examples"
    return f"{change}, which the statistic {statistic!r} cannot follow. {remedy}."
