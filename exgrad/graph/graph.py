"""The part of one forward pass's graph that leads from some roots, such as the losses, to some targets."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from math import prod
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel._functions import Broadcast

from exgrad.cache import Cache
from exgrad.errors import ExgradError
from exgrad.graph.nodes import (
    CUSTOM,
    END_OF_UNIT,
    Node,
    Shape,
    TorchEdge,
    inputs_past_units,
    is_nested,
    op_type_of,
    torch_edge_of,
)
from exgrad.graph.releases import may_use_tf32
from exgrad.graph.topology import Edge, Found, Mask, Topology

_LEAF_CLASS = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_CUSTOM_CLASS = torch.autograd.function.BackwardCFunction
_topologies: Cache[Topology] = Cache(size=256)
forget_topologies = _topologies.clear  # and with them, all that was worked out for each


class Graph:
    """A topology, with the nodes of one forward pass under its ids.

    One that ``is_sharded`` leaves out the nodes with which FSDP2 marks its units, and any other refuses them.
    """

    def __init__(
        self,
        roots: Sequence[Tensor | TorchEdge],
        targets: Sequence[Tensor | TorchEdge],
        is_sharded: bool = False,
    ) -> None:
        self.is_sharded = is_sharded
        inputs_of = inputs_past_units if is_sharded else attrgetter("next_functions")
        starts = [torch_edge_of(root) if isinstance(root, Tensor) else root for root in roots]
        grad_fns = [grad_fn for grad_fn in dict(starts) if grad_fn is not None]
        numbers = dict(zip(grad_fns, range(len(grad_fns)), strict=True))
        leaves: dict[int, int] = {}  # their numbers, by the identity of their tensors
        key: list[Any] = []
        for grad_fn in grad_fns:  # the list grows as the walk goes
            if type(grad_fn) is _LEAF_CLASS:
                leaves[id(grad_fn.variable)] = numbers[grad_fn]
                key.append(_LEAF_CLASS)
                continue
            # A user's class may be made anew for each call, and hold tensors, so the key must not keep it.
            key.append(CUSTOM if isinstance(grad_fn, _CUSTOM_CLASS) else type(grad_fn))
            for child, output in inputs_of(grad_fn):
                if child is not None and child not in numbers:
                    numbers[child] = len(grad_fns)
                    grad_fns.append(child)
                key += numbers.get(child), output
        ends = [(numbers.get(grad_fn), output) for grad_fn, output in starts]
        for target in targets:
            if isinstance(target, Tensor) and id(target) in leaves:
                ends.append((leaves[id(target)] if target.requires_grad else None, 0))
            else:
                grad_fn, output = (target.grad_fn, target.output_nr) if isinstance(target, Tensor) else target
                ends.append((numbers.get(grad_fn), output))
        self.topology = topology = _topologies.get(
            (len(roots), *key, *ends), _read_topology, numbers, inputs_of, ends, len(roots)
        )
        self.nodes = list(map(Node, map(grad_fns.__getitem__, topology.ids), topology.op_types))
        self.grad_fns = numbers.keys()  # all below the roots, also those that lead to no target
        self.custom = self.all_nodes((CUSTOM,)) if CUSTOM in topology.distinct_op_types else []
        for node in self.custom:
            _refuse_opaque(node.name)
        self.replicated: Mask = 0  # the targets that nn.DataParallel has copied to other devices
        for node, below in zip(self.nodes, topology.below, strict=True) if self.custom else ():
            if below and node.op_type == CUSTOM:
                _refuse_collective(node.function)
                self.replicated |= below if node.function is Broadcast else 0

    def all_nodes(self, op_types: Collection[str]) -> list[Node]:
        """The nodes of these types below the roots, also those that lead to no target."""
        pairs = zip(self.grad_fns, self.topology.all_op_types, strict=True)
        return [Node(grad_fn, op_type) for grad_fn, op_type in pairs if op_type in op_types]

    def shape(self, edge: Edge) -> Shape:
        return self.nodes[edge.node_id].shapes[edge.output]

    def dtype(self, edge: Edge) -> torch.dtype:
        return self.nodes[edge.node_id].dtype(edge.output)

    def torch_edge(self, edge: Edge) -> TorchEdge:
        return self.nodes[edge.node_id].grad_fn, edge.output

    def entries(self) -> int:
        """How many numbers one backward pass handles, the targets' own gradients aside."""
        inner = [node for node, below in zip(self.nodes, self.topology.below, strict=True) if below]
        return sum(prod(shape) for node in inner for shape in node.shapes)

    def precision(self, device: torch.device) -> torch.dtype:
        """The coarsest real dtype that the graph computes in. TF32 counts as float16, which has as many digits."""
        dtypes = {node.dtype().to_real() for node in self.nodes if node.dtype() is not None}
        if torch.float32 in dtypes and may_use_tf32(device, self.topology.distinct_op_types):
            dtypes.add(torch.float16)
        return max(
            [dtype for dtype in dtypes if dtype.is_floating_point], key=lambda dtype: torch.finfo(dtype).eps
        )

    def seeded(self, seeds: Sequence[Tensor]) -> list[tuple[Edge, Tensor]]:
        """From a gradient for each root, those of the roots that lead to a target."""
        return [(root, seed) for root, seed in zip(self.topology.roots, seeds, strict=True) if root]

    def has_complex_input(self, node_id: int) -> bool:
        return any(self.dtype(edge).is_complex for _, edge in self.topology.inputs[node_id])

    def variables(self) -> list[TorchEdge]:
        """The targets, and every other tensor with a gradient that enters this part of the graph."""
        found = [self.torch_edge(edge) for edge in self.topology.targets_at]
        for node, inputs in zip(self.nodes, self.topology.inputs, strict=True):
            others = [given for slot, given in enumerate(node.inputs) if inputs and slot not in dict(inputs)]
            found += [given for given in others if given[0] is not None]
        return list(dict.fromkeys(found))


