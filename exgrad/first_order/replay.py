"""The one seam at which a repeated call skips exgrad's own Python, and only makes the torch calls that it made before.

Each function here gives what the plain call in its docstring gives, bit for bit. When in doubt, it makes that call.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from exgrad.cache import Cache
from exgrad.capture import Capture, Captured, Options
from exgrad.einsum.norms import Squares
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.trees import Layout
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import Grads, Node, SavedTensors
from exgrad.graph.passes import Seeds, Stops, visit
from exgrad.recording import Deviation, Recorder, Recording, Replay

Kept = TypeVar("Kept")
_CALLS_TO_REPAY = 5  # making a recording takes about as long as so many replays save


class Repeats(Generic[Kept]):
    """What is kept for calls that look alike. Each attempt to record one waits four times as long as the last."""

    def __init__(self, wait: int = 0) -> None:
        self.kept: Kept | None = None
        self._wait, self._next_wait = wait, _CALLS_TO_REPAY

    def run(self, replay: Callable[[Kept], Any], record: Callable[[], tuple[Any, Kept | None]], plain: Callable[[], Any]) -> Any:
        if (kept := self.kept) is not None:
            with suppress(Deviation):
                return replay(kept)
            self.kept = None
        self._wait -= 1
        if self._wait >= 0:
            return plain()
        self._wait, self._next_wait = self._next_wait, 4 * self._next_wait
        result, self.kept = record()
        return result


Recordings: TypeAlias = dict[Hashable, Repeats[Recording]]


class RecordedCapture(NamedTuple):
    recording: Recording
    outline: Captured  # with placeholders for its tensors
    placeholders: list[int]  # their identities, in the order of the recording's results
    stops: Stops
    quantities: Recordings


_captures: Cache[Repeats[RecordedCapture]] = Cache(size=32)
_first_keys: Cache[Hashable] = Cache(size=256)  # by topology


def forget_recordings() -> None:
    _captures.clear()
    _first_keys.clear()


def run_capture(capture: Capture, seed: Tensor, options: Options, layout: Layout) -> tuple[Captured, Recordings | None]:
    """``capture.run([seed], options)``, and the recordings of quantities that fit its result."""
    graph = capture.graph

    def plain() -> tuple[Captured, None]:
        return capture.run([seed], options), None

    # A user's rule may depend on anything, and a name of another type may hold on to anything.
    if options.create_graph or graph.custom or not {type(leaf.name) for leaf in layout.leaves} <= {str, int}:
        return plain()
    key = graph.topology, layout, options, capture.split, *[node.shapes for node in graph.nodes]
    repeats = _captures.get(key, _new_repeats, graph.topology, key)
    found: tuple[Captured, Recordings | None] = repeats.run(
        partial(_replay_capture, capture, seed), partial(_record_capture, capture, seed, options), plain
    )
    return found


def _new_repeats(topology: Hashable, key: Hashable) -> Repeats[RecordedCapture]:
    """A model's first shapes are taken to be its usual ones. Others must come back a few times."""
    return Repeats(0 if _first_keys.get(topology, hash, key) == hash(key) else _CALLS_TO_REPAY)


def _replay_capture(capture: Capture, seed: Tensor, kept: RecordedCapture) -> tuple[Captured, Recordings]:
    graph = capture.graph
    replay = Replay(kept.recording, [graph, *graph.nodes])
    replay.feed(capture.targets[0])
    visit(graph, capture.seeded([seed]), kept.stops, replay.feed)
    replay.feed()
    tensors = dict(zip(kept.placeholders, replay.result(), strict=True))
    return _with_tensors(kept.outline, tensors), kept.quantities


def _record_capture(capture: Capture, seed: Tensor, options: Options) -> tuple[tuple[Captured, Recordings | None], RecordedCapture | None]:
    graph, nodes, passes = capture.graph, capture.graph.nodes, list[Stops]()

    class WatchedNode(Node):
        """What is read from autograd's own node, a replay would not read again."""

        def __getattribute__(self, name: str) -> Any:
            if name == "grad_fn" and recorder.is_watching:
                recorder.is_spoiled = True
            return super().__getattribute__(name)

    def recorded_visit(graph: Graph, seeds: Seeds, stops: Stops, receive: Callable[[int, Grads], None], copies: bool) -> None:
        def feed(vertex: int, deltas: Grads) -> None:
            recorder.feed(vertex, deltas)
            recorder.watch(receive, vertex, deltas)

        passes.append(stops)
        recorder.look_away(visit, graph, seeds, stops, feed, copies)
        recorder.feed()

    graph.nodes = [WatchedNode(node.grad_fn, node.op_type) for node in nodes]
    recorder = Recorder([graph, *graph.nodes], blank=(SavedTensors,))
    recorder.feed(capture.targets[0])
    captured = recorder.watch(capture.run, [seed], options, recorded_visit)
    graph.nodes = nodes
    tensors = {id(tensor): tensor for tensor in _tensors_in(captured.gradients)}
    recording = recorder.finish(list(tensors.values()))
    if recording is None or captured.slow or len(passes) != 1:
        return (captured, None), None
    placeholders = {key: torch.empty(0, device="meta") for key in tensors}
    outline = _with_tensors(captured, placeholders)
    kept = RecordedCapture(recording, outline, list(map(id, placeholders.values())), passes[0], {})
    return (captured, kept.quantities), kept


def _tensors_in(arrays: Iterable[EinsumSum | None]) -> list[Tensor]:
    return [tensor for array in arrays if array is not None for tensor in array.tensors()]


def _with_tensors(captured: Captured, by_identity: dict[int, Tensor]) -> Captured:
    def change(tensor: Tensor) -> Tensor:
        return by_identity[id(tensor)]

    return captured._replace(gradients=[array and array.map(change) for array in captured.gradients])


def run_quantity(method: Callable[[Any], Any], gradients: Any, recordings: Recordings) -> Any:
    """``method(gradients)``, which may leave each bundle's squared norms behind for later quantities."""
    bundles = gradients._bundles
    if any([g._squares for g in bundles]):
        return method(gradients)
    tensors = _tensors_in([g.array for g in bundles])

    def replay(recording: Recording) -> Any:
        replay = Replay(recording)
        replay.feed(*tensors)
        return replay.result()

    def record() -> tuple[Any, Recording | None]:
        fresh, recorder = gradients._derive(lambda array: array, len(gradients)), Recorder()
        recorder.feed(*tensors)
        found = recorder.watch(method, fresh), [g._squares and tuple(g._squares) for g in fresh._bundles]
        return found, recorder.finish(found)

    if (repeats := recordings.get(key := (method, torch.is_grad_enabled()))) is None:
        repeats = recordings[key] = Repeats()
    result, squares = repeats.run(replay, record, lambda: (method(gradients), ()))
    for g, left in zip(bundles, squares, strict=False):
        g._squares = left and Squares(*left)
    return result
