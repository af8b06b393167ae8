"""Reading the tensors that a checkpoint recomputes, without recomputing twice and without keeping them.

A checkpoint recomputes its segment once for each *group*, which is usually a backward pass, and lets that group
unpack each tensor once. All of this is private to torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CheckpointFrame, _Holder, _VersionWrapper

from exgrad.graph.releases import recomputing_once, running_group


class Recomputation:
    """A group of our own, for reads outside a pass. It holds the tensors of one segment, until it is dropped."""

    def __init__(self) -> None:
        self._group, self._segments = object(), list[Any]()

    def group_for(self, saved: Any) -> object:
        segments = enclosed(getattr(saved, "unpack_hook", None), _CheckpointFrame)
        if segments != self._segments:
            self._release()
            self._group, self._segments = object(), segments
        return self._group

    def _release(self) -> None:
        for segment in self._segments:
            segment.recomputed.pop(self._group, None)

    __del__ = _release


def enclosed(function: object, kind: type) -> list[Any]:
    """The objects of this kind in a function's closure, which is the only place where torch keeps some."""
    found = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # the cell is empty
            found += [cell.cell_contents] if isinstance(cell.cell_contents, kind) else []
    return found


def keep_selective_caches(saved: Iterable[Any]) -> None:
    """A selective checkpoint uses up the results that it has cached, and so allows one pass. Allow any number."""
    for unpack in {getattr(one, "unpack_hook", None) for one in saved}:
        for segment in enclosed(unpack, _CheckpointFrame):
            for mode in enclosed(segment.recompute_fn, _CachedTorchDispatchMode):
                if not mode.allow_cache_entry_mutation:  # or each pass would change them further
                    segment.recompute_fn = partial(_recompute_from, mode, mode.storage, segment.recompute_fn)


def _recompute_from(mode: Any, cache: Any, recompute: Callable[..., None], *inputs: Any) -> None:
    def alias(entry: Any) -> Any:
        """The recomputation gives it a graph, which the cache must not keep."""
        is_tensor = isinstance(entry, _VersionWrapper) and isinstance(entry.val, Tensor)
        return _VersionWrapper(entry.get_val(False).detach()) if is_tensor else entry

    mode.storage = tree_map(alias, cache)
    recompute(*inputs)


def may_be_checkpointed(saved: Any) -> bool:
    return not hasattr(saved, "unpack_hook") or (
        saved.unpack_hook is not None and type(saved.data) is _Holder
    )


def peeking(saved: Sequence[Any], own: Recomputation | None = None) -> AbstractContextManager[None]:
    """Within it, unpacking these tensors leaves them for the pass that is running, whose node has yet to do so."""
    if not saved:  # a node may hide them, as that of an in-place change to a view does
        return recomputing_once()
    if not hasattr(saved[0], "unpack_hook"):  # the oldest releases do not show how a tensor is held
        return recomputing_once((own or Recomputation()).group_for(None))
    held = list(filter(may_be_checkpointed, saved))
    return _peeking(held, own or Recomputation()) if held else nullcontext()


class _Unspent(dict[object, object]):
    """A holder's handles, which a checkpoint sets to None as it hands the tensor out."""

    def __setitem__(self, group: object, handle: object) -> None:
        if handle is not None:
            super().__setitem__(group, handle)


@contextmanager
def _peeking(saved: Sequence[Any], own: Recomputation) -> Iterator[None]:
    holders, group = [one.data for one in saved], running_group()
    if group is None or any(holder.handles.get(group, holder) is None for holder in holders):
        group = own.group_for(saved[0])
    try:
        for holder in holders:
            holder.handles = _Unspent(holder.handles)
        with recomputing_once(group):
            yield
    finally:
        for holder in holders:
            holder.handles = dict(holder.handles)