def _read_topology(
    numbers: dict[Any, int],
    inputs_of: Callable[[Any], Sequence[TorchEdge]],
    ends: Sequence[Found],
    roots: int,
) -> Topology:
    inputs = [[(numbers.get(child), output) for child, output in inputs_of(fn)] for fn in numbers]
    topology = Topology([op_type_of(fn) for fn in numbers], inputs, ends[:roots], ends[roots:])
    for grad_fn, number in numbers.items():
        if number in topology.ids and is_nested(grad_fn):
            raise ExgradError(
                f"{op_type_of(grad_fn)} ran on a nested tensor, whose rows exgrad cannot tell apart. Pad the batch "
                "first, as with torch.nested.to_padded_tensor, and leave the padding out of the losses."
            )
    return topology


def _refuse_opaque(function: str) -> None:
    if function == "CheckpointFunction":
        raise ExgradError(
            "The losses passed through reentrant checkpointing, which keeps the segment's parameters out of the "
            "graph, so their gradients cannot be found. Checkpoint with use_reentrant=False."
        )
    if function == END_OF_UNIT:
        raise sharded_error("The model")


def _refuse_collective(function: type) -> None:
    """Each pass through it would wait for one on every other rank, and add that rank's gradients."""
    if function.__name__ == "SyncBatchNorm":
        remedy = "Call model.eval(), or use GroupNorm or each rank's own BatchNorm"
    elif function.__module__.startswith("torch.distributed.tensor"):
        remedy = "Do without tensor parallelism, and shard with fully_shard alone"
    elif function.__module__ == "torch.distributed.nn.functional":
        remedy = "Detach what comes from other ranks"
    else:
        return
    raise ExgradError(
        f"The losses pass through {function.__name__}, whose backward adds up the gradients of all ranks, so no "
        f"rank can take one example's. {remedy}."
    )


def sharded_error(subject: str) -> ExgradError:
    return ExgradError(
        f"{subject} is sharded (FSDP, DTensor or DeepSpeed), so no rank can hold all the gradients' factors. Use "
        "whole parameters, alone or under DistributedDataParallel. exgrad.stream also takes FSDP2's fully_shard."
    )
