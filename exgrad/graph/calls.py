"""One call into exgrad: its modes, the hooks that act for it alone, and undoing its changes however it ends.

A call runs its backward passes in the calling thread, on any device. So a hook can tell them from the passes that
other threads run on the same graph, by looking up the thread's current call.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from exgrad.eager import eager
from exgrad.graph.freshness import explain_autograd_error
from exgrad.graph.graph import Graph
from exgrad.graph.nodes import LEAF
from exgrad.graph.releases import group_restorer, running_group

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Hook: TypeAlias = Callable[..., Any]
Register: TypeAlias = Callable[[Hook], RemovableHandle]  # such as a node's register_prehook
Attach: TypeAlias = Callable[[Register, Hook], RemovableHandle]  # registers a hook that serves one pass
UndoList: TypeAlias = list[Callable[[], Any]]
_MODULE_HOOKS = nn.modules.module._global_forward_pre_hooks  # they run before any module does


class _Current(threading.local):
    call: UndoList | None = None  # the list stands for the call itself too


current = _Current()


def no_side_effects(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For every public function that reads a graph. It starts with grad mode, inference mode and autocast off."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        outer = current.call
        undo: UndoList = [group_restorer()]
        # These guards live in C++, where no interrupt can land. The second puts back all of autograd's modes.
        with torch._C._DisableAutocast(), torch._C._InferenceMode(False):
            torch._C._set_multithreading_enabled(False)
            torch._C._set_grad_enabled(False)
            try:
                try:
                    current.call = undo
                    undo.append(functools.partial(_MODULE_HOOKS.pop, -id(undo), None))
                    users_pass = running_group() if outer is None else None
                    _MODULE_HOOKS[-id(undo)] = CallHook(functools.partial(_keep_buffers, users_pass))
                    return function(*args, **keywords)
                finally:
                    current.call = outer
                    _unwind(undo, 0)
            except BaseException as error:
                current.call = outer  # once more, since the error may be an interrupt of the lines above
                _unwind(undo, 0)
                if isinstance(error, RuntimeError):
                    explain_autograd_error(error)
                raise

    return eager(call)


def on_exit(undo: Callable[[], Any]) -> None:
    """Say how to undo a change, before making it. ``undo`` may run twice, or with the change not made."""
    assert current.call is not None, "only within no_side_effects"
    current.call.append(undo)


class Scope:
    """A block at whose end its own changes are undone, ahead of the call's end."""

    def __enter__(self) -> None:
        self._mark = len(current.call or ())

    def __exit__(self, *_: object) -> None:
        _unwind(current.call or [], self._mark)


def _unwind(undo: UndoList, mark: int) -> None:
    while len(undo) > mark:
        undo[-1]()
        undo.pop()


class OwnHook:
    """A hook of exgrad's, which other calls must not take for one that the user has put there."""

    def __init__(self, function: Hook | None) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments) if self._function else None


class CallHook(OwnHook):
    """A hook that acts only for the current call, and is removed with the current scope."""

    def __init__(self, function: Hook | None) -> None:
        self._function, self._call = function, current.call
        self._handle: RemovableHandle | None = None

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments) if self._function and current.call is self._call else None

    def attach(self, register: Register) -> RemovableHandle:
        on_exit(self._remove)
        self._handle = registered(register, self)
        return self._handle

    def _remove(self) -> None:
        self._function = None
        if self._handle is not None:
            self._handle.remove()


def attach_for_call(register: Register, hook: Hook) -> RemovableHandle:
    return CallHook(hook).attach(register)


class _HookCount:
    """Torch numbers all hooks that are registered anywhere, so those that are not ours can be counted."""

    own = 0
    foreign = -1
    changed_at = 0  # the number of the latest node when ``foreign`` was last seen to change


def registered(register: Register, hook: Hook) -> RemovableHandle:
    """For a hook of exgrad's that changes no gradient. Any other makes the next pass watch what hooks do."""
    handle = register(hook)
    _HookCount.own += 1
    return handle


def may_be_hooked(graph: Graph) -> bool:
    """False if nobody else has registered any hook since the graph's oldest node was built."""
    numbers = [node.grad_fn._sequence_nr() for node in graph.nodes if node.op_type != LEAF]
    if (foreign := RemovableHandle.next_id - _HookCount.own) != _HookCount.foreign:
        _HookCount.foreign = foreign
        # Each thread numbers its own nodes.
        _HookCount.changed_at = max(
            _HookCount.changed_at, torch._C._autograd._get_sequence_nr() - 1, *numbers
        )
    return any(number <= _HookCount.changed_at for number in numbers)


def put_first(handle: RemovableHandle) -> None:
    """Let the latest hook in its place run before the others."""
    hooks = handle.hooks_dict_ref() or {}
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)


def users_hooks(beside: RemovableHandle) -> list[Hook]:
    """The user's hooks in the same place as one of ours, in the order that they run."""
    hooks = beside.hooks_dict_ref() or {}
    return [hook for hook in list(hooks.values()) if not isinstance(hook, OwnHook)] if len(hooks) > 1 else []


def _keep_buffers(users_pass: object, module: nn.Module, _: object) -> None:
    """A module that runs within a call is being recomputed for a checkpoint, and must not advance its statistics.

    But a recomputation for the user's own pass would have happened anyway, and does all that it would have done.
    """
    if users_pass is not None and running_group() == users_pass:
        return
    for name, buffer in module.named_buffers(recurse=False):
        on_exit(functools.partial(buffer.data.copy_, buffer.detach().clone()))
        on_exit(functools.partial(module._buffers.__setitem__, name, buffer))
