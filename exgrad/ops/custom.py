"""``autograd.Function``s written in Python, and the rules that users give their own."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor

from exgrad.einsum.expression import Einsum, axis_names
from exgrad.einsum.public import Lazy
from exgrad.errors import ExgradError
from exgrad.graph.checkpoints import peeking
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import CUSTOM, Node
from exgrad.ops.base import UNKNOWN, NodeInput, ParameterUse, Term, Unowned, define, kept

UserRule = TypeVar("UserRule", bound=Callable[..., Any])
_IDENTITIES = "BackwardHookFunction", "_DDPSink"  # torch's own functions, which return their inputs
_COMPILED = "CompiledFunction"
_DECLARE = (
    "If its backward can be differentiated, declare that: exgrad.register_rule({}, twice_differentiable=True). "
    "Otherwise write it in built-in operations, or use gauss_newton with outputs that come after it."
)
_rules: weakref.WeakKeyDictionary[type, Callable[..., Any]] = weakref.WeakKeyDictionary()
_twice_differentiable: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def register_rule(
    function_class: type[torch.autograd.Function], *, twice_differentiable: bool = False
) -> Callable[[UserRule], UserRule]:
    """Give a custom ``autograd.Function`` a fast rule.

    The rule is called as ``backward`` is, with ``(ctx, *grad_outputs)``, and likewise returns one entry for
    each argument of ``forward``. But it does not sum over the output's first axis: an entry has the shape
    ``(rows, *argument.shape)``, as a tensor or, better, as ``exgrad.einsum.lazy(...)``. Return None for an
    argument that has rows of its own, such as the layer's input. exgrad finds out whose rows they are.

    ``twice_differentiable=True`` promises that ``backward`` is made of differentiable operations on saved
    inputs and outputs, so that ``exgrad.hessians`` may differentiate it. That promise needs no rule:
    calling ``register_rule`` makes it.

    >>> import exgrad
    >>> class Project(torch.autograd.Function):
    ...     @staticmethod
    ...     def forward(ctx, x, weight):
    ...         ctx.save_for_backward(x, weight)
    ...         return x @ weight
    ...
    ...     @staticmethod
    ...     def backward(ctx, delta):
    ...         x, weight = ctx.saved_tensors
    ...         return delta @ weight.T, x.T @ delta
    >>> @exgrad.register_rule(Project)
    ... def project_rule(ctx, delta):
    ...     x, _ = ctx.saved_tensors
    ...     return None, exgrad.einsum.lazy("ni,no->nio", x, delta)
    >>> weight = torch.ones(2, 2, requires_grad=True)
    >>> exgrad.gradients(Project.apply(torch.eye(2), weight).sum(1), weight, strict=True).norms()
    tensor([1.4142, 1.4142])
    """
    if not (isinstance(function_class, type) and issubclass(function_class, torch.autograd.Function)):
        raise ExgradError(
            f"register_rule got {function_class!r}, which is not a subclass of torch.autograd.Function. "
            "Modules need no rule; pass the Function's class."
        )
    _twice_differentiable[function_class] = twice_differentiable

    def register(rule: UserRule) -> UserRule:
        _rules[function_class] = rule
        return rule

    return register


def is_compiled(graph: Graph) -> bool:
    return any(node.name == _COMPILED for node in graph.custom)


def require_twice_differentiable(graph: Graph) -> None:
    for node, below in zip(graph.nodes, graph.topology.below, strict=True):
        if node.op_type != CUSTOM or not below:
            continue
        if not _twice_differentiable.get(node.function, node.name in _IDENTITIES):
            remedy = "Use the uncompiled model." if node.name == _COMPILED else _DECLARE.format(node.name)
            raise ExgradError(
                f"The losses pass through the autograd.Function {node.name}, whose second derivative could be "
                f"wrong without any error. {remedy}"
            )


def has_users_function(graph: Graph) -> bool:
    return any(node.name not in _IDENTITIES for node in graph.custom)


def _axis_through_identity(given: NodeInput, axis: int) -> int | Unowned:
    return axis if given.node.name in _IDENTITIES and len(given.node.inputs) == 1 else UNKNOWN


def _remedy(node: Node) -> str:
    return "Use the uncompiled model" if node.name == _COMPILED else "Give it one with exgrad.register_rule"


def users_rule(use: ParameterUse) -> list[Term] | None:
    rule = _rules.get(use.node.function)
    if rule is None or not use.output_shape:
        return None
    deltas = {output: delta for output, delta in enumerate(use.deltas) if delta is not None}
    einsum = (_stacked if use.leading else _call)(rule, use, deltas)
    rows = ("row", *axis_names(len(use.output_shape) - 1, "entry"))
    return None if einsum is None else [Term(einsum, rows, use.output_shape)]


def _call(rule: Callable[..., Any], use: ParameterUse, deltas: dict[int, Tensor]) -> Einsum | None:
    node, ctx = use.node, use.node.grad_fn
    with peeking(node.packed()):
        results = rule(ctx, *node.with_zeros(deltas))
    results = results if isinstance(results, tuple | list) else (results,)
    if len(results) != len(ctx.needs_input_grad):
        raise ExgradError(
            f"The rule for {node.name} returned {len(results)} entries, but forward has "
            f"{len(ctx.needs_input_grad)} arguments. Return one for each, and None where there is no rule."
        )
    result = node.by_slot(results)[use.slot]
    if result is None:
        return None
    expected = (use.output_shape[0], *use.shape)
    if not isinstance(result, Tensor | Lazy) or tuple(result.shape) != expected:
        raise ExgradError(
            f"The rule for {node.name} returned {getattr(result, 'shape', result)} where {expected} "
            "was expected. Return one gradient for each row of the output, without summing over the rows."
        )
    output = axis_names(len(use.shape))
    einsum = result._einsum if isinstance(result, Lazy) else Einsum.stored(result, ("row", *output))
    return einsum.relabel(("row", *output)).map(kept).keeping(output)


def _stacked(rule: Callable[..., Any], use: ParameterUse, deltas: dict[int, Tensor]) -> Einsum | None:
    """A user's rule takes one δ at a time."""
    lengths = next(iter(deltas.values())).shape[: len(use.leading)]
    einsums = []
    for column in product(*map(range, lengths)):
        if (einsum := _call(rule, use, {output: delta[column] for output, delta in deltas.items()})) is None:
            return None
        einsums.append(einsum)
    stacks = zip(*(einsum.tensors() for einsum in einsums), strict=True)
    operands = tuple(torch.stack(parts).unflatten(0, lengths) for parts in stacks)
    inputs = tuple(use.leading + indices for indices in einsums[0].inputs)
    return Einsum(operands, inputs, use.leading + einsums[0].output)


define(CUSTOM, axis_map=_axis_through_identity, rule=users_rule, remedy=_remedy)
