"""What differs between the releases of torch."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
NEWEST_TRIED = (2, 14)  # on a later one, first_order/self_check.py tries the rules before they serve


class _Recomputation(threading.local):
    group: object = None


_recomputation = _Recomputation()


@cache
def _show_groups_to_checkpoints() -> None:
    """Before 2.10, a checkpoint recomputes once for each backward pass. So a group poses as one, in its thread."""
    current_pass = torch._C._current_graph_task_id

    def current_group() -> Any:
        return current_pass() if _recomputation.group is None else _recomputation.group

    torch._C._current_graph_task_id = current_group


def _swap_group(group: object) -> object:
    if RELEASE < (2, 10):
        _show_groups_to_checkpoints()
        outer, _recomputation.group = _recomputation.group, group
    else:
        outer = torch._C._get_graph_exec_group()
        torch._C._set_graph_exec_group(group)  # type: ignore[arg-type]
    return outer


class recomputing_once:
    """Within it, and within others for the same ``group``, a checkpointed segment is recomputed only once."""

    def __init__(self, group: object = None) -> None:
        self._group = object() if group is None else group

    def __enter__(self) -> None:
        self._outer = _swap_group(self._group)

    def __exit__(self, *_: object) -> None:
        _swap_group(self._outer)


def running_group() -> object:
    """What checkpoints file their recomputed tensors under, in the backward pass that is running. None outside one."""
    if (pass_id := torch._C._current_graph_task_id()) == -1:
        return None
    group = torch._C._get_graph_exec_group() if RELEASE >= (2, 10) else None
    return pass_id if group is None else group


def group_restorer() -> Callable[[], None]:
    """Undoes a ``recomputing_once`` that an interrupt left open. From 2.10, the group is one of autograd's modes."""
    return partial(setattr, _recomputation, "group", _recomputation.group)


def is_known_to_be_packed(saved: Any) -> bool:
    """Whether a hook, such as a checkpoint's, holds a node's saved tensor. The oldest releases do not tell."""
    return getattr(saved, "unpack_hook", None) is not None


def is_held(saved: Any, unpack: Callable[[], Any]) -> bool:
    """Whether a node still has a saved tensor. On the oldest releases, only unpacking it can show that."""
    if hasattr(saved, "data"):
        return saved.data is not None or is_known_to_be_packed(saved)
    return unpack() is not None


def may_use_tf32(device: torch.device, op_types: frozenset[str]) -> bool:
    """Whether torch's flags let these operations round their float32 factors to ten bits."""
    if device.type in ("cpu", "mps"):
        return False
    libraries = [name for name in ("Conv", "Rnn") if any(name in op_type for op_type in op_types)]
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    if RELEASE < (2, 9):
        return bool(matmul.allow_tf32 or (libraries and cudnn.allow_tf32))
    # The older flags raise once these have been set.
    return any(
        flags.fp32_precision == "tf32" for flags in (matmul, *(getattr(cudnn, n.lower()) for n in libraries))
    )
