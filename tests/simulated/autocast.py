"""Autocast on the device: products and convolutions take the lower precision, and all else is left alone."""

from functools import partial

import torch

_KEY = "AutocastPrivateUse1"
_everything, _library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


def _in_lower_precision(operation, *arguments, **keywords):
    dtype = torch.get_autocast_dtype("sim")
    with torch.autocast("sim", enabled=False):
        cast = [value.to(dtype) if isinstance(value, torch.Tensor) else value for value in arguments]
        return operation(*cast, **keywords)


_everything.fallback(torch.library.fallthrough_kernel, _KEY)
for _name in ("linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d"):
    _library.impl(_name, partial(_in_lower_precision, getattr(torch.ops.aten, _name).default), _KEY)
