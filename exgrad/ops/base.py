"""What can be known of an operation, and what the functions that state it get and return."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from exgrad.einsum.expression import Einsum, Factor, Indices
from exgrad.graph.graph import forget_topologies
from exgrad.graph.nodes import Node, Reader, SavedTensors, Shape
from exgrad.graph.topology import Mask


class Unowned(Enum):
    """Why a tensor's entries do not each belong to one example."""

    SHARED = "every example uses the whole tensor"
    UNKNOWN = "structure alone does not tell"
    MIXED = "it has rows for the examples, but each loss depends on all of them"


SHARED, UNKNOWN, MIXED = Unowned.SHARED, Unowned.UNKNOWN, Unowned.MIXED
Table: TypeAlias = NDArray[np.int64]  # of owners, as ``tables.py`` describes, or of positions


@dataclass(slots=True)
class NodeInput:
    """One input of a node, seen from one of its outputs."""

    node: Node
    slot: int
    shape: Shape
    output: int
    output_shape: Shape


class Term(NamedTuple):
    """``einsum`` has the input's entries in row-major order. ``rows`` names the axes of δ, seen as ``shape``.

    If the einsum has some of δ's rows several times over, ``sources`` says which one each of its rows is.
    """

    einsum: Einsum
    rows: Indices
    shape: Shape
    sources: Table | None = None


@dataclass(slots=True)
class ParameterUse(NodeInput):
    """An input that all examples share: a parameter, or a tensor made from parameters.

    δ may have ``leading`` axes before those of the output, so rules count its axes from the end.
    """

    deltas: Sequence[Any]  # one for each output, or None. A symbolic rule may get an EinsumSum for a tensor
    leading: Indices
    saved_tensors: SavedTensors

    @property
    def delta(self) -> Any:
        return self.deltas[0]

    @property
    def has_first_delta_only(self) -> bool:
        return self.delta is not None and all(delta is None for delta in self.deltas[1:])

    def delta_as(self, shape: Shape) -> Tensor:
        delta: Tensor = self.delta
        return delta.reshape(*delta.shape[: len(self.leading)], *shape)

    def saved(self, name: str) -> Any:
        value = self.saved_tensors.read(self.node, name)
        return kept(value) if isinstance(value, Tensor) else value

    def term(self, rows: Indices, output: Indices, *factors: Factor, shape: Shape | None = None) -> Term:
        """A product of factors. Those made from δ are told by their extra axes, and get the leading names."""
        operands, inputs = zip(*factors, strict=True)
        if leading := self.leading:
            inputs = tuple([axes if part.ndim == len(axes) else leading + axes for part, axes in factors])
        einsum = Einsum(operands, inputs, leading + output)
        return Term(einsum, rows, self.output_shape if shape is None else shape)


def kept(tensor: Tensor) -> Tensor:
    """A tensor of the forward pass, fit to outlive it. An optimizer's step will overwrite parameters."""
    base = tensor if tensor._base is None else tensor._base
    is_stepped = base.requires_grad and base.is_leaf
    tensor = tensor if torch.is_grad_enabled() else tensor.detach()
    if tensor.layout != torch.strided:
        return tensor.to_dense()
    return tensor.clone() if is_stepped else tensor


class Unfused(NamedTuple):
    """A node's forward computation in primitive operations."""

    inputs: Sequence[Tensor | None]  # by slot
    forward: Callable[..., Sequence[Tensor | None]]
    weights: Sequence[int] = ()  # the slots whose per-example gradients are read off the primitive operations


class LocalHessian(NamedTuple):
    """Z = R·diag(signs)·Rᵀ, the Hessian of ⟨δ, node⟩ by the node's input."""

    signs: Tensor  # one for each column of R. They lie as the input's entries do, though a row may have more
    times_sqrt: Callable[[Tensor], Tensor]  # multiplies by R, over any leading axes
    diagonal: Tensor | None  # Z's, if that is all of Z


