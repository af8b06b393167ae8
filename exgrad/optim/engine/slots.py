"""An optimizer's parameters, each with its name, its hyper-parameters and its state."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from exgrad.checks import float64_device, working_dtype

Tree = dict[str, Tensor]  # by a parameter's name


@dataclass
class Slot:
    """A parameter, with its position in the optimizer and its group's hyper-parameters."""

    index: int
    name: str
    parameter: Tensor
    options: dict[str, Any]
    _states: dict[Tensor, dict[str, Any]]

    @property
    def state(self) -> dict[str, Any]:
        """What lasts from step to step, and is saved by `state_dict`."""
        return self._states[self.parameter]

    @property
    def grad(self) -> Tensor:
        assert self.parameter.grad is not None
        return local(self.parameter.grad).to(working_dtype(self.parameter.dtype))

    def peek(self, name: str, default: Any = None) -> Any:
        """A part of the state, without starting one."""
        return self._states.get(self.parameter, {}).get(name, default)

    def buffer(self, name: str, like: Tensor | None = None) -> Tensor:
        """A tensor of the state, which starts as zeros, by default of the parameter's shape."""
        if name not in self.state:
            self.state[name] = self.zeros() if like is None else torch.zeros_like(like)
        return local(self.state[name])

    def count_step(self, name: str = "step") -> int:
        """Count a step of this parameter, and return its number, from 1."""
        self.state[name] = self.peek(name, 0) + 1
        return int(self.state[name])

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """By default of the parameter's shape. Half precision would drop small terms from a long sum."""
        dtype = dtype or working_dtype(self.parameter.dtype)
        if not shape:
            return torch.zeros_like(self.parameter, dtype=dtype)
        return torch.zeros(shape, dtype=dtype, device=home(self.parameter, dtype))


def slots_of(optimizer: Optimizer) -> list[Slot]:
    """State that belongs to no one parameter is kept with the first, as torch's LBFGS does."""
    slots: dict[str, Slot] = {}
    seen: set[Tensor] = set()
    for group in optimizer.param_groups:
        for position, parameter in enumerate(group["params"]):
            if parameter not in seen:
                index = len(seen)
                seen.add(parameter)
                name = group["param_names"][position] if "param_names" in group else f"parameter {index}"
                name = f"{name} (parameter {index})" if name in slots else name
                slots[name] = Slot(index, name, parameter, group, optimizer.state)
    return list(slots.values())


def home(parameter: Tensor, dtype: torch.dtype) -> torch.device:
    """Where state of this dtype lives."""
    return float64_device(parameter.device) if dtype == torch.float64 != parameter.dtype else parameter.device


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Tensor) -> Tensor:
    """This rank's entries, as a plain dense tensor that shares their memory. The engine sees no others."""
    tensor = tensor.detach()
    return tensor.to_local() if is_sharded(tensor) else tensor.to_dense()  # type: ignore[attr-defined]
