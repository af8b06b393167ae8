"""Checks that every part of exgrad makes: of counts, of stored formats' versions, and of free memory."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from exgrad.errors import ExgradError

_UNCHECKED_BYTES = 2**27  # asking the system takes longer than filling a smaller array
_ROWS_NAMED = 10
_OWN_CGROUPS = Path("/proc/self/cgroup")
# For each version of Linux's control groups: the root, the files of limit and use, and the name of the file cache.
_CGROUP_FILES = {
    "": (Path("/sys/fs/cgroup"), "memory.max", "memory.current", "inactive_file"),
    "memory": (
        Path("/sys/fs/cgroup/memory"),
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


def require_count(value: Any, name: str, *, least: int = 1, most: int | None = None, why: str = "") -> int:
    """``value`` as an int, if it is a whole number within the bounds. ``why`` is a clause that explains them."""
    with suppress(TypeError):
        count = operator.index(value)
        if not isinstance(value, bool) and count >= least and (most is None or count <= most):
            return count
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise ExgradError(f"{name}={value!r} cannot be used{why}. Pass an integer {bounds}.")


def require_size(value: Any, name: str, *, zero: bool = False) -> float:
    """``value`` as a float, if it is finite and positive, or also ``zero``."""
    with suppress(TypeError, ValueError):
        if not isinstance(value, str | bool) and 0 <= float(value) < math.inf and (zero or value > 0):
            return float(value)
    least = "of zero or more" if zero else "above zero"
    raise ExgradError(f"{name}={value!r} is not a usable size. Pass one finite number {least}.")


def require_format_version(
    version: object, newest: int, subject: str, remedy: str = "Upgrade exgrad."
) -> None:
    """Refuse what a later release stored. Whether ``subject`` is otherwise whole is for its reader to say."""
    if isinstance(version, int) and version > newest:
        raise ExgradError(
            f"{subject} has format version {version}, but this exgrad reads up to {newest}: "
            f"a newer release wrote it. {remedy}"
        )


def require_state(state: Any, version: int, keys: Iterable[str], owner: str) -> None:
    """Refuse all but a ``state_dict()`` of the class ``owner``, which has this format version and these keys."""
    found = state.get("format_version") if isinstance(state, Mapping) else None
    require_format_version(found, version, f"This {owner} state")
    if found != version or not state.keys() >= set(keys):
        raise ExgradError(
            f"This is not the state of a {owner}: that has the keys {sorted({'format_version', *keys})}. "
            f"Pass what {owner}.state_dict() returned."
        )


def require_finite_rows(finite: torch.Tensor, what: str, rows: torch.Tensor | None = None) -> None:
    """Raise an error that names the examples where ``finite`` is false. ``rows`` are their places in the data set."""
    places = (~finite.cpu()).nonzero()[:, 0]
    if named := (places if rows is None else rows[places]).tolist():
        more = f" and {len(named) - _ROWS_NAMED} more" if len(named) > _ROWS_NAMED else ""
        raise ExgradError(
            f"The {what} of rows {named[:_ROWS_NAMED]}{more} are not finite. A few such rows point to NaN or "
            "infinity in the data: mend or drop them. If all are, training diverged: lower the learning rate."
        )


def require_memory(size: int, device: torch.device, subject: str, remedy: str) -> None:
    """Raise unless ``size`` bytes are free. Linux would promise them, and kill the process later."""
    if size >= _UNCHECKED_BYTES and size > (free := free_memory(device)):
        raise ExgradError(
            f"{subject} needs {describe_bytes(size)}, but only {describe_bytes(free)} of memory is free on "
            f"{device}. {remedy}"
        )


def within_free_memory(size: int, device: torch.device) -> int:
    """``size``, but no more than half of what is free."""
    return size if size < _UNCHECKED_BYTES else int(min(size, free_memory(device) / 2))


def free_memory(device: torch.device) -> float:
    """In bytes. It is infinite for a device that does not tell."""
    if hasattr(backend := getattr(torch, device.type, None), "mem_get_info") and backend:
        pooled = backend.memory_reserved(device) - backend.memory_allocated(device)
        return float(backend.mem_get_info(device)[0] + pooled)
    if device.type not in ("cpu", "mps"):  # Apple's GPUs share the machine's memory
        return float("inf")
    import psutil

    return float(min([psutil.virtual_memory().available, *_left_in_containers()]))


def _left_in_containers() -> Iterator[int]:
    """What each control group around this process still allows. psutil sees only the whole machine."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        root, limit, use, cache = _CGROUP_FILES[controller]
        own = Path(group.lstrip("/"))
        for folder in (root / path for path in (own, *own.parents)):
            with suppress(OSError, ValueError):  # the group is hidden, or its limit is "max"
                counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                left = int((folder / limit).read_text()) - int((folder / use).read_text())
                yield left + int(counters.get(cache, 0))


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Sums of many products need at least single precision."""
    return dtype if dtype is torch.float64 else torch.float32


@cache
def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64, which some accelerators lack."""
    try:
        torch.ones(1, dtype=torch.float64, device=device)
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return torch.device("cpu")
    return device


def as_float64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(float64_device(tensor.device)).double()


def describe(value: Any) -> str:
    """What was passed, for a message."""
    if isinstance(value, torch.Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def describe_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
