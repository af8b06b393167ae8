"""The device itself. Each of its tensors points at memory that a CPU tensor owns."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch.utils import backend_registration

CPU = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set = torch.ops.aten.set_.source_Storage_storage_offset


class NotSimulated(NotImplementedError):
    """A real accelerator can do this."""


@dataclass
class Hardware:
    """A flavour sets these, and a test may."""

    has_float64: bool = True
    has_tf32: bool = False  # then torch's flags decide where it is used
    adds_atomically: bool = False
    is_rocm: bool = False
    lacks: frozenset = frozenset()  # operations without a kernel
    free_bytes: int = 2**33


hardware = Hardware()


class _Module(backend_registration._DummyBackendModule):
    """`torch.sim`. Kernels draw from the CPU's generator."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device(self, device):
        return nullcontext()

    def synchronize(self, device=None):
        pass

    def mem_get_info(self, device=None):
        return hardware.free_bytes, hardware.free_bytes

    def memory_reserved(self, device=None):
        return 0

    memory_allocated = memory_reserved


backend_registration._setup_privateuseone_for_python_backend("sim", _Module())
DEVICE = torch.device("sim", 0)


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device == DEVICE


def host_view(value):
    """The same memory as a CPU tensor. Anything but a tensor on the device stays as it is."""
    if isinstance(value, list | tuple):
        return [host_view(item) for item in value]
    if not is_on_device(value):
        return value
    if not value.numel() or value._is_zerotensor():
        return torch.zeros(value.shape, dtype=value.dtype, device=CPU)
    view = torch.empty(0, dtype=value.dtype, device=CPU)
    return _set(view, value.untyped_storage().owner, value.storage_offset(), value.shape, value.stride())


def point_at(tensor, host):
    """Make a tensor on the device a view of this CPU tensor."""
    require_dtype(host.dtype)
    owner = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), DEVICE, owner.nbytes())
    storage.owner = owner
    return set_storage(tensor, storage, host.storage_offset(), host.shape, host.stride())


def set_storage(tensor, *storage_and_layout):
    _set.redispatch(CPU_KERNEL, tensor, *storage_and_layout)
    return tensor


def device_view(value):
    """The inverse of `host_view`."""
    if isinstance(value, list | tuple):
        return type(value)(map(device_view, value))
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        raise NotSimulated("The simulated device has no sparse tensors.")
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value.resolve_conj())


def require_dtype(dtype):
    if dtype in (torch.float64, torch.complex128) and not hardware.has_float64:
        raise TypeError("This device does not support float64.")
