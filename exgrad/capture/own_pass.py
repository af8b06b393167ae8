"""A backward pass of our own for a listener. It forms no gradient by a parameter."""

from __future__ import annotations

from exgrad.capture.listener import Listener
from exgrad.graph.calls import Scope, attach_for_call
from exgrad.graph.columns import for_each_column
from exgrad.graph.nodes import Grads
from exgrad.graph.passes import Receiver, Seeds, Stops, deltas_at, visit


def take_own_pass(listener: Listener, seeds: Seeds, receive: Receiver, keep_graph: bool = True) -> None:
    """``receive`` is the listener's, or hands on to that."""
    graph, boundary = listener.reading.graph, listener.reading.division.boundary
    if not boundary.uses:
        return
    stops = boundary.stops
    if graph.is_sharded:
        # The lowest uses have to run too, since their weights are gathered only while the pass is there.
        below = [node_id for use in stops.lowest for node_id in boundary.inputs[use]]
        stops = Stops(graph.topology, {*boundary.uses, *below})

    def run(column: Seeds) -> Grads:
        found = deltas_at(graph, column, stops)
        if listener.watch:
            for node_id in stops.lowest:
                listener.watch.arrive(node_id, found[node_id])
        return tuple(delta for deltas in found.values() for delta in deltas)

    with Scope():
        if not listener.reading.columns:
            listener.attach(attach_for_call, seeds)
            return visit(graph, seeds, stops, receive, keep_graph=keep_graph)
        listener.attach(attach_for_call, [])
        stacked = list(for_each_column(run, seeds))
    for node_id in reversed(stops.node_ids):
        count = len(graph.nodes[node_id].shapes)
        receive(node_id, tuple(stacked[-count:]))
        del stacked[-count:]
