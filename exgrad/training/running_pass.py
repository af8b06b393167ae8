"""What a hook can learn of the backward pass that is running it. Most of this is private to torch."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

_engine = torch.autograd.Variable._execution_engine


def pass_id() -> int:
    return torch._C._current_graph_task_id()


def when_finished(callback: Callable[[], None]) -> None:
    """Call it if the pass succeeds, after the callbacks that later nodes queue, such as DistributedDataParallel's."""
    _engine.queue_callback(partial(_engine.queue_callback, callback))


def before_nodes(steps: Sequence[tuple[Any, Callable[[Any], None]]], deltas: Any) -> Callable[[], None]:
    """Call each step with its node's δs, just before this pass runs that node. The result calls that off.

    ``deltas`` are those of the node that is about to run, for which a hook would come too late.
    """
    ours, running, handles = pass_id(), torch._C._current_autograd_node(), dict[int, Any]()

    def hook(at: int, deltas: Any) -> None:
        if pass_id() == ours:
            handles.pop(at).remove()  # or a capture would take it for a hook of the user's
            steps[at][1](deltas)

    def remove() -> None:
        while handles:
            handles.popitem()[1].remove()

    for at, (node, step) in enumerate(steps):
        if node is running:
            step(deltas)
        else:
            handles[at] = node.register_prehook(partial(hook, at))
    return remove


def is_whole() -> bool:
    """Whether it is a plain ``backward()``, which runs every node below its roots, and builds no graph."""
    return torch.autograd._is_checkpoint_valid() and not torch.is_grad_enabled()


def keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def accumulates(leaves: Iterable[Any]) -> bool:
    """Whether it adds to the ``.grad`` behind any of these nodes."""
    try:
        return any(map(torch._C._will_engine_execute_node, leaves))
    except RuntimeError:  # torch will not say within autograd.grad, which accumulates nothing
        return False


def bypassing(is_gate: Callable[[Any], bool]) -> set[Any] | None:
    """The nodes that it reaches around all gates, of which the running node is one. None if that cannot be told."""
    running = torch._C._current_autograd_node()
    for roots in _roots_of_passes():
        found = below(roots, is_gate)
        if running in found:
            return {node for node in found if not is_gate(node)}
    return None


def below(nodes: Iterable[Any], is_gate: Callable[[Any], bool] = lambda _: False) -> set[Any]:
    """These nodes and all that they lead to, as far as the gates."""
    found, waiting = set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found.add(node)
            waiting += [] if is_gate(node) else [child for child, _ in node.next_functions]
    return found


def _roots_of_passes() -> Iterator[list[Any]]:
    """The engine does not tell them. The call that started it does, which on an accelerator is in another thread."""
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code is torch.autograd.graph._engine_run_backward.__code__:
                outputs = frame.f_locals[frame.f_code.co_varnames[0]]
                yield [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
