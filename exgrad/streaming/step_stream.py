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
from exgrad.streaming.state import StreamState
from exgrad.streaming.stream import Stream


class StepStream(Stream):
    """Its trees have at least single precision. Its hooks last only as long as somebody holds it."""

    def __init__(
        self, losses: Tensor, wrt: Wrt, *, mixing: Mixing = "exact", max_bytes: float = DEFAULT_MAX_BYTES
    ) -> None:
        super().__init__(StreamState(losses, wrt, mixing, False, max_bytes, widened=True))
        self.total_count = self._folds.total_count  # the examples of all ranks, under FSDP2
        self.is_sharded = self._folds.shards is not None
        self.unused_parameters = self._state.unused

    def open(self, on_done: Callable[[], None] | None = None) -> None:
        """Wait for the user's pass. As that ends, the results are ready, and ``on_done`` is called.

        An empty batch that is not sharded waits for nothing, and is ready at ``close``.
        """
        self._state.open(on_done)

    def close(self) -> None:
        """Take a pass of our own, if no other has come."""
        self._state.close()

    def cancel(self) -> None:
        self._state.cancel()

    @property
    def is_done(self) -> bool:
        return self._state.is_done

    @property
    def seed(self) -> Tensor | None:
        """The gradient with which the user's pass reached the losses."""
        return self._state.seed

    @property
    def has_other_terms(self) -> bool:
        """Whether the user's pass reached a parameter other than through the losses."""
        return self._state.has_other_terms

    def of_all_ranks(self, value: Any) -> list[Any]:
        """This value on each rank that holds a shard."""
        return self._folds.shards.of_all_ranks(value) if self._folds.shards else [value]

    @property
    def gradient_divisor(self) -> float:
        """What FSDP2 divides the sum of the ranks' gradients by."""
        return self._folds.shards.gradient_divisor() if self._folds.shards else 1

    def each(self, compute: Callable[[Gradients], Any]) -> Handle:
        """A list of what ``compute`` makes of this rank's gradients by some parameters at a time."""
        return self._state.add(Request(lambda part: [compute(part)], iadd, []))

    def kept(self) -> Handle:
        """The whole ``Gradients``, which holds every layer's factors."""
        if self.is_sharded:
            raise ExgradError(
                "This needs the gradients by all parameters at once, which no rank of a model sharded by FSDP2 can "
                "hold. Use a method that works entry by entry, such as ExactAdam, or whole parameters."
            )
        if self._state.plan is not None:
            self._state.plan.part_bytes = inf
        return self._state.add(Request(lambda part: part, lambda _, part: part, None))
