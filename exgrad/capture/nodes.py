"""All access to autograd's nodes. Most of it is private to torch; tests/capture/test_nodes.py pins it."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, _engine_run_backward, get_gradient_edge

from exgrad.recording import atomic, spoil

Node: TypeAlias = Any
Edge: TypeAlias = tuple[Node, int]  # a node, and one of its outputs
Gradients: TypeAlias = tuple[Tensor | None, ...]
SettingsReader: TypeAlias = Callable[[Node], tuple[Any, ...]]

LEAF = "AccumulateGrad"
CUSTOM = "custom"  # the kind of every autograd.Function written in Python
_CUSTOM_BASE = torch.autograd.function.BackwardCFunction
_kinds: dict[type, str] = {}


class _Constant:
    """Stands for the node of a tensor that needs no gradient."""

    next_functions = ()


def edge_of(tensor: Tensor) -> Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    if not tensor.requires_grad:
        return _Constant(), 0
    view = tensor.view_as(tensor).grad_fn if tensor.layout == torch.strided else None  # the quick way
    if view is not None:
        return view.next_functions[0][0], 0
    with torch.inference_mode(False):
        return get_gradient_edge(tensor).node, 0


def kind_of(node: Node) -> str:
    """The operation whose derivative this is: 'Mm' for MmBackward0, 'TanhBackward' for its own derivative."""
    kind = _kinds.get(type(node))
    if kind is None:
        if isinstance(node, _CUSTOM_BASE):
            return CUSTOM
        kind = _kinds[type(node)] = re.sub(r"Backward\d+$", "", type(node).__name__)
    return kind


def name_of(node: Node) -> str:
    return function_of(node).__name__ if kind_of(node) == CUSTOM else kind_of(node)


def function_of(node: Node) -> type:
    """The ``autograd.Function`` behind a custom node."""
    function: type = node._forward_cls
    return function


def inputs_of(node: Node) -> Sequence[Edge]:
    """One edge for each differentiable input. Its node is None where the input needs no gradient."""
    edges: Sequence[Edge] = node.next_functions
    return edges


def output_shapes(node: Node) -> list[tuple[int, ...]]:
    return [tuple(metadata.shape) for metadata in node._input_metadata]


def output_dtype(node: Node, number: int) -> torch.dtype:
    dtype: torch.dtype = node._input_metadata[number].dtype
    return dtype


def outline(roots: Sequence[Edge]) -> tuple[list[Node], dict[Node, int], list[Hashable]]:
    """All nodes below the roots, the place of each in that list, and a flat account of their types and edges."""
    found = list(dict.fromkeys([node for node, _ in roots]))
    places = {node: place for place, node in enumerate(found)}
    account: list[Any] = []
    for node in found:
        # A user's class may be made anew for each call, and hold tensors, so only its name is kept.
        account.append(type(node) if type(node) in _kinds or kind_of(node) != CUSTOM else name_of(node))
        for child, output in node.next_functions:
            place = places.get(child)
            if place is None and child is not None:
                place = places[child] = len(found)
                found.append(child)
            account += place, output
    return found, places, account


def outputs_of(nodes: Sequence[Node]) -> list[Hashable]:
    """A flat account of the dtypes and shapes of all their outputs."""
    account: list[Hashable] = []
    for node in nodes:
        for metadata in node._input_metadata:
            account += metadata.dtype, *metadata.shape
        account.append(None)
    return account


def setting(node: Node, name: str, default: Any = None) -> Any:
    """A saved argument that is not a tensor. Torch hands negative integers back as unsigned ones."""
    value = getattr(node, f"_saved_{name}", default)
    if type(value) is float or "_sym_" in name:  # no signature holds these, so a recording has to check them
        value = _attribute(node, f"_saved_{name}", default)
    if type(value) is tuple:
        return tuple([_signed(item) for item in value])
    return _signed(value)


@atomic
def _attribute(node: Node, name: str, default: Any) -> Any:
    return getattr(node, name, default)


def settings_reader(node: Node) -> SettingsReader | None:
    return None if kind_of(node) == CUSTOM else _settings_reader(node.__class__)


def settings_of(nodes: Sequence[Node], readers: Sequence[tuple[int, SettingsReader]]) -> list[Hashable]:
    """All saved arguments but tensors, sizes and fractions, which a schedule may change at every step."""
    return [float if type(value) is float else value for at, read in readers for value in read(nodes[at])]


@cache
def _settings_reader(node_type: Any) -> SettingsReader | None:
    tensors = _saved_tensor_names(node_type)
    names = [
        name
        for name in dir(node_type)
        if name.startswith("_saved_") and name not in tensors and "_sym_" not in name
    ]
    return attrgetter("__class__", *names) if names else None  # with two names or more, it gives a tuple


def _signed(value: Any) -> Any:
    return value - 2**64 if type(value) is int and value >= 2**63 else value


class SavedTensors:
    """Reads saved tensors so that a checkpointed segment is recomputed once, and not for every read."""

    def __init__(self) -> None:
        self._read: dict[tuple[Node, str], Any] = {}
        self._group = object()

    def read(self, node: Node, name: str) -> Any:
        spoil()  # unless within an atomic function
        key = node, name
        if key not in self._read:  # within one group, a recomputed tensor can be read only once
            outer = torch._C._get_graph_exec_group()
            torch._C._set_graph_exec_group(self._group)  # type: ignore[arg-type]
            try:
                self._read[key] = getattr(node, f"_saved_{name}")
            finally:
                torch._C._set_graph_exec_group(outer)
        return self._read[key]


def _saved_tensor_names(node_type: Any) -> list[str]:
    return _raw_names(_CUSTOM_BASE if issubclass(node_type, _CUSTOM_BASE) else node_type)


@cache
def _raw_names(node_type: Any) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(node_type) if name.startswith("_raw_saved_")]


def _raw_saved(node: Node, name: str) -> list[Any]:
    raw = getattr(node, f"_raw{name}")
    return [saved for saved in (raw if isinstance(raw, tuple) else (raw,)) if saved is not None]


def holds_saved_tensors(node: Node) -> bool:
    """False once an ordinary backward pass has freed them, and for a node that never had any."""
    try:
        raw = [saved for name in _saved_tensor_names(node.__class__) for saved in _raw_saved(node, name)]
    except RuntimeError:  # lists of saved tensors refuse to be read once they are freed
        return False
    return any(saved.data is not None or saved.unpack_hook is not None for saved in raw)


def check_saved_tensors(node: Node) -> None:
    """Raises as the node would in a backward pass. What a checkpoint would have to recompute is left alone."""
    for name in _saved_tensor_names(node.__class__):
        if all(saved.unpack_hook is None for saved in _raw_saved(node, name)):
            getattr(node, "saved_tensors" if kind_of(node) == CUSTOM else name)


def hooks_beside(handle: torch.utils.hooks.RemovableHandle) -> list[Callable[..., Any]]:
    """The other hooks of the same type on the node that gave this handle, in the order that they run."""
    return [hook for key, hook in (handle.hooks_dict_ref() or {}).items() if key != handle.id]


def has_hooks(node: Node) -> bool:
    handles = node.register_prehook(lambda _: None), node.register_hook(lambda *_: None)
    found = any(hooks_beside(handle) for handle in handles)
    for handle in handles:
        handle.remove()
    return found


@atomic
def apply(node: Node, gradients: Gradients) -> Gradients:
    """A built-in node's derivative, without its hooks and before broadcast axes are summed."""
    results = node(*gradients)
    return results if isinstance(results, tuple) else (results,)


def run_engine(
    outputs: Sequence[Edge], seeds: Sequence[Tensor], inputs: Sequence[Edge], create_graph: bool = False
) -> Gradients:
    """``torch.autograd.grad`` on edges. It keeps the graph, and computes nothing beyond ``inputs``."""
    # A user's backward or hook may overwrite the gradient that it gets, and a seed may serve another pass.
    return _run_engine(outputs, [seed.clone() for seed in seeds], inputs, create_graph)


def replaces_gradients(edge: Edge, zero: Tensor) -> bool:
    """Whether a tensor's hooks replace a gradient that is sent through them."""
    (returned,) = _run_engine([edge], [zero], [edge], False)
    return returned is None or returned.data_ptr() != zero.data_ptr()


def _run_engine(
    outputs: Sequence[Edge], seeds: Sequence[Tensor], inputs: Sequence[Edge], create_graph: bool
) -> Gradients:
    spoil()
    return _engine_run_backward(
        tuple([GradientEdge(*edge) for edge in outputs]),
        tuple(seeds),
        True,
        create_graph,
        tuple([GradientEdge(*edge) for edge in inputs]),
        True,
        accumulate_grad=False,
    )
