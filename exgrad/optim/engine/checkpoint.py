"""What a `state_dict` holds beyond torch's own, and how it is read back."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from exgrad.checks import require_format_version
from exgrad.errors import ExgradError
from exgrad.optim.engine.options import Rule, read_options
from exgrad.optim.engine.slots import Slot, home, slots_of

FORMAT_VERSION = 1


def signature(optimizer: Optimizer) -> dict[str, Any]:
    """It stands in every parameter group too, since torch.distributed.checkpoint keeps no other keys."""
    return {"format_version": FORMAT_VERSION, "method": _method(optimizer)}


def save(optimizer: Optimizer) -> dict[str, Any]:
    def stamp(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        # A scheduler may have left NumPy numbers, which `weights_only=True` refuses.
        for group in saved["param_groups"]:
            group.update({name: float(value) for name, value in group.items() if isinstance(value, float)})
        return saved | signature(optimizer) | {"shapes": _shapes(optimizer)}

    # As hooks, our parts come before the user's when saving, and between them when loading.
    with optimizer.register_state_dict_post_hook(stamp, prepend=True):
        return Optimizer.state_dict(optimizer)


def load(
    optimizer: Optimizer,
    state_dict: dict[str, Any],
    rules: Mapping[str, Rule],
    dtype_of: Callable[[str, torch.dtype, Tensor], torch.dtype],
) -> None:
    """`dtype_of(key, saved dtype, parameter)` is the dtype that a part of the state is loaded in."""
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
                        dtype = dtype_of(name, value.dtype, parameter)
                        optimizer.state[parameter][name] = value.to(home(parameter, dtype), dtype, copy=True)

    with (
        optimizer.register_load_state_dict_pre_hook(verify),
        optimizer.register_load_state_dict_post_hook(restore_precision, prepend=True),
    ):
        Optimizer.load_state_dict(optimizer, state_dict if isinstance(state_dict, Mapping) else {})


def slots_to_start(optimizer: Optimizer) -> list[Slot]:
    """torch.distributed.checkpoint asks for state to load into by a step with lr=0 on gradients of zero."""
    slots = [slot for slot in slots_of(optimizer) if slot.parameter.requires_grad]
    is_real = optimizer.state or any(
        s.options["lr"] or s.parameter.grad is None or s.grad.any() for s in slots
    )
    return [] if is_real else slots


def _verified(saved: dict[str, Any], optimizer: Optimizer, rules: Mapping[str, Rule]) -> dict[str, Any]:
    """`saved`, with groups as this release has them."""
    signed = saved if "format_version" in saved else (saved.get("param_groups") or [{}])[0]
    if not isinstance(signed.get("format_version"), int):
        raise ExgradError(
            "This state has no format_version, so no exgrad optimizer wrote it. "
            f"Load the result of {_method(optimizer)}.state_dict()."
        )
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
    former = {name: rule.former for name, rule in rules.items() if rule.former is not None}
    groups = [former | group | signature(optimizer) for group in saved["param_groups"]]
    for group in groups:
        read_options(group, rules)
    return {**saved, "param_groups": groups}


def _method(optimizer: Optimizer) -> str:
    """The name of exgrad's method, which its subclasses share, or else that of the user's own."""
    kinds = type(optimizer).__mro__
    ours = next(at for at, kind in enumerate(kinds) if kind.__module__.startswith("exgrad."))
    return kinds[ours - 1 if ours and kinds[ours].__name__ == "PerExampleOptimizer" else ours].__name__


def _shapes(optimizer: Optimizer) -> list[list[list[int]]]:
    return [[list(parameter.shape) for parameter in group["params"]] for group in optimizer.param_groups]
