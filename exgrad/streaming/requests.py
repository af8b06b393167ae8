"""What was asked of a stream, and how the results for some parameters at a time add up to the whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import Any, TypeAlias

from torch import Tensor

from exgrad.errors import ExgradError
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.parameter import ParameterGradients
from exgrad.first_order.trees import Layout, Leaf, Tree
from exgrad.streaming.shards import Shards

Trees: TypeAlias = dict[str, dict[Any, Tensor]]  # by statistic, and then by a parameter's name
Statistics: TypeAlias = Callable[[Gradients], Trees]
_CHANGED = (
    "A tensor that was passed to the stream changed before the stream could read it, as a .grad does in backward(). "
    "Pass a clone."
)


@dataclass(eq=False)
class Request:
    """``total = fold(total, compute(part))`` for each *part*, a ``Gradients`` by some of the parameters."""

    compute: Callable[[Gradients], Any]
    fold: Callable[[Any, Any], Any]
    total: Any
    finish: Callable[[Any], Any] = lambda total: total
    is_late: bool = False  # it needs the total of another request, and so a second pass
    sum_divisor: int = 0  # unless zero, it is Σ g_i over this number, which the user's pass may form anyway

    def take(self, part: Gradients) -> None:
        self.total = self.fold(self.total, self.compute(part))


class Handle:
    """A result of a stream, to be read after its block."""

    def __init__(self, result: Callable[[], Any]) -> None:
        self._result = result

    def result(self) -> Any:
        """What the method of the same name returns on a ``Gradients``."""
        return self._result()

    def __repr__(self) -> str:
        return "<a stream's handle: call result() after the with block>"


@dataclass(frozen=True)
class Folds:
    """Makes the requests for ``count`` examples on this rank, of ``total_count`` on all."""

    layout: Layout
    shards: Shards
    count: int
    total_count: int
    max_bytes: int

    def blank(self, leaves: Sequence[Leaf] | None = None, count: int | None = None) -> Gradients:
        """Gradients that are all zero. Asking them for a quantity checks its arguments before any pass."""
        layout = self.layout if leaves is None else Layout("dict", tuple(leaves))
        count = self.count if count is None else count
        return Gradients._of(layout, [], count, self.max_bytes)

    def added(self, quantity: Callable[..., Tensor], *trees: Tree) -> Request:
        """For a quantity that is a sum over the parameters. It sees each at its position in the whole layout."""
        with self.shards.refusing_together():
            zeros = quantity(self.blank(), *trees)
        positions = self.layout.positions()
        tensors = [self.layout.values(tree, "the tree") for tree in trees]
        versions = [list(map(_version, values)) for values in tensors]

        def compute(part: Gradients) -> Tensor:
            own = [positions[leaf.name] for leaf in part._layout.leaves]
            arguments = [self._gathered(values, own) for values in tensors]
            for values, earlier in zip(tensors, versions, strict=True):
                if any(_version(values[at]) != earlier[at] for at in own):
                    raise ExgradError(_CHANGED)
            moved = [
                ParameterGradients(positions[g.leaf.name], g.leaf, g.array, g.max_bytes)
                for g in part._parameters
            ]
            whole = Gradients(self.layout, moved, self.count, self.max_bytes, part._provenance)
            return quantity(whole, *arguments)

        return Request(compute, add, zeros)

    def squared_norms(self) -> Request:
        zeros = self.blank().norms()
        return Request(lambda part: part.norms().square().to(zeros.device), add, zeros, Tensor.sqrt)

    def trees(self, statistics: Statistics) -> Request:
        """For a quantity that treats each parameter on its own. The result is a tree, or a tuple of several."""

        def finish(total: Trees) -> Any:
            trees = [
                self.layout.build([tree[leaf.name] for leaf in self.layout.leaves]) for tree in total.values()
            ]
            return trees[0] if len(trees) == 1 else tuple(trees)

        return Request(statistics, merged, {}, finish)

    def summed(self, statistics: Statistics) -> Statistics:
        """Sums over this rank's examples, as those over all ranks' examples."""
        return partial(self._scattered, statistics, 1) if self.shards else statistics

    def averaged(self, statistics: Statistics) -> Statistics:
        """Means over this rank's examples, as those over all ranks' examples."""
        if not self.total_count:
            raise ExgradError(
                "A mean over the examples was asked for, and the batch is empty. Skip this batch, or divide sum() "
                "by the expected batch size."
            )
        weight = self.count / self.total_count

        def of_all_ranks(part: Gradients) -> Trees:
            return self._scattered(
                statistics, weight, part if self.count else self.blank(part._layout.leaves, 1)
            )

        return of_all_ranks if self.shards else statistics

    def _scattered(self, statistics: Statistics, weight: float, part: Gradients) -> Trees:
        refusal = None
        try:
            trees = statistics(part)
        except ExgradError as error:  # the other ranks may not have refused, and would wait for this one
            refusal, trees = error, statistics(self.blank(part._layout.leaves, len(part)))
        positions = self.layout.positions()
        trees = {
            statistic: {
                name: self.shards.scattered_sum(positions[name], own * weight) for name, own in tree.items()
            }
            for statistic, tree in trees.items()
        }
        if refusal is not None:
            raise refusal
        return trees

    def _gathered(self, tensors: Sequence[Any], positions: Sequence[int]) -> Tree:
        values = list(tensors)
        for at in positions:
            values[at] = values[at].full_tensor() if hasattr(values[at], "full_tensor") else values[at]
        return self.layout.build(values)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def merged(total: Trees, more: Trees) -> Trees:
    for statistic, tree in more.items():
        total.setdefault(statistic, {}).update(tree)
    return total
