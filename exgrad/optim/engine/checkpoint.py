"""What a `state_dict` holds beyond torch's own, and how it is read back."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from exgrad.checks import require_format_version
from exgrad.errors import ExgradError
from exgrad.optim.engine.rules import Rules, read_options
from exgrad.optim.engine.slots import Slot, home, slots_of

FORMAT_VERSION = 1
# What stored states meant that are older than these hyper-parameters.
_FORMER = {"mixing": "exact", "statistic": "mean_square", "scaled": False}


def signature(optimizer: Optimizer) -> dict[str, Any]:
    """It stands in every parameter group too, since torch.distributed.checkpoint keeps no other keys.

    The method is named after exgrad's class, which its subclasses share, or else after the user's own.
    """
    kinds = type(optimizer).__mro__
    ours = next(at for at, kind in enumerate(kinds) if kind.__module__.startswith("exgrad."))
    method = kinds[ours - 1 if ours and kinds[ours].__name__ == "PerExampleOptimizer" else ours]
    return {"format_version": FORMAT_VERSION, "method": method.__name__}


def save(optimizer: Optimizer) -> dict[str, Any]:
    def stamp(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        # A scheduler may have left NumPy numbers, which `weights_only=True` refuses.
        for group in saved["param_groups"]:
            group.update({name: float(value) for name, value in group.items() if isinstance(value, float)})
        return saved | signature(optimizer) | {"shapes": _shapes(optimizer)}

    # As hooks, our parts come before the user's when saving, and between them when loading.
    with optimizer.register_state_dict_post_hook(stamp, prepend=True):
        return Optimizer.state_dict(optimizer)


def load(optimizer: Optimizer, state_dict: Any, rules: Rules, dtype_of: Callable[..., torch.dtype]) -> None:
    """`dtype_of(key, saved tensor, parameter)` is the dtype that a part of the state is loaded in."""
    saved: dict[str, Any] = {}

    def verify(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
        saved.update(_verified(given, optimizer, rules))
        return saved

    def restore_precision(_: Optimizer) -> None:
        """torch rounds the state to the parameter's dtype, and shares memory with `saved`."""
        for saved_group, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            for key, parameter in zip(saved_group["params"], group["params"], strict=True):
                for name, value in saved["state"].get(key, {}).items():
                    if isinstance(value, Tensor):
                        dtype = dtype_of(name, value, parameter)
                        optimizer.state[parameter][name] = value.to(home(parameter, dtype), dtype, copy=True)

    with (
        optimizer.register_load_state_dict_pre_hook(verify),
        optimizer.register_load_state_dict_post_hook(restore_precision, prepend=True),
    ):
        Optimizer.load_state_dict(optimizer, dict(state_dict) if isinstance(state_dict, Mapping) else {})


def slots_to_start(optimizer: Optimizer) -> list[Slot]:
    """torch.distributed.checkpoint asks for state to load into by a step with lr=0 on gradients of zero."""
    slots = [slot for slot in slots_of(optimizer) if slot.parameter.requires_grad]
    would_move = (slot.options["lr"] or slot.parameter.grad is None or slot.grad.any() for slot in slots)
    return [] if optimizer.state or any(would_move) else slots


def _verified(saved: dict[str, Any], optimizer: Optimizer, rules: Rules) -> dict[str, Any]:
    """`saved`, with groups as this release has them."""
    ours = signature(optimizer)
    theirs = saved if "format_version" in saved else (saved.get("param_groups") or [{}])[0]
    if not isinstance(theirs.get("format_version"), int):
        raise ExgradError(
            "This state has no format_version, so no exgrad optimizer wrote it. "
            f"Load the result of {ours['method']}.state_dict()."
        )
    require_format_version(theirs["format_version"], FORMAT_VERSION, "This state")
    if theirs.get("method") != ours["method"]:
        raise ExgradError(
            f"This is the state of {theirs.get('method')}, which means nothing to {ours['method']}. "
            "Load it into the class that saved it."
        )
    if "shapes" in saved and saved["shapes"] != _shapes(optimizer):
        raise ExgradError(
            "This state is for parameters of other shapes, or in other groups. "
            "Build the model and the parameter groups as they were when it was saved."
        )
    former = {name: value for name, value in _FORMER.items() if name in rules}
    groups = [former | group | ours for group in saved["param_groups"]]
    for group in groups:
        read_options(group, rules)
    return {**saved, "param_groups": groups}


def _shapes(optimizer: Optimizer) -> list[list[list[int]]]:
    return [[list(parameter.shape) for parameter in group["params"]] for group in optimizer.param_groups]
