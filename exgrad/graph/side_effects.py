"""What a backward pass would change or set off, and how ours do not: parameters' hooks, retained gradients, DDP."""

from __future__ import annotations

import functools
import gc
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from exgrad.graph.calls import CallHook, Hook, UndoList, current, on_exit
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import LEAF
from exgrad.graph.topology import Edge

_lock = threading.RLock()  # held for a few lines at a time, and never during a pass
_hidden: dict[int, tuple[Tensor | None, set[object]]] = {}  # by tensor: its own .grad, and who is hiding it


def shield(graph: Graph, edges: Sequence[Edge]) -> None:
    """Until the scope ends, this call's passes down to ``edges`` change nothing that the user can see."""
    for edge in edges:
        node = graph.nodes[edge.node_id]
        if node.op_type == LEAF and (hooks := node.grad_fn.variable._backward_hooks):
            _mute(hooks)
    for tensor in retained_in(graph):
        _keep_retained_gradient(tensor)
    for node in graph.custom:
        if node.name == "_DDPSink":
            # With a static graph, DDP would take our pass for its first, and then never synchronise.
            model, flag = node.grad_fn.ddp_weakref(), "_static_graph_delay_allreduce_enqueued"
            if getattr(model, flag, True) is False:
                on_exit(functools.partial(setattr, model, flag, False))
                setattr(model, flag, True)


def retained_in(graph: Graph) -> list[Tensor]:
    """The tensors below the graph's roots on which ``retain_grad`` was called."""
    found = []
    for reference in _retaining_tensors().valuerefs():
        if (tensor := reference()) is not None:
            tensor._fix_weakref()  # type: ignore[attr-defined]  # before 2.10, only this keeps it alive
            found += [tensor] if tensor.grad_fn in graph.grad_fns else []
    return found


class _Muted:
    """Stands in for a parameter's hook, which it skips in one call's passes and runs in all others."""

    def __init__(self, hook: Hook) -> None:
        self.hook = hook
        self.calls: list[UndoList | None] = []

    def __call__(self, grad: Tensor) -> Any:
        return None if any(call is current.call for call in self.calls) else self.hook(grad)


def _mute(hooks: dict[int, Hook]) -> None:
    call = current.call

    def unmute() -> None:
        with _lock:
            for key, hook in list(hooks.items()):
                if isinstance(hook, _Muted):
                    hook.calls = [other for other in hook.calls if other is not call]
                    if not hook.calls:
                        hooks[key] = hook.hook

    on_exit(unmute)
    with _lock:
        for key, hook in list(hooks.items()):
            muted = hooks[key] = hook if isinstance(hook, _Muted) else _Muted(hook)
            muted.calls = [*muted.calls, call]


def _keep_retained_gradient(tensor: Tensor) -> None:
    """Autograd adds into a retained ``.grad`` between the tensor's hooks and its node's, so it is hidden then."""
    key, me = id(tensor), object()

    def hide(_: object) -> None:
        with _lock:
            _hidden.setdefault(key, (tensor.grad, set()))[1].add(me)
            tensor.grad = None

    def restore(_: object = None) -> None:
        with _lock:
            if key in _hidden:
                grad, hiding = _hidden[key]
                hiding.discard(me)
                if not hiding:
                    tensor.grad = grad
                    del _hidden[key]

    on_exit(restore)  # the node at which a pass stops does not run
    CallHook(hide).attach(tensor.register_hook)
    CallHook(restore).attach(tensor.grad_fn.register_prehook)  # type: ignore[union-attr]


@functools.cache
def _retaining_tensors() -> weakref.WeakValueDictionary[int, Tensor]:
    """No node tells which tensors retain their gradient, so the first pass looks for them.

    To learn of later ones, it wraps ``Tensor.retain_grad``, which then does what it did before. Autograd fills a
    retained ``.grad`` in every pass that reaches the tensor, by a hook in C++ that can be neither listed nor skipped.
    """
    retain_grad = Tensor.retain_grad
    tensors = getattr(retain_grad, "noted_by_exgrad", None)  # another thread may have come first
    if tensors is None:
        tensors = weakref.WeakValueDictionary()

        @functools.wraps(retain_grad)
        def noting(tensor: Tensor) -> None:
            retain_grad(tensor)
            if not tensor.is_leaf:
                tensors[id(tensor)] = tensor

        noting.noted_by_exgrad = tensors  # type: ignore[attr-defined]
        Tensor.retain_grad = noting  # type: ignore[method-assign, assignment]
    for item in gc.get_objects():
        if issubclass(type(item), Tensor):
            # Before 2.10, this list does not stop another thread from freeing a tensor that only torch held.
            with suppress(RuntimeError):
                if Tensor.retains_grad.__get__(item):  # type: ignore[attr-defined]
                    tensors[id(item)] = item
    return tensors
