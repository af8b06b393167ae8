"""``stream``, and the quantities that can be asked of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor

from exgrad.capture import Options
from exgrad.einsum.cost import DEFAULT_MAX_BYTES
from exgrad.errors import ExgradError
from exgrad.first_order.arguments import check_options
from exgrad.first_order.gradients import Gradients, clipping_scales
from exgrad.first_order.trees import Tree, Wrt
from exgrad.graph.calls import no_side_effects
from exgrad.ownership.structure import Mixing
from exgrad.streaming.plan import StreamPlan
from exgrad.streaming.requests import Folds, Handle, Request, Statistics, Trees
from exgrad.streaming.watcher import Watcher

_MOMENTS = "mean", "square"


def stream(
    losses: Tensor,
    wrt: Wrt,
    *,
    mixing: Mixing = "exact",
    strict: bool = False,
    max_bytes: int | float = DEFAULT_MAX_BYTES,
) -> Stream:
    """Quantities of the per-example gradients, in the memory of a training step. Use it in a ``with`` statement.

    Say in the block what you want. Each layer's factors are then reduced and dropped as a backward pass goes by. A
    ``backward()`` in the block does to ``.grad`` what it always does, and serves as that pass, however the losses
    are scaled or weighted. If other terms flow into the losses' graph, the stream takes a pass of its own first.
    Without a ``backward()`` it takes one as the block ends, which keeps the graph and leaves ``.grad`` alone.

    Under FSDP2, all ranks must ask for the same. Results with a row for each example are this rank's. Trees cover
    the examples of all ranks, and are sharded as the parameters are.

    The arguments are those of ``exgrad.gradients``.

    >>> import torch
    >>> weight = torch.tensor([1.0, -1.0], requires_grad=True)
    >>> losses = torch.tensor([[3.0, 4.0], [0.0, 2.0]]) @ weight
    >>> with stream(losses, weight) as g:
    ...     norms = g.norms()
    ...     losses.mean().backward()
    >>> norms.result(), weight.grad
    (tensor([5., 2.]), tensor([1.5000, 3.0000]))
    """
    return Stream(losses, wrt, mixing, strict, max_bytes)


class Stream:
    """Made by ``exgrad.stream``. Each method takes the arguments of the one on ``exgrad.Gradients``.

    It returns a handle, whose ``result()`` is ready after the block.

    >>> import torch
    >>> weight = torch.ones(2, requires_grad=True)
    >>> with stream(torch.tensor([[3.0, 4.0], [0.0, 2.0]]) @ weight, weight) as g:
    ...     mean = g.mean()
    >>> mean.result()
    tensor([1.5000, 3.0000])
    """

    @no_side_effects
    def __init__(
        self, losses: Tensor, wrt: Wrt, mixing: Mixing, strict: bool, max_bytes: float, widened: bool = False
    ) -> None:
        options = Options(strict=strict, max_bytes=check_options(mixing, max_bytes))
        plan = StreamPlan(losses, wrt, mixing, options, widened)
        total_count = sum(plan.shards.of_all_ranks(plan.count))
        self._folds = Folds(plan.layout, plan.shards, plan.count, total_count, options.max_bytes)
        self._watcher, self._is_in_block = Watcher(plan), False

    def __len__(self) -> int:
        return self._folds.count

    def __enter__(self) -> Self:
        if self._watcher.is_done or self._is_in_block:
            raise ExgradError(
                "This stream has been entered before, and serves once. Call exgrad.stream again."
            )
        self._watcher.watch()
        self._is_in_block = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_in_block = False
        if kind is not None:
            return self._watcher.cancel()
        self._watcher.close()
        self._require_results()

    def norms(self, per_parameter: bool = False) -> Handle:
        """The 2-norms ``(N,)``, or a tree of each parameter's."""
        if per_parameter:
            return self._add(self._folds.trees(lambda part: {"norms": part.norms(per_parameter=True)}))
        return self._add(self._folds.squared_norms())

    def sum(self, weights: Any = None) -> Handle:
        """The tree Σ w_i g_i, with all weights 1 by default."""
        with self._folds.shards.refusing_together():
            self._folds.blank([min(self._folds.layout.leaves, key=lambda leaf: leaf.size)]).sum(weights)
        weights = weights.clone() if isinstance(weights, Tensor) else copy(weights)  # they are read later
        request = self._folds.trees(self._folds.summed(lambda part: {"sum": part.sum(weights)}))
        request.sum_divisor = 1 if weights is None else 0
        return self._add(request)

    def mean(self) -> Handle:
        """The tree of the mean gradient."""
        request = self._means(lambda part: {"mean": part.mean()})
        request.sum_divisor = len(self)
        return self._add(request)

    def second_moment(self) -> Handle:
        """The tree of the mean of g_i², entry by entry."""
        return self._add(self._means(lambda part: {"square": part.second_moment()}))

    def moments(self) -> Handle:
        """``mean()`` and ``second_moment()``, as a pair."""
        return self._add(self._means(lambda part: dict(zip(_MOMENTS, part.moments(), strict=True))))

    def variance(self) -> Handle:
        """The tree of the mean of (g_i − mean g)², entry by entry."""
        if not self._folds.shards:
            return self._add(self._means(lambda part: {"variance": part.variance()}))
        return self._add(self._folds.trees(partial(_variance, self._folds.averaged(_wide_moments))))

    def gram(self, other: Gradients | None = None) -> Handle:
        """``(N, M)`` inner products with the gradients in ``other``, or with these."""
        return self._add(self._folds.added(partial(Gradients.gram, other=other)))

    def dot(self, v: Tree) -> Handle:
        """``(N,)`` inner products with the tree ``v``, which under FSDP2 may be sharded."""
        return self._add(self._folds.added(Gradients.dot, v))

    def dots(self, vectors: Tree) -> Handle:
        """``(N, M)`` inner products with M trees, given as one tree of ``(M, *shape)``."""
        return self._add(self._folds.added(Gradients.dots, vectors))

    def sketch(
        self, dim: int, *, seed: int = 0, kind: Literal["rank_one", "kronecker"] = "rank_one"
    ) -> Handle:
        """An ``(N, dim)`` random projection that keeps inner products in expectation."""
        return self._add(self._folds.added(partial(Gradients.sketch, dim=dim, seed=seed, kind=kind)))

    def clip(self, max_norm: float | Tree) -> Clipped:
        """The gradients scaled down to the norm ``max_norm``, of which only the ``sum()`` can be asked.

        One bound takes two passes, since the norms must be known first. A tree of bounds takes one.
        """
        with self._folds.shards.refusing_together():
            self._folds.blank().clip(max_norm)
        return Clipped(partial(self._clipped_sum, max_norm))

    def _clipped_sum(self, max_norm: float | Tree) -> Handle:
        folds = self._folds
        if isinstance(max_norm, Mapping | list | tuple):
            bounds = dict(zip(folds.layout.names, folds.layout.values(max_norm, "max_norm"), strict=True))
            return self._add(folds.trees(folds.summed(partial(_clipped_by_parameter, bounds))))
        squares = folds.squared_norms()
        self._add(squares)
        request = folds.trees(folds.summed(partial(_clipped_as_a_whole, squares, max_norm)))
        request.is_late = True
        return self._add(request)

    def _means(self, statistics: Statistics) -> Request:
        return self._folds.trees(self._folds.averaged(statistics))

    def _add(self, request: Request) -> Handle:
        self._watcher.add(request)
        return Handle(partial(self._result, request))

    def _result(self, request: Request) -> Any:
        self._require_results()
        return request.finish(request.total)

    def _require_results(self) -> None:
        if self._is_in_block or not self._watcher.is_done:
            raise ExgradError(
                "This result is not ready: a stream works during the backward pass and as its block ends. Call "
                "result() after the with block."
            )
        if self._watcher.failure is not None:
            raise ExgradError(self._watcher.failure)


