"""Peak memory of one call, as its allocators count it: unlike resident memory, that does not vary."""

import ctypes
import os
import platform
import tracemalloc
from itertools import accumulate

import torch

MIB = 2**20
HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def settle_malloc():
    """Put malloc's adaptive thresholds where they end up in a long run, whichever contenders take part."""
    if HAS_GLIBC:
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * MIB)
        ctypes.CDLL(None).mallopt(trim_threshold, 64 * MIB)


def limit(gib):
    """Make an allocation beyond `gib` raise, instead of the kernel ending some process."""
    if HAS_GLIBC:
        import resource

        wanted, hard = int(gib * 2**30), resource.getrlimit(resource.RLIMIT_DATA)[1]
        if hard == resource.RLIM_INFINITY or wanted < hard:
            resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))


def peak_of(function, device, *, with_numpy):
    """The function's result, and the most bytes that it held at once, that result included.

    `with_numpy` adds the peak of NumPy and Python to torch's: an upper bound, as the two need not coincide.
    It would count imports too, so the function must have run before.
    """
    if device.type not in ("cpu", "cuda", "xpu"):  # the other allocators keep no peak
        return function(), 0
    if device.type != "cpu":
        backend = torch.get_device_module(device)
        backend.reset_peak_memory_stats(device)
        before = backend.memory_allocated(device)
        return function(), backend.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        if with_numpy:
            tracemalloc.start()
        try:
            result, outside_torch = function(), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return result, max(accumulate(changes, initial=0)) + outside_torch
