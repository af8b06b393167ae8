"""Allocation of results. Large blocks of the CPU's memory are kept for reuse.

Mapping fresh pages takes longer than filling them. An idle block is on loan: the system is told that its contents do
not matter, and takes the pages back when it is short.
"""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Pages: TypeAlias = NDArray[np.uint8]  # from 4 MiB on, NumPy asks Linux for huge ones
_LARGE_BYTES = 2**22
_MADV_FREE = 8
_idle: dict[int, Pages] = {}  # oldest first. They may come back in any thread, at any time


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor."""
    size = prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    pages = _reused_or_fresh(size + mmap.PAGESIZE)
    start = -pages.ctypes.data % mmap.PAGESIZE
    part = pages[start : start + size]
    if sys.platform == "linux":  # they come back when the last reference to them goes
        weakref.finalize(part, _lend, pages, pages.ctypes.data + start, size).atexit = False
    return torch.from_numpy(part).view(dtype).view(*shape)


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """A copy from the host that does not wait for the device's earlier work.

    CUDA stages the values before it returns. MPS would read them later, when they may be gone.
    """
    tensor = values if isinstance(values, Tensor) else torch.tensor(values, device="cpu")
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


@cache
def settle_allocator() -> None:
    """Free one large block, once. Until it has seen that, glibc gives each call's scratch memory back to the system.

    Faulting it in again took a fifth of a small CNN's time. Any program that frees a large tensor has the same effect.
    """
    bytes(31 * 2**20)  # never touched


def release_gaps() -> None:
    """Give the free pages within glibc's heap back to the system.

    A small tensor that is kept splits a freed large block, which then is just too short for the next of its size.
    """
    if sys.platform == "linux" and hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


def empty_cache() -> None:
    """Give back now the memory that large results on the CPU have left for the next of their size.

    Linux takes it by itself when it needs it, but until then counts it towards the process's resident size.

    >>> empty_cache()
    """
    _idle.clear()


def _reused_or_fresh(size: int) -> Pages:
    for key, pages in reversed(_idle.copy().items()):
        if len(pages) == size and _idle.pop(key, None) is not None:
            return pages
    # As much goes as comes, so that idle and used pages together never exceed the most that was in use.
    dropped = 0
    for key in _idle.copy():
        if dropped < size:
            dropped += len(_idle.pop(key, ()))
    return np.empty(size, dtype=np.uint8)


def _lend(pages: Pages, address: int, size: int) -> None:
    whole_pages = ctypes.c_size_t(size - size % mmap.PAGESIZE)
    if _libc().madvise(ctypes.c_void_p(address), whole_pages, _MADV_FREE) == 0:
        _idle[id(pages)] = pages


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
