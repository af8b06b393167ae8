"""What a `state_dict` holds beyond torch's own, and how it is read back."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from exgrad.checks import float64_device, require_format_version
from exgrad.errors import ExgradError
from exgrad.optim.engine.options import Rule, read_options

FORMAT_VERSION = 1


def signature(optimizer: Optimizer) -> dict[str, Any]:
    """It stands in every parameter group too, since torch.distributed.checkpoint keeps no other keys."""
    return {"format_version": FORMAT_VERSION, "method": _method(optimizer)}


def stamp(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    # A scheduler may have left NumPy numbers, which `weights_only=True` refuses.
    for group in saved["param_groups"]:
        group.update({name: float(value) for name, value in group.items() if isinstance(value, float)})
    return saved | signature(optimizer) | {"shapes": _shapes(optimizer)}


def require_dict(saved: Any, optimizer: Optimizer) -> None:
    if not isinstance(saved, Mapping):
        raise _foreign(optimizer)


def verified(
    saved: dict[str, Any], optimizer: Optimizer, rules: dict[str, Rule], added_options: dict[str, Any]
) -> dict[str, Any]:
    """`saved`, with groups as this release has them."""
    signed = saved if "format_version" in saved else (saved.get("param_groups") or [{}])[0]
    if not isinstance(signed.get("format_version"), int):
        raise _foreign(optimizer)
    require_format_version(signed["format_version"], FORMAT_VERSION, "This state")
    if signed.get("method") != _method(optimizer):
        raise ExgradError(
            f"This is the state of {signed.get('method')}, which means nothing to {_method(optimizer)}. "
            "Load it into the class that saved it."
        )
    if "shapes" in saved and saved["shapes"] != _shapes(optimizer):
        raise ExgradError(
            "This state is for parameters of other shapes, or in other groups. "
            "Build the model and the parameter groups as they were when it was saved."
        )
    groups = [added_options | group | signature(optimizer) for group in saved["param_groups"]]
    for group in groups:
        read_options(group, rules)
    return {**saved, "param_groups": groups}


def restore_precision(
    saved: dict[str, Any], optimizer: Optimizer, dtype_of: Callable[[str, torch.dtype, Tensor], torch.dtype]
) -> None:
    """Undo torch's loading, which rounds state to the parameter's dtype and shares memory with `saved`."""
    for saved_group, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for key, parameter in zip(saved_group["params"], group["params"], strict=True):
            for name, value in saved["state"].get(key, {}).items():
                if isinstance(value, Tensor):
                    dtype = dtype_of(name, value.dtype, parameter)
                    optimizer.state[parameter][name] = value.to(home(parameter, dtype), dtype, copy=True)


def home(parameter: Tensor, dtype: torch.dtype) -> torch.device:
    """Where state of this dtype lives."""
    return float64_device(parameter.device) if dtype == torch.float64 != parameter.dtype else parameter.device


def _foreign(optimizer: Optimizer) -> ExgradError:
    return ExgradError(
        "This state has no format_version, so no exgrad optimizer wrote it. "
        f"Load the result of {_method(optimizer)}.state_dict()."
    )


def _method(optimizer: Optimizer) -> str:
    """The name of exgrad's method, which its subclasses share, or else that of the user's own."""
    kinds = type(optimizer).__mro__
    ours = next(at for at, kind in enumerate(kinds) if kind.__module__.startswith("exgrad."))
    return kinds[ours - 1 if ours and kinds[ours].__name__ == "PerExampleOptimizer" else ours].__name__


def _shapes(optimizer: Optimizer) -> list[list[list[int]]]:
    return [[list(parameter.shape) for parameter in group["params"]] for group in optimizer.param_groups]
