"""The part of an autograd graph that leads from some roots to some targets."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from math import prod

from exgrad.capture import nodes
from exgrad.capture.nodes import Edge
from exgrad.capture.skeleton import Link, Mask, survey
from exgrad.einsum.operands import Shape
from exgrad.errors import ExgradError

__all__ = ["Graph", "Link", "Mask", "positions_in", "sharded_error"]


class Graph:
    """A skeleton, which says what its lists mean, with the nodes of one forward pass."""

    def __init__(self, roots: Sequence[Edge], targets: Sequence[Edge]) -> None:
        skeleton, found = survey(roots, targets)
        self.nodes = [found[place] for place in skeleton.places]
        self.custom = [found[place] for place in skeleton.custom_places]
        self.kinds, self.inputs, self.consumers = skeleton.kinds, skeleton.inputs, skeleton.consumers
        self.roots, self.targets, self.targets_at = skeleton.roots, skeleton.targets, skeleton.targets_at
        self.below, self.reach, self.parameter_views = (
            skeleton.below,
            skeleton.reach,
            skeleton.parameter_views,
        )
        self._skeleton = skeleton
        self._shapes: dict[int, list[Shape]] = {}
        for node in self.custom:
            _refuse_opaque(nodes.name_of(node))

    def __len__(self) -> int:
        return len(self.nodes)

    def shapes(self, vertex: int) -> list[Shape]:
        shapes = self._shapes.get(vertex)
        if shapes is None:
            shapes = self._shapes[vertex] = nodes.output_shapes(self.nodes[vertex])
        return shapes

    def shape(self, link: Link) -> Shape:
        return self.shapes(link.vertex)[link.output]

    def edge(self, link: Link) -> Edge:
        return self.nodes[link.vertex], link.output

    def live_inputs(self, vertex: int) -> list[tuple[int, Link]]:
        return [(slot, link) for slot, link in enumerate(self.inputs[vertex]) if link is not None]

    def entries(self) -> int:
        """How many numbers one backward pass handles, the targets' own gradients aside."""
        inner = (vertex for vertex in range(len(self)) if self.below[vertex])
        return sum(prod(shape) for vertex in inner for shape in self.shapes(vertex))

    def has_complex_input(self, vertex: int) -> bool:
        return any(nodes.output_dtype(*self.edge(link)).is_complex for _, link in self.live_inputs(vertex))

    def variables(self) -> list[Edge]:
        """The targets, and every other tensor with a gradient that enters this part of the graph."""
        edges = [self.edge(link) for link in self.targets_at]
        for node, links, below in zip(self.nodes, self.inputs, self.below, strict=True):
            pairs = zip(nodes.inputs_of(node), links, strict=True)
            edges += [edge for edge, link in pairs if below and link is None and edge[0] is not None]
        return list(dict.fromkeys(edges))

    def signature(self) -> Hashable | None:
        """All that following examples depends on. None where that includes a saved tensor, as for indexing."""
        if "Index" in self.kinds:
            return None
        settings = nodes.settings_of(self.nodes, self._skeleton.with_settings)
        return self._skeleton, *settings, *nodes.outputs_of(self.nodes)


def positions_in(mask: Mask) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def _refuse_opaque(function: str) -> None:
    if function == "CheckpointFunction":
        raise ExgradError(
            "The losses passed through reentrant checkpointing, which keeps the segment's parameters out of the "
            "graph, so their gradients cannot be found. Checkpoint with use_reentrant=False."
        )
    if function == "RegisterPostBackwardFunction":
        raise sharded_error("The model")


def sharded_error(subject: str) -> ExgradError:
    return ExgradError(
        f"{subject} is sharded (FSDP or DTensor), so no rank's graph holds an example's whole gradient. "
        "Use whole parameters, alone or under DistributedDataParallel."
    )
