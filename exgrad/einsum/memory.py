"""Allocation of large results."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from exgrad.einsum import pages
from exgrad.errors import ExgradError
from exgrad.recording import atomic

_LARGE_BYTES = 2**22
_UNCHECKED_BYTES = 2**27

# glibc returns freed memory to the system, to fault it in again on the next call, until it has once seen a
# block this large freed. That took a third of a small CNN's time. The block is never touched.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor. Filling a large one is bound by page faults, so it gets used or huge pages."""
    size = prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    return _large(shape, dtype, size)


@atomic
def _large(shape: Sequence[int], dtype: torch.dtype, size: int) -> Tensor:
    return torch.from_numpy(pages.take(size)).view(dtype).view(*shape)


def require_room(size: int, device: torch.device, remedy: str) -> None:
    """Raise unless ``size`` bytes are free. Linux would promise them, and kill the process later."""
    if size < _UNCHECKED_BYTES:
        return
    if device.type == "cpu":
        import psutil

        free = psutil.virtual_memory().available
    elif device.type == "cuda":
        pooled = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + pooled
    else:
        return
    if size > free:
        raise ExgradError(
            f"The dense result needs {describe_bytes(size)}, but only {describe_bytes(free)} of memory is "
            f"free on {device}. {remedy}"
        )


def describe_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
