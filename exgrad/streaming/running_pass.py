"""What a hook can learn of the backward pass that is running it. Most of this is private to torch."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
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


def is_whole() -> bool:
    """Whether it runs every node below its roots, as ``backward()`` does without ``inputs``."""
    return bool(torch.autograd._is_checkpoint_valid())


def keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def runs(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # torch will not say so of a leaf within autograd.grad, which runs none
        return False


def accumulates(leaves: Iterable[Any]) -> bool:
    """Whether it adds to the ``.grad`` behind any of these nodes."""
    return any(map(runs, leaves))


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
    """Only the call that started a pass knows them, and on an accelerator that call is in another thread.

    A node has no edges to its consumers, and the engine gives its order only before the first node has run.
    """
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code is torch.autograd.graph._engine_run_backward.__code__:
                outputs = frame.f_locals[frame.f_code.co_varnames[0]]
                yield [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