Reaches: TypeAlias = Mapping[int, Mask]  # for each slot, the targets that it leads to
Rule: TypeAlias = Callable[[ParameterUse], Sequence[Term] | None]


def nonlinear(node: Node, reaches: Reaches) -> Mask:
    return reduce(or_, reaches.values(), 0)


def piecewise_linear(node: Node, reaches: Reaches) -> Mask:
    return 0


def multilinear(node: Node, reaches: Reaches) -> Mask:
    """Linear in each factor, so curved only in the targets that lie below two of them."""
    once = twice = 0
    for slot, reach in reaches.items():
        if slot != OPS[node.op_type].added_slot:
            once, twice = once | reach, twice | once & reach
    return twice


@dataclass(frozen=True, slots=True)
class Op:
    """Every field may be left out. Results then stay exact, and only take longer."""

    # Which example owns each entry of an input?
    axis_map: Callable[[NodeInput, int], int | Unowned] | None = None
    """If examples run along this axis of the output: the input's axis that they run along, if equally long."""
    owner_map: Callable[[NodeInput, Table, Reader], Table | Unowned] | None = None
    """For one that moves entries along the examples' axis: the input's owners from the output's. UNKNOWN declines."""
    first_owners: Callable[[Node, Mapping[int, Table]], Table | None] | None = None
    """For several outputs: from the owners of those that have a δ, the owners of the rows that the rule sums over."""
    reshapes: bool = False
    """The output has the input's entries in the same row-major order."""
    elementwise: bool = False
    """Each entry of the output depends only on the same entry of an input of the same shape."""
    pools_batch: Callable[[Node, int | None], bool] | None = None
    """Whether it takes statistics across examples that run along this axis, or along an unknown one."""

    # What are the per-example gradients by a shared input?
    rule: Rule | None = None
    """Writes the gradient of the *summed* loss as einsums, and knows nothing of examples. None declines."""
    symbolic: bool = False
    """The rule only multiplies δ by other factors, so δ may be unevaluated."""
    view: Callable[[NodeInput, Einsum, int], Einsum] | None = None
    """For an operation that only moves entries: carries a term with so many leading axes back to the input."""
    looks_up_rows: bool = False
    """Each row of the output may draw on all rows of a shared input. If that holds the batch, examples mix."""
    data_slot: int | None = None
    """Where a first layer takes the examples' data. It is -1 for indices, which have no slot."""
    remedy: str | Callable[[Node], str] = (
        "Write that step with matrix products, lookups or elementwise operations"
    )
    """What to do about a parameter that the rule does not cover."""

    # What is its second derivative?
    curvature: Callable[[Node, Reaches], Mask] = nonlinear
    """The targets in which the node has a second derivative of its own."""
    added_slot: int | None = None
    """For a product: the input that is only added to it, as a bias is."""
    local_hessian: Callable[[Node, int, Tensor], LocalHessian] | None = None
    """In closed form, by the input at this slot, for this δ."""
    saves_jacobian: Callable[[Node, int], bool] | None = None
    """Whether each entry of the Jacobian by this slot is one entry of a saved tensor, or zero or one."""
    unfuse: Callable[[Node, Reader], Unfused | None] | None = None
    """For a fused kernel whose second derivative torch lacks or gets wrong. None if it is right after all."""


class _Ops(dict[str, Op]):
    def __missing__(self, op_type: str) -> Op:
        return _NOTHING_KNOWN


_NOTHING_KNOWN = Op()
OPS = _Ops()  # by op type


def define(op_types: str | Iterable[str], **knowledge: Any) -> None:
    """Add to what is known of these operations. ``nodes.op_type_of`` gives their names."""
    for op_type in op_types.split() if isinstance(op_types, str) else op_types:
        OPS[op_type] = replace(OPS[op_type], **knowledge)
    forget_topologies()  # what was worked out for them rests on the earlier knowledge
