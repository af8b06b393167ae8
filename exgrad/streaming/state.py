"""A stream's life: it takes requests, is served by passes, and then has their results or a reason why not."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from weakref import WeakMethod

from torch import Tensor

from exgrad.capture import Options
from exgrad.checks import working_dtype
from exgrad.errors import ExgradError
from exgrad.first_order.arguments import capture_of, check_losses, check_options, is_empty
from exgrad.first_order.trees import Layout, Wrt, layout_of, named_tensors
from exgrad.graph.calls import no_side_effects
from exgrad.ownership.structure import Mixing
from exgrad.streaming.plan import StreamPlan
from exgrad.streaming.requests import Folds, Handle, Request
from exgrad.streaming.shards import Shards
from exgrad.streaming.watcher import Watcher


class StreamState:
    """With ``widened``, trees have at least single precision."""

    @no_side_effects
    def __init__(
        self, losses: Tensor, wrt: Wrt, mixing: Mixing, strict: bool, max_bytes: float, widened: bool = False
    ) -> None:
        options = Options(strict=strict, max_bytes=check_options(mixing, max_bytes))
        layout, tensors, shards = _resolved(wrt, widened)
        self.plan: StreamPlan | None = None
        together = shards.refusing_together if shards else nullcontext
        with together():
            count = 0 if is_empty(losses) else check_losses(losses)
            # A rank without examples still has to meet the others at each unit.
            capture = capture_of(losses, tensors, mixing, bool(shards)) if count or shards else None
        if capture is not None:
            with together():
                self.plan = StreamPlan(losses, layout, capture, shards, options, wrt)
        total_count = sum(shards.of_all_ranks(count)) if shards else count
        self.folds = Folds(layout, shards, count, total_count, options.max_bytes)
        self.unused = self.plan.unused if self.plan else []
        self.is_done = self.is_in_block = self.has_other_terms = False
        self.seed: Tensor | None = None
        self._requests: list[Request] = []
        self._watcher = self.plan and Watcher(self.plan, self._requests, WeakMethod(self._end))
        self._on_done: Callable[[], None] | None = None
        self._failure: str | None = None

    def add(self, request: Request) -> Handle:
        if self.is_done or (self._watcher and self._watcher.pass_id is not None):
            raise ExgradError(
                "The stream's pass has gone by, and its factors with it. Ask for every quantity within the with "
                "block, before backward()."
            )
        self._requests.append(request)
        return Handle(partial(self._result, request))

    def open(self, on_done: Callable[[], None] | None = None, is_block: bool = False) -> None:
        if self.is_done or self.is_in_block:
            raise ExgradError(
                "This stream has been entered before, and serves once. Call exgrad.stream again."
            )
        try:
            self._on_done, self.is_in_block = on_done, is_block
            if self._watcher:
                self._watcher.watch()
        except BaseException:  # an interrupt here comes before the block, so nothing else would undo this
            self.cancel()
            raise

    def close(self) -> None:
        """Take our own passes, if no other has come."""
        self._on_done = None
        try:
            if self._watcher and self._watcher.pass_id is None:
                self._watcher.take_own_passes()
            elif not self._watcher and not self.is_done:
                for request in self._requests:
                    request.take(self.folds.blank(self.folds.layout.leaves))
                self._end(None)
        finally:
            self.cancel()

    def cancel(self) -> None:
        self._on_done = None
        if not self.is_done:
            self._end("The stream has no results, since an error ended its block or its backward pass.")

    def require_results(self) -> None:
        if self.is_in_block or not self.is_done:
            raise ExgradError(
                "This result is not ready: a stream works during the backward pass and as its block ends. Call "
                "result() after the with block."
            )
        if self._failure is not None:
            raise ExgradError(self._failure)

    def _result(self, request: Request) -> Any:
        self.require_results()
        return request.finish(request.total)

    def _end(self, failure: str | None) -> None:
        """And let go of the graph."""
        if self._watcher:
            self._watcher.unhook()
            self.seed, self.has_other_terms = self._watcher.seed, self._watcher.has_other_terms
        on_done, self._on_done = self._on_done, None
        self.is_done, self._failure = True, failure
        self.plan = self._watcher = None
        self._requests = []  # each now lives as long as its handle
        if on_done is not None:
            on_done()


def _resolved(wrt: Wrt, widened: bool) -> tuple[Layout, list[Tensor], Shards | None]:
    """Under FSDP2 the graph has the gathered parameters, and results have the precision of the sharded ones."""
    container, named = named_tensors(wrt)
    shards = Shards.of(list(named.values()))
    tensors = shards.gathered if shards else list(named.values())
    layout = layout_of(container, dict(zip(named, tensors, strict=True)))
    leaves = [
        leaf._replace(dtype=working_dtype(tensor.dtype) if widened else tensor.dtype)
        for leaf, tensor in zip(layout.leaves, shards.sharded if shards else tensors, strict=True)
    ]
    return layout._replace(leaves=tuple(leaves)), tensors, shards
