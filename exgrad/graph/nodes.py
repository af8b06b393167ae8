"""Reading autograd's nodes. Most of this is private to torch, so tests/graph/test_nodes.py pins it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from exgrad.graph.checkpoints import Recomputation, peeking
from exgrad.graph.releases import is_held, is_known_to_be_packed

Shape: TypeAlias = tuple[int, ...]
TorchEdge: TypeAlias = tuple[Any, int]  # an edge as torch has it: a grad_fn, and one of its outputs
Grads: TypeAlias = tuple[Tensor | None, ...]  # one for each output of a node, or for each input

LEAF = "AccumulateGrad"
CUSTOM = "custom"  # the op type of every autograd.Function written in Python
END_OF_UNIT = "RegisterPostBackwardFunction"  # FSDP2 passes the inputs of each unit through this identity


class Node:
    """One operation of the forward pass. Its *inputs* and *outputs* are those of the forward direction."""

    __slots__ = "_outputs", "grad_fn", "memo", "op_type", "shapes"

    def __init__(self, grad_fn: Any, op_type: str) -> None:
        self.grad_fn, self.op_type = grad_fn, op_type
        self.memo: Any = None  # for what its operation works out once for all slots
        self._outputs = outputs = grad_fn._input_metadata
        self.shapes: tuple[Shape, ...] = (
            (tuple(outputs[0].shape),) if len(outputs) == 1 else tuple([(*o.shape,) for o in outputs])
        )

    @property
    def name(self) -> str:
        return self.function.__name__ if self.op_type == CUSTOM else self.op_type

    @property
    def function(self) -> type:
        """The ``autograd.Function`` behind a custom node."""
        function: type = self.grad_fn._forward_cls
        return function

    @property
    def inputs(self) -> Sequence[TorchEdge]:
        """One edge for each *slot*, or differentiable input. Its grad_fn is None where that needs no gradient."""
        torch_edges: Sequence[TorchEdge] = self.grad_fn.next_functions
        return torch_edges

    def dtype(self, output: int = 0) -> torch.dtype:
        dtype: torch.dtype = self._outputs[output].dtype
        return dtype

    def setting(self, name: str, default: Any = None) -> Any:
        """A saved argument that is not a tensor."""
        value = getattr(self.grad_fn, "_saved_" + name, default)
        return tuple(map(_signed, value)) if type(value) is tuple else _signed(value)

    def axes(self, name: str, rank: int) -> set[int]:
        """A setting that is an axis or a list of axes. None and an empty list mean all."""
        dims = self.setting(name)
        return {dim % max(rank, 1) for dim in ((dims,) if isinstance(dims, int) else dims or range(rank))}

    def saves(self, name: str) -> bool:
        return hasattr(type(self.grad_fn), "_saved_" + name)

    def backward(self, deltas: Sequence[Tensor | None]) -> Grads:
        """The node's derivative for each slot, without its hooks and before broadcast axes are summed."""
        with peeking(self.packed()):
            results = _for_all_slots(self.grad_fn.apply if self.op_type == CUSTOM else self.grad_fn, deltas)
        results = results if isinstance(results, tuple) else (results,)
        return self.by_slot(results) if self.op_type == CUSTOM else results

    def by_slot(self, by_argument: Sequence[Any]) -> tuple[Any, ...]:
        """For a custom node. Arguments that are not tensors have no slot, but the others come in the same order."""
        needed = iter([by_argument[at] for at, needs in enumerate(self.grad_fn.needs_input_grad) if needs])
        return tuple([None if grad_fn is None else next(needed) for grad_fn, _ in self.inputs])

    def with_zeros(self, deltas: Mapping[int, Tensor]) -> list[Tensor]:
        """A δ for every output, since some nodes answer None unless they get them all."""
        some = next(iter(deltas.values()))
        return [
            deltas[at] if at in deltas else some.new_zeros(shape, dtype=self._outputs[at].dtype or some.dtype)
            for at, shape in enumerate(self.shapes)
        ]

    def holds_saved_tensors(self) -> bool:
        """False once an ordinary backward pass has freed them, and for a node that never had any."""
        try:
            return any(
                is_held(saved, partial(self._unpacked, name))
                for name in self._saved_names()
                for saved in self._raw_saved(name)
            )
        except RuntimeError as error:  # what is freed may refuse to be read
            return "freed" not in str(error)

    def check_saved_tensors(self) -> None:
        """Raise as the node would in a backward pass. What a checkpoint would have to recompute is left alone."""
        for name in self._saved_names():
            if not any(map(is_known_to_be_packed, self._raw_saved(name))):
                self._unpacked(name)

    def packed(self, name: str | None = None) -> list[Any]:
        """Its saved tensors as they are held, or those of one name."""
        names = self._saved_names() if name is None else ["_saved_" + name]
        return [saved for name in names for saved in self._raw_saved(name)]

    def _unpacked(self, name: str) -> Any:
        return getattr(self.grad_fn, "saved_tensors" if self.op_type == CUSTOM else name)

    def _saved_names(self) -> list[str]:
        return _saved_tensor_names(BackwardCFunction if self.op_type == CUSTOM else self.grad_fn.__class__)

    def _raw_saved(self, name: str) -> list[Any]:
        raw = getattr(self.grad_fn, "_raw" + name, None)
        return [saved for saved in (raw if isinstance(raw, tuple) else (raw,)) if saved is not None]