class Clipped(NamedTuple):
    """Made by ``Stream.clip``. Its ``sum()`` asks for the tree of the clipped gradients' sum."""

    sum: Callable[[], Handle]


def _clipped_by_parameter(bounds: Mapping[Any, float], part: Gradients) -> Trees:
    return {"sum": part.clip({leaf.name: bounds[leaf.name] for leaf in part._layout.leaves}).sum()}


def _clipped_as_a_whole(squares: Request, bound: float, part: Gradients) -> Trees:
    part._require_unmixed()
    return {"sum": part.sum(clipping_scales(squares.total.sqrt(), bound))}


def _wide_moments(part: Gradients) -> Trees:
    """A rank's own variance keeps its digits, and in double precision so does the spread of the ranks' means."""
    means = {name: mean.double() for name, mean in part.mean().items()}
    squares = {name: variance + means[name].square() for name, variance in part.variance().items()}
    return dict(zip(_MOMENTS, (means, squares), strict=True))


def _variance(moments: Statistics, part: Gradients) -> Trees:
    means, squares = moments(part).values()
    variances = {name: (squares[name] - means[name].square()).clamp(min=0) for name in means}
    return {"variance": {leaf.name: variances[leaf.name].to(leaf.dtype) for leaf in part._layout.leaves}}
