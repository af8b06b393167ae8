"""How operations reach the CPU's kernels. On the way they are counted, and refused where a GPU would refuse them."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch

from tests.simulated import memory
from tests.simulated.memory import CPU, device_view, hardware, host_view, is_on_device

aten = torch.ops.aten
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
_TAKE_CPU_INTEGERS = _INDEXING | {"_ctc_loss", "_ctc_loss_backward"}
# The host waits for these, since their result is a Python value, or its shape depends on the data.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_eigh", "_linalg_svd"),
}
_FACTORS = {
    "mm": (0, 1),
    "bmm": (0, 1),
    "addmm": (1, 2),
    "baddbmm": (1, 2),
    "addmm_": (1, 2),
    "baddbmm_": (1, 2),
}
_library = torch.library.Library("aten", "IMPL")
_kernel_thread = ThreadPoolExecutor(
    1
)  # it has none of the caller's modes, so a kernel may use autograd there
_order = random.Random(0)


class Counts(NamedTuple):
    launches: Counter
    syncs: Counter


_counts = Counts(Counter(), Counter())


@contextmanager
def counting():
    """The launches and the host syncs within the block, by operation. They are filled in when it ends."""
    before, during = [counter.copy() for counter in _counts], Counts(Counter(), Counter())
    yield during
    for result, now, earlier in zip(during, _counts, before, strict=True):
        result.update(now - earlier)


def kernel(name):
    """Registers a function of CPU tensors as the device's own kernel."""

    def register(function):
        def launch(*arguments, **keywords):
            _counts.launches[name] += 1
            return device_view(_kernel_thread.submit(function, *host_view(arguments), **keywords).result())

        _library.impl(name, launch, "PrivateUse1")
        return function

    return register


def chooser(name):
    """Registers a function that picks among kernels, as torch's C++ does for a real device."""

    def register(function):
        _library.impl(name, function, "AutogradPrivateUse1")
        return function

    return register


def in_primitives(operation, *arguments):
    """What torch does for a device that has no special kernel."""
    return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments)


def pull_back(function, inputs, deltas):
    """For a backward kernel: the gradients by `inputs`, with None where an input is."""
    inputs = [None if tensor is None else tensor.detach().requires_grad_() for tensor in inputs]
    given = [tensor for tensor in inputs if tensor is not None]
    pairs = zip(function(*inputs), deltas, strict=False)
    total = sum((output * (0 if delta is None else delta)).sum() for output, delta in pairs)
    found = iter(torch.autograd.grad(total, given, materialize_grads=True))
    return [None if tensor is None else next(found).contiguous() for tensor in inputs]


def rounded_for(flags, tensor):
    """TF32 keeps ten bits of a factor's mantissa, if these flags of `torch.backends` allow it."""
    if not hardware.has_tf32 or tensor.dtype != torch.float32 or flags.fp32_precision != "tf32":
        return tensor
    return ((tensor.contiguous().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def shuffled(items):
    """In the order that atomic adds happen to take, which is a new one each time."""
    return _order.sample(items, len(items)) if hardware.adds_atomically else items


def _on_the_cpu(operation, *arguments, **keywords):
    name, is_view, tensor_slots = _facts(operation)
    if is_view:
        return operation.redispatch(memory.CPU_KERNEL, *arguments, **keywords)
    if name in hardware.lacks:
        raise NotImplementedError(f"The operator {name} is not implemented for this device.")
    _counts.launches[name] += not name.startswith(("empty", "resize", "_local_scalar"))
    _counts.syncs[name] += name in _WAITING and keywords.get("output_size") is None
    views = {}
    arguments = [_lowered(name, value, views) for value in arguments]
    keywords = {key: _lowered(name, value, views) for key, value in keywords.items()}
    for slot in tensor_slots:  # a number that stood for a tensor arrives as a number again
        if slot < len(arguments) and isinstance(number := arguments[slot], int | float):
            arguments[slot] = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)
    _imitate_arithmetic(name, arguments)
    results = operation(*arguments, **keywords)
    for tensor, view, layout in views.values():
        if _layout(view) != layout:  # resized in place
            memory.point_at(tensor, view)

    def raised(result):
        return views[id(result)][0] if id(result) in views else device_view(result)

    return tuple(map(raised, results)) if isinstance(results, tuple) else raised(results)


@cache
def _facts(operation):
    name, schema = operation._opname, operation._schema
    is_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    slots = [
        slot for slot, formal in enumerate(schema.arguments) if isinstance(formal.type, torch.TensorType)
    ]
    return name, is_view, [] if torch._C._should_allow_numbers_as_tensors(name) else slots


def _lowered(name, value, views):
    if isinstance(value, list | tuple):
        return [_lowered(name, item, views) for item in value]
    if isinstance(value, torch.Generator):
        raise RuntimeError("Expected a generator for the device, but found the CPU's.")
    if not isinstance(value, torch.Tensor):
        return CPU if isinstance(value, torch.device) else value
    if not is_on_device(value):
        if value.ndim and (name not in _TAKE_CPU_INTEGERS or value.is_floating_point()):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} found {value.device}."
            )
        _counts.syncs[f"{name} with the CPU's indices"] += value.ndim > 0
        return value
    _counts.syncs["index with a mask"] += name == "index" and value.dtype == torch.bool and bool(views)
    view = host_view(value)
    views[id(view)] = value, view, _layout(view)
    return view


def _layout(tensor):
    return tensor.shape, tensor.stride(), tensor.data_ptr()


def _imitate_arithmetic(name, arguments):
    for slot in _FACTORS.get(name, ()):
        arguments[slot] = rounded_for(torch.backends.cuda.matmul, arguments[slot])
    if name in ("index_add", "index_add_") and arguments[2].ndim == 1:
        _, dim, index, source = arguments[:4]
        order = torch.tensor(shuffled(list(range(len(index)))), dtype=torch.long, device=CPU)
        arguments[2:4] = index[order], source.index_select(dim, order)


def _copy(source, destination, non_blocking=False):
    """A copy from the host waits too, for all the work before it, unless it is asked not to."""
    if is_on_device(source):
        memory.require_dtype(destination.dtype)  # the device would do the cast
    if not is_on_device(destination):
        _counts.syncs["copy to the host"] += 1
    elif not is_on_device(source) and not non_blocking:
        _counts.syncs["copy from the host"] += 1
    else:
        _counts.launches["copy"] += 1
    host_view(destination).copy_(host_view(source))
    return destination


_everything = torch.library.Library("_", "IMPL")
_everything.fallback(_on_the_cpu, "PrivateUse1")
_library.impl("_copy_from", _copy, "PrivateUse1")
_library.impl("set_.source_Storage_storage_offset", memory.set_storage, "PrivateUse1")
# Torch would take these apart for an unknown device, but a GPU has kernels for them.
for _name in ("native_layer_norm", "native_group_norm"):
    _library.impl(_name, partial(_on_the_cpu, getattr(aten, _name).default), "PrivateUse1")


@kernel("convolution_overrideable")
def _convolution(image, weight, bias, *settings):
    image, weight = (rounded_for(torch.backends.cudnn.conv, side) for side in (image, weight))
    return aten.convolution(image, weight, bias, *settings)


@kernel("convolution_backward_overrideable")
def _convolution_backward(delta, image, weight, *settings):
    sides = [rounded_for(torch.backends.cudnn.conv, side) for side in (delta, image, weight)]
    return aten.convolution_backward(*sides, [delta.shape[1]], *settings)


@kernel("_efficientzerotensor")
def _zeros_that_refuse_writes(size, dtype=None, **_):
    return torch.zeros((), dtype=dtype).expand(size)
