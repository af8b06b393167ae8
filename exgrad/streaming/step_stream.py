"""A stream for exgrad's optimizers and monitor, which have no block around the user's ``backward()``."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from operator import iadd
from typing import Any

from torch import Tensor

from exgrad.einsum.cost import DEFAULT_MAX_BYTES
from exgrad.errors import ExgradError
from exgrad.first_order.gradients import Gradients
from exgrad.first_order.trees import Wrt
from exgrad.ownership.structure import Mixing
from exgrad.streaming.requests import Handle, Request
from exgrad.streaming.stream import Stream


class StepStream(Stream):
    """Its trees have at least single precision. Its hooks last only as long as somebody holds it."""

    def __init__(
        self, losses: Tensor, wrt: Wrt, *, mixing: Mixing = "exact", max_bytes: float = DEFAULT_MAX_BYTES
    ) -> None:
        super().__init__(losses, wrt, mixing, False, max_bytes, widened=True)
        self.total_count = self._folds.total_count  # the examples of all ranks, under FSDP2
        self.is_sharded, self.of_all_ranks = bool(self._folds.shards), self._folds.shards.of_all_ranks
        self.gradient_divisor = self._folds.shards.gradient_divisor()
        self.is_checkpointed = self._watcher.plan.is_checkpointed  # the oldest releases of torch do not tell
        self.close, self.cancel = self._watcher.close, self._watcher.cancel
        found = zip(self._folds.layout.names, self._watcher.plan.graph.topology.targets, strict=True)
        self.unused_parameters = [
            name for name, edge in found if edge is None and (len(self) or self.is_sharded)
        ]

    def open(self, on_done: Callable[[], None] | None = None) -> None:
        """Wait for the user's pass. As that ends, the results are ready, and ``on_done`` is called.

        An empty batch that is not sharded waits for nothing, and is ready at ``close``.
        """
        self._watcher.watch(on_done)

    @property
    def is_done(self) -> bool:
        return self._watcher.is_done

    @property
    def seed(self) -> Tensor | None:
        """The gradient with which the user's pass reached the losses, on the CPU."""
        return self._watcher.seed

    @property
    def has_other_terms(self) -> bool:
        """Whether the user's pass reached a parameter other than through the losses."""
        return self._watcher.has_other_terms

    def each(self, compute: Callable[[Gradients], Any]) -> Handle:
        """A list of what ``compute`` makes of this rank's gradients by some parameters at a time."""
        return self._add(Request(lambda part: [compute(part)], iadd, []))

    def kept(self) -> Handle:
        """The whole ``Gradients``, which holds every layer's factors."""
        if self.is_sharded:
            raise ExgradError(
                "This needs the gradients by all parameters at once, which no rank of a model sharded by FSDP2 can "
                "hold. Use a method that works entry by entry, such as ExactAdam, or whole parameters."
            )
        self._watcher.plan.part_bytes = inf
        return self._add(Request(lambda part: part, lambda _, part: part, None))