class SavedTensors:
    """Reads saved tensors so that a checkpointed segment is recomputed once, and not for every read."""

    def __init__(self) -> None:
        self._read: dict[tuple[Node, str], Any] = {}
        self._recomputation = Recomputation()

    def read(self, node: Node, name: str) -> Any:
        key = node, name
        if key not in self._read:  # on the oldest releases, a recomputed tensor can be read only once
            with peeking(node.packed(name), self._recomputation):
                self._read[key] = getattr(node.grad_fn, "_saved_" + name)
        return self._read[key]

    def forget(self) -> None:
        """Let go of the tensors read so far, whose nodes will not be read again."""
        self._read.clear()


Reader: TypeAlias = Callable[[str], Any]  # of one node's saved tensors, by name


def op_type_of(grad_fn: Any) -> str:
    """The operation whose derivative this is: 'Mm' for MmBackward0, 'TanhBackward' for TanhBackwardBackward0."""
    return CUSTOM if isinstance(grad_fn, BackwardCFunction) else _built_in_type(grad_fn.__class__)


def is_nested(grad_fn: Any) -> bool:
    return any(output.is_nested_tensor for output in grad_fn._input_metadata)


def ends_unit(grad_fn: Any) -> bool:
    return isinstance(grad_fn, BackwardCFunction) and Node(grad_fn, CUSTOM).name == END_OF_UNIT


def inputs_past_units(grad_fn: Any) -> list[TorchEdge]:
    torch_edges = grad_fn.next_functions
    return [inputs_past_units(child)[at] if ends_unit(child) else (child, at) for child, at in torch_edges]


def torch_edge_of(tensor: Tensor) -> TorchEdge:
    if tensor.grad_fn is not None or not tensor.requires_grad:
        return tensor.grad_fn, tensor.output_nr
    return get_gradient_edge(tensor).node, 0


def _for_all_slots(backward: Callable[..., Any], deltas: Sequence[Tensor | None]) -> Any:
    """Within a pass, a node leaves out the gradients that the pass does not need. So nest one that needs all."""
    if torch.autograd._is_checkpoint_valid():
        return backward(*deltas)
    results, leaf = [], torch.zeros((), device="cpu", requires_grad=True)
    in_this_mode = torch.enable_grad()(backward) if torch.is_grad_enabled() else backward
    # Not by register_hook, which would count as one of the user's.
    leaf._backward_hooks = {0: lambda _: results.append(in_this_mode(*deltas))}
    torch.autograd.Variable._execution_engine.run_backward(
        (leaf,), (leaf.detach(),), True, False, (), True, True
    )
    return results[0]


@cache
def _built_in_type(node_class: Any) -> str:
    return re.sub(r"Backward\d+$", "", node_class.__name__)


@cache
def _saved_tensor_names(node_class: Any) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(node_class) if name.startswith("_raw_saved_")]


def _signed(value: Any) -> Any:
    """Torch hands negative integers back as unsigned ones."""
    return value - 2**64 if type(value) is int and value >= 2**63 else value
