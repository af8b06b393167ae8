"""Whether one example can change another's gradient. Where it can, clipping bounds no example's influence.

That does not depend on which parameters are asked for, so the whole graph counts, also below and beside them.
"""

from __future__ import annotations

from math import prod

import torch
from torch import nn

from exgrad.capture import slow
from exgrad.capture.capture import Capture
from exgrad.errors import ExgradError
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import LEAF, SavedTensors
from exgrad.ops import OPS
from exgrad.ownership.owners import ONE_EACH
from exgrad.ownership.structure import NotGathered, parameter_views

_BATCH_NORM = f"BatchNorm in training mode mixes the examples. {slow.BATCH_NORM.remedy}."
ACROSS_EXAMPLES = (
    "each loss depends on other examples too, as a contrastive loss or a mean over the batch does. Compute each loss "
    "from its own example alone; if an example has several, such as its tokens', sum them into one."
)
_SHARES = "a share holds parts of other examples' gradients wherever they mix. Pass mixing='exact'."
_UNTESTED = (
    "the examples may be mixed by a part of the model that wrt leaves out. Pass all trainable parameters as wrt, with "
    "mixing='exact', so that exgrad can test that, and select() those that you want."
)


def how_examples_mix(capture: Capture, wrt: object) -> str | None:
    """With the remedy, or None if nothing shows that they do. It takes no backward pass, and one may find more."""
    if capture.count == 1:
        return None
    if has_batch_statistics(capture.graph) or _has_frozen_batch_statistics(wrt):
        return _BATCH_NORM
    if capture.mixing == "shares":
        return _SHARES
    try:
        whole = _by_all_parameters(capture)
        division = whole.division(at_this_point=True)
    except NotGathered:
        return _UNTESTED
    except ExgradError as error:
        return f"a part of the model that wrt leaves out cannot be read. {error}"
    if _contrasts_with_constants(capture.graph, capture.count):
        return ACROSS_EXAMPLES
    if division.needs_probe:  # only the capture's own is taken
        return None if whole is capture else _UNTESTED
    is_mixed = division.findings().mixes or _shares_the_batch(whole)
    return ACROSS_EXAMPLES if is_mixed else None


def has_batch_statistics(graph: Graph) -> bool:
    """They count also where they slow nothing, as before the first parameter."""
    pooling = {name: pools for name in graph.topology.distinct_op_types if (pools := OPS[name].pools_batch)}
    return any(pooling[node.op_type](node, None) for node in (graph.all_nodes(pooling) if pooling else ()))


def _has_frozen_batch_statistics(wrt: object) -> bool:
    """With nothing trainable in it or before it, a batch norm leaves no node."""
    return isinstance(wrt, nn.Module) and any(
        isinstance(module, nn.modules.batchnorm._BatchNorm)
        and (module.training or module.running_mean is None)
        and not any(parameter.requires_grad for parameter in module.parameters())
        for module in wrt.modules()
    )


def _by_all_parameters(capture: Capture) -> Capture:
    """The exact capture by every leaf of the graph, but for inputs that have a row for each example."""
    graph, topology = capture.graph, capture.graph.topology
    if capture.mixing == "exact" and topology.all_op_types.count(LEAF) == topology.op_types.count(LEAF):
        return capture
    leaves = [node.grad_fn.variable for node in graph.all_nodes([LEAF])]
    parameters = [
        leaf for leaf in leaves if isinstance(leaf, nn.Parameter) or leaf.shape[:1] != (capture.count,)
    ]
    losses = [graph.torch_edge(root) for root in topology.roots if root]
    return Capture(losses, [ONE_EACH], capture.count, parameters or leaves, is_sharded=graph.is_sharded)


def _shares_the_batch(capture: Capture) -> bool:
    """Whether all examples use a tensor with a row for each of them, as it is or through a summary such as its mean.

    A table of positions may have as many rows by chance, but it is broadcast, and so leads to a larger tensor.
    """
    graph, count, boundary = capture.graph, capture.count, capture.division(at_this_point=True).boundary
    computed = boundary.shared - parameter_views(graph.topology)
    for node_id in computed | boundary.uses.keys() if computed else ():
        result = graph.nodes[node_id].shapes[0]
        for _, edge in boundary.uses.get(node_id, graph.topology.inputs[node_id]):
            rows = graph.shape(edge)
            is_used_across = count in rows and (
                node_id in boundary.uses or (count not in result and prod(result) < prod(rows))
            )
            if is_used_across and prod(result) <= prod(rows) and slow.carries_batch(graph, edge, count):
                return True
    return False


def _contrasts_with_constants(graph: Graph, count: int) -> bool:
    """Whether loss i picks out row i of a tensor without a gradient, as against a frozen or detached second tower."""
    if not {"NllLoss", "Mm"} <= graph.topology.distinct_op_types:
        return False
    saved, views = SavedTensors(), parameter_views(graph.topology)
    constants = [
        saved.read(node, "mat2").T if inputs[0][0] == 0 else saved.read(node, "self")
        for node, inputs in zip(graph.nodes, graph.topology.inputs, strict=True)
        if node.op_type == "Mm" and node.shapes[0] == (count, count)
        if len(inputs) == 1 and inputs[0][1].node_id not in views
    ]
    if not any(rows.is_contiguous() and not isinstance(rows._base, nn.Parameter) for rows in constants):
        return False
    labels = [saved.read(node, "target").cpu() for node in graph.all_nodes(["NllLoss"])]
    return any(torch.equal(own, torch.arange(count, device="cpu")) for own in labels)
