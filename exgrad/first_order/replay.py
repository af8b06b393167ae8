"""The one seam at which a repeated call skips exgrad's own Python, and only makes the torch calls that it made before.

``run_capture`` and ``run_quantity`` each stand for one plain call, and give the same bits. In doubt they make it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import torch
from torch import Tensor

from exgrad.cache import Cache
from exgrad.capture import Capture, Captured, Options
from exgrad.einsum.norms import Squares
from exgrad.einsum.sums import EinsumSum
from exgrad.first_order.parameter import ParameterGradients
from exgrad.first_order.trees import Layout
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import Grads, Node, SavedTensors
from exgrad.graph.passes import Seeds, Stops, visit
from exgrad.recording import Deviation, Recorder, Recording, Replay

Kept = TypeVar("Kept")
Result = TypeVar("Result")
_CALLS_TO_REPAY = 5  # making a recording takes about as long as so many replays save


class Repeats(Generic[Kept]):
    """Decides for calls that look alike whether to replay, to record, or to do neither."""

    def __init__(self, wait: int = 0) -> None:
        self._kept: Kept | None = None
        self._wait, self._next_wait = wait, _CALLS_TO_REPAY

    def run(
        self,
        plain: Callable[[], Result],
        record: Callable[[], tuple[Result, Kept | None]],
        replay: Callable[[Kept], Result],
    ) -> Result:
        if (kept := self._kept) is not None:
            with suppress(Deviation):
                return replay(kept)
            self._kept = None
        self._wait -= 1
        if self._wait >= 0:
            return plain()
        self._wait, self._next_wait = self._next_wait, 4 * self._next_wait  # so that failures stay rare
        result, self._kept = record()
        return result


Recordings: TypeAlias = dict[Hashable, Repeats[Recording]]  # of quantities
Outcome: TypeAlias = tuple[Captured, Recordings | None]


class RecordedCapture(NamedTuple):
    recording: Recording
    stops: Stops
    outline: Captured  # with placeholders for its tensors
    placeholders: list[int]  # their identities, in the order of the recording's results
    quantities: Recordings


class Bundled(Protocol):
    """What a quantity runs on."""

    _bundles: list[ParameterGradients]

    def _afresh(self) -> Self: ...


_captures: Cache[Repeats[RecordedCapture]] = Cache(size=32)
_first_keys: Cache[int] = Cache(size=256)  # hashes, by topology


def run_capture(capture: Capture, seed: Tensor, options: Options, layout: Layout) -> Outcome:
    """``capture.run([seed], options)``, and the recordings of quantities that fit its result."""
    graph = capture.graph

    def plain() -> Outcome:
        return capture.run([seed], options), None

    # A user's rule may depend on anything, and anomaly mode would report a deviation as a fault of the model.
    if options.create_graph or graph.custom or torch.is_anomaly_enabled():
        return plain()
    if not {type(leaf.name) for leaf in layout.leaves} <= {str, int}:  # other names may keep anything alive
        return plain()
    key = graph.topology, layout, options, capture.split, *[node.shapes for node in graph.nodes]
    repeats = _captures.get(key, _new_repeats, graph.topology, key)
    return repeats.run(plain, partial(_record, capture, seed, options), partial(_replay, capture, seed))


def _new_repeats(topology: Hashable, key: Hashable) -> Repeats[RecordedCapture]:
    """A model's first shapes are taken to be its usual ones. Others must come back a few times."""
    return Repeats(0 if _first_keys.get(topology, hash, key) == hash(key) else _CALLS_TO_REPAY)


def _replay(capture: Capture, seed: Tensor, kept: RecordedCapture) -> Outcome:
    graph = capture.graph
    replay = Replay(kept.recording, [graph, *graph.nodes])
    replay.feed(capture.targets[0])
    visit(graph, capture.seeded([seed]), kept.stops, replay.feed)
    replay.feed()
    tensors = dict(zip(kept.placeholders, replay.result(), strict=True))
    return _with_tensors(kept.outline, tensors), kept.quantities


def _record(capture: Capture, seed: Tensor, options: Options) -> tuple[Outcome, RecordedCapture | None]:
    """The backward pass itself is not recorded. It only feeds in each δ."""
    graph, nodes, passes = capture.graph, capture.graph.nodes, list[Stops]()

    def recorded_visit(
        graph: Graph, seeds: Seeds, stops: Stops, receive: Callable[[int, Grads], None], copies: bool
    ) -> None:
        def feed(vertex: int, deltas: Grads) -> None:
            recorder.feed(vertex, deltas)
            recorder.watch(receive, vertex, deltas)

        passes.append(stops)
        recorder.look_away(visit, graph, seeds, stops, feed, copies)
        recorder.feed()

    graph.nodes = [_WatchedNode(node.grad_fn, node.op_type) for node in nodes]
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
    kept = RecordedCapture(recording, passes[0], outline, list(map(id, placeholders.values())), {})
    return (captured, kept.quantities), kept


class _WatchedNode(Node):
    """What code reads from autograd's own node, and not through a ``one_step`` method, a replay would not check."""

    def __getattribute__(self, name: str) -> Any:
        if name == "grad_fn" and (recorder := Recorder.watching()):
            recorder.is_spoiled = True
        return super().__getattribute__(name)


def _tensors_in(arrays: Iterable[EinsumSum | None]) -> list[Tensor]:
    return [tensor for array in arrays if array is not None for tensor in array.tensors()]


def _with_tensors(captured: Captured, by_identity: dict[int, Tensor]) -> Captured:
    def change(tensor: Tensor) -> Tensor:
        return by_identity[id(tensor)]

    return captured._replace(gradients=[array and array.map(change) for array in captured.gradients])


def run_quantity(method: Callable[[Any], Any], gradients: Bundled, recordings: Recordings) -> Any:
    """``method(gradients)``, which may leave each bundle's squared norms behind for later quantities."""
    bundles = gradients._bundles
    if any(g._squares for g in bundles):
        return method(gradients)
    tensors = _tensors_in([g.array for g in bundles])

    def replay(recording: Recording) -> Any:
        replay = Replay(recording, tensors)
        replay.feed()
        return replay.result()

    def record() -> tuple[Any, Recording | None]:
        fresh, recorder = gradients._afresh(), Recorder(tensors)
        recorder.feed()
        result = recorder.watch(method, fresh)
        found = result, [part for g in fresh._bundles for part in g._squares or (None, None)]
        return found, recorder.finish(found)

    if (repeats := recordings.get(key := (method, torch.is_grad_enabled()))) is None:
        repeats = recordings[key] = Repeats()
    result, squares = repeats.run(lambda: (method(gradients), []), record, replay)
    for g, values, redone in zip(bundles, squares[::2], squares[1::2], strict=False):
        g._squares = None if values is None else Squares(values, redone)
    return result
