"""What a rule sees and what it returns.

A rule writes the gradient of the *summed* loss by one input of a node, as einsums over δ and saved tensors.
It knows nothing of examples: ``capture.terms`` later splits one of δ's indices by its owners.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from exgrad.capture import nodes
from exgrad.capture.nodes import Node, SavedTensors
from exgrad.einsum.network import Indices, Network
from exgrad.einsum.operands import Operand, Shape
from exgrad.recording import atomic

Factor: TypeAlias = tuple[Operand, Indices]


class Term(NamedTuple):
    """``network`` has the input's entries in row-major order. ``rows`` names the axes of δ, seen as ``shape``."""

    network: Network
    rows: Indices
    shape: Shape


@dataclass(slots=True)
class Use:
    """One input of one node. δ may have ``leading`` axes before the output's, so rules count axes from the end."""

    node: Node
    kind: str
    slot: int
    input_shape: Shape
    output_shape: Shape
    deltas: Sequence[Any]  # one for each output, or None. A symbolic rule may get a Total instead of a tensor
    leading: Indices
    reader: SavedTensors
    create_graph: bool

    @property
    def delta(self) -> Any:
        return self.deltas[0]

    def setting(self, name: str, default: Any = None) -> Any:
        return nodes.setting(self.node, name, default)

    def saved(self, name: str) -> Any:
        return _saved(self.reader, self.node, name, self.create_graph)

    def keep(self, tensor: Tensor) -> Tensor:
        return _kept(tensor, self.create_graph)

    def slopes(self) -> list[tuple[Any, Tensor]]:
        """Each δ, with what the node makes of ones in its place. Not within a backward pass, so not ``early``."""
        found = []
        for output, delta in enumerate(self.deltas):
            if delta is not None:
                ones: list[Tensor | None] = [None] * len(self.deltas)
                one = torch.ones((), dtype=nodes.output_dtype(self.node, output), device=delta.device)
                ones[output] = one.expand(self.output_shape)
                if (slopes := nodes.apply(self.node, tuple(ones))[self.slot]) is not None:
                    found.append((delta, slopes))
        return found

    def delta_as(self, shape: Shape) -> Tensor:
        delta: Tensor = self.delta
        return delta.reshape(*delta.shape[: len(self.leading)], *shape)

    def term(self, rows: Indices, output: Indices, *factors: Factor, shape: Shape | None = None) -> Term:
        """A product of factors. Those made from δ are told by their extra axes, and get the leading names."""
        inputs = tuple([axes if part.ndim == len(axes) else self.leading + axes for part, axes in factors])
        network = Network(tuple([part for part, _ in factors]), inputs, self.leading + output)
        return Term(network, rows, self.output_shape if shape is None else shape)


@atomic
def _saved(reader: SavedTensors, node: Node, name: str, create_graph: bool) -> Any:
    value = reader.read(node, name)
    return _kept(value, create_graph) if isinstance(value, Tensor) else value


def _kept(tensor: Tensor, create_graph: bool) -> Tensor:
    """A tensor of the forward pass, fit to outlive it. An optimizer's step will overwrite parameters."""
    base = tensor if tensor._base is None else tensor._base
    stepped = base.requires_grad and base.is_leaf
    tensor = tensor if create_graph else tensor.detach()
    if tensor.layout != torch.strided:
        return tensor.to_dense()
    return tensor.clone() if stepped else tensor


Writer: TypeAlias = Callable[[Use], Sequence[Term] | None]  # None declines, and the use takes a slower tier


class Rule(NamedTuple):
    name: str
    write: Writer
    symbolic: bool  # it only multiplies δ by other factors, so δ may be unevaluated
    early: bool  # its terms are small: they are evaluated during the pass, and δ is not kept


RULES: dict[str, Rule] = {}


def rule(
    kinds: str | Iterable[str], *, symbolic: bool = False, early: bool = False
) -> Callable[[Writer], Writer]:
    def register(write: Writer) -> Writer:
        entry = Rule(write.__name__.replace("_", " "), write, symbolic, early)
        RULES.update(dict.fromkeys(kinds.split() if isinstance(kinds, str) else kinds, entry))
        return write

    return register


def axis_names(rank: int, stem: str = "axis") -> Indices:
    return tuple([f"{stem}{dim}" for dim in range(rank)])


def only_first_output(use: Use) -> bool:
    return use.delta is not None and all(delta is None for delta in use.deltas[1:])
