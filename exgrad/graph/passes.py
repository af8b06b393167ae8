"""Backward passes that stop at chosen nodes, and the user's hooks that they meet.

The gradient that arrives at a node's output is called δ. A pass keeps the graph, and is differentiable if
grad mode is on.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from exgrad.graph.calls import CallHook, Hook, Register, Scope, registered, users_hooks
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import LEAF, Grads, Node, TorchEdge
from exgrad.graph.side_effects import shield
from exgrad.graph.topology import Edge, Topology

Seeds: TypeAlias = Sequence[tuple[Edge, Tensor]]  # where a pass starts, and with which gradients
Receiver: TypeAlias = Callable[[int, Grads], None]  # takes a node's id, and its δs
_IDLE_HOOK = CallHook(None)


def gradients_at(
    graph: Graph, seeds: Seeds, edges: Sequence[Edge], copies: bool = True, keep_graph: bool = True
) -> Grads:
    """What ``torch.autograd.grad`` would give for the tensors at these edges, as dense tensors."""
    # A user's backward or hook may overwrite the gradient that it gets, and a seed may serve another pass.
    seeds = [(edge, seed.clone()) for edge, seed in seeds] if copies else seeds
    gradients = _run_engine(graph, seeds, edges, keep_graph)
    return tuple([g if g is None or g.layout == torch.strided else g.to_dense() for g in gradients])


def differentiate(
    outputs: Sequence[Tensor | TorchEdge], seeds: Sequence[Tensor], inputs: Sequence[Tensor | TorchEdge]
) -> Grads:
    """``torch.autograd.grad``, with None for an input that no output depends on."""
    graph = Graph(outputs, inputs)
    targets, live = graph.topology.targets, graph.seeded(seeds)
    found = iter(gradients_at(graph, live, [edge for edge in targets if edge]) if live else ())
    return tuple([next(found) if edge else None for edge in targets])


class Stops:
    """The nodes whose δ a pass is run for."""

    def __init__(self, topology: Topology, node_ids: Collection[int]) -> None:
        self.node_ids = sorted(node_ids)
        above_a_stop: set[int] = set()
        for node_id, consumers in enumerate(topology.consumers):
            if node_id in above_a_stop or node_id in node_ids:
                above_a_stop.update(consumers)
        # Asking for just the lowest makes autograd run all the others, and skip every weight gradient.
        self.lowest = [node_id for node_id in self.node_ids if node_id not in above_a_stop]


def visit(
    graph: Graph, seeds: Seeds, stops: Stops, receive: Receiver, copies: bool = False, keep_graph: bool = True
) -> None:
    """Hand each stop its δ as the pass reaches it: the value that the node works on, after all hooks.

    Without ``copies``, that is the very tensor that autograd goes on with, and that a later hook may overwrite.
    """
    nodes = graph.nodes
    receive = partial(_with_copies, receive) if copies else receive
    edges = [
        Edge(node_id, output) for node_id in stops.lowest for output in range(len(nodes[node_id].shapes))
    ]
    with Scope():
        handles = {
            node_id: CallHook(partial(receive, node_id)).attach(nodes[node_id].grad_fn.register_prehook)
            for node_id in stops.node_ids
            if nodes[node_id].op_type != LEAF
        }
        gradients = iter(gradients_at(graph, seeds, edges, keep_graph=keep_graph))
        for node_id in stops.lowest:  # these did not run, and neither did their hooks
            deltas = tuple([next(gradients) for _ in nodes[node_id].shapes])
            for hook in users_hooks(handles[node_id]) if node_id in handles else ():
                deltas = hook(deltas) or deltas
            receive(node_id, deltas)


def deltas_at(graph: Graph, seeds: Seeds, stops: Stops) -> dict[int, Grads]:
    deltas: dict[int, Grads] = {}
    versions: list[tuple[Tensor, int]] = []

    def receive(node_id: int, arrived: Grads) -> None:
        deltas[node_id] = arrived
        versions.extend([(delta, delta._version) for delta in arrived if delta is not None])

    visit(graph, seeds, stops, receive, copies=bool(graph.custom))
    if any(delta._version != version for delta, version in versions):
        visit(graph, seeds, stops, receive, copies=True)
    return {node_id: deltas[node_id] for node_id in stops.node_ids}


def through_node(graph: Graph, node_id: int, seeds: Seeds, slots: Sequence[int]) -> Grads:
    """What one node returns for these δs: with the hooks that run after it, and without those that run before."""
    grad_fn, inputs = graph.nodes[node_id].grad_fn, dict(graph.topology.inputs[node_id])
    given = {edge.output: seed.clone() for edge, seed in seeds}
    returned: list[Grads] = []
    with Scope():
        CallHook(lambda deltas: tuple(map(given.get, range(len(deltas))))).attach(grad_fn.register_prehook)
        CallHook(lambda results, _: returned.append(_copied(results))).attach(grad_fn.register_hook)
        gradients_at(graph, seeds, [inputs[slot] for slot in slots])
    return tuple([None if (g := returned[0][slot]) is None else g.to_dense() for slot in slots])


def post_hooks(node: Node) -> list[Hook]:
    """The user's hooks that see the node's results, and may change them."""
    return _users_hooks(node.grad_fn.register_hook)


def is_hooked(graph: Graph, edge: Edge, device: torch.device) -> bool:
    """Whether any hook may change the gradient between a tensor and its node's inputs.

    A tensor's hooks cannot be listed. They show in that they replace, or write into, a gradient sent through them.
    """
    node = graph.nodes[edge.node_id]
    if _users_hooks(node.grad_fn.register_prehook) or post_hooks(node):
        return True
    # It refuses every write, even one through .data, so no value has to be read back from the device.
    sent = torch._efficientzerotensor(graph.shape(edge), dtype=graph.dtype(edge), device=device)
    try:
        (returned,) = _run_engine(graph, [(edge, sent)], [edge])
    except RuntimeError:  # a real error comes again in the real pass
        return True
    return returned is not sent


def _run_engine(graph: Graph, seeds: Seeds, edges: Sequence[Edge], keep_graph: bool = True) -> Grads:
    outputs = tuple([GradientEdge(graph.nodes[node_id].grad_fn, output) for (node_id, output), _ in seeds])
    inputs = tuple([GradientEdge(graph.nodes[node_id].grad_fn, output) for node_id, output in edges])
    with Scope():
        shield(graph, edges)
        # This allows unreachable inputs, and accumulates nothing.
        gradients: Grads = torch.autograd.Variable._execution_engine.run_backward(
            outputs,
            tuple([seed for _, seed in seeds]),
            keep_graph,
            torch.is_grad_enabled(),
            inputs,
            True,
            False,
        )
    return gradients


def _with_copies(receive: Receiver, node_id: int, deltas: Grads) -> None:
    receive(node_id, _copied(deltas))


def _copied(gradients: Grads) -> Grads:
    return tuple([None if gradient is None else gradient.clone() for gradient in gradients])


def _users_hooks(register: Register) -> list[Hook]:
    """A node shows its hooks only to one that joins them."""
    handle = registered(register, _IDLE_HOOK)
    found = users_hooks(handle)
    handle.remove()
    return found
