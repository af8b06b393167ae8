"""Records a capture's work on the δs, and runs only that for the next graph with the same signature."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from exgrad.capture.backward import Seeds, Stops, visit
from exgrad.capture.gathering import Captured, Gathering
from exgrad.capture.graph import Graph
from exgrad.capture.nodes import Gradients, SavedTensors
from exgrad.einsum.template import Filled, Template, tensors_in
from exgrad.recording import Deviation, Memo, Recorder, Run


class Unwatched:
    """What a capture tells of its progress. Only its own work is watched: never the pass, with the user's hooks."""

    watching: AbstractContextManager[object] = nullcontext()

    def begin(self, state: Gathering) -> None:
        pass

    def receive(self, vertex: int, deltas: Gradients) -> Gradients:
        return deltas

    def end(self) -> None:
        pass


class _Watched(Unwatched):
    def __init__(self) -> None:
        self.watching = self.recorder = Recorder()
        self._devices: set[torch.device] = set()

    def begin(self, state: Gathering) -> None:
        self.recorder.refer([state.reader, *state.graph.nodes])

    def receive(self, vertex: int, deltas: Gradients) -> Gradients:
        self._devices.update(delta.device for delta in deltas if delta is not None)
        if len(self._devices) > 1:  # each has a thread of its own, so the δs come in no fixed order
            self.recorder.spoil()
        self.recorder.take(vertex)
        return tuple([self.recorder.take(delta) for delta in deltas])

    def end(self) -> None:
        self.recorder.take(None)


def rerun_or_record(
    memo: Memo[Captured], graph: Graph, seeds: Seeds, stops: Stops, capture: Callable[[Unwatched], Captured]
) -> Captured:
    if started := memo.start():
        try:
            return _rerun(*started, graph, seeds, stops)
        except Deviation:
            memo.drop()
    if not memo.is_due:
        return capture(Unwatched())
    watcher = _Watched()
    captured = capture(watcher)
    tensors = tensors_in(captured.totals)
    program = None if captured.slow else watcher.recorder.finish(tensors)
    template = Template(captured.totals, tensors)
    memo.keep(program, captured._replace(totals=Filled(template, ())))
    return captured._replace(totals=Filled(template, tensors)) if program else captured


def _rerun(run: Run, recorded: Captured, graph: Graph, seeds: Seeds, stops: Stops) -> Captured:
    lock = threading.Lock()

    def receive(vertex: int, deltas: Gradients) -> None:
        with lock:
            try:
                run.send(vertex)
                for delta in deltas:
                    run.send(delta)
            except StopIteration:  # another device's thread met a deviation first
                raise Deviation from None

    run.send([SavedTensors(), *graph.nodes])
    visit(graph, seeds, stops, receive)
    assert isinstance(recorded.totals, Filled)
    return Captured(Filled(recorded.totals.template, run.send(None)), recorded.rules, recorded.slow)
