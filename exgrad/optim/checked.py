"""What every optimizer here shares: checked hyper-parameters, ranks, and state that can be stored."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from exgrad.data import Group, Ranks, require_same_weights
from exgrad.errors import ExgradError
from exgrad.optim import checkpoint
from exgrad.optim.batch import Tree, wide
from exgrad.optim.options import Rule, read_options, require_same


@dataclass
class Slot:
    """A parameter, with its position in the optimizer and its group's hyper-parameters."""

    index: int
    name: str
    parameter: Tensor
    options: dict[str, Any]

    @property
    def grad(self) -> Tensor:
        assert self.parameter.grad is not None
        return self.parameter.grad.to(wide(self.parameter.dtype))

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """For the parameter's state, and by default of its shape."""
        dtype = dtype or wide(self.parameter.dtype)
        return (
            self.parameter.new_zeros(shape, dtype=dtype)
            if shape
            else torch.zeros_like(self.parameter, dtype=dtype)
        )


class CheckedOptimizer(Optimizer):
    _rules: ClassVar[dict[str, Rule]] = {}
    _same_in_all_groups: ClassVar[tuple[str, ...]] = ()
    # Hyper-parameters that older stored states lack, with the value that they meant.
    _added_options: ClassVar[dict[str, Any]] = {}

    # Class-level values, because a copy of a torch optimizer keeps only its state and groups.
    _group: Group = None
    _weights_compared = False

    def __init__(self, params: ParamsT, group: Group, **defaults: Any) -> None:
        _choose_ranks(group)
        self._group = group
        defaults = read_options(defaults, self._rules) | checkpoint.signature(self)
        try:
            super().__init__(params, defaults)
        except ExgradError:
            raise
        except (TypeError, ValueError) as error:
            raise ExgradError(f"params cannot be optimized: {error}. Pass model.parameters().") from error

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._check_groups()
        except ExgradError:
            self.param_groups.pop()
            raise
        param_group.update(read_options(param_group, self._rules))

    def state_dict(self) -> dict[str, Any]:
        # As hooks, our parts come before the user's when saving, and between them when loading.
        with self.register_state_dict_post_hook(checkpoint.stamp, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        verified: dict[str, Any] = {}

        def verify(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            verified.update(checkpoint.verified(saved, self, self._rules, self._added_options))
            return verified

        def restore(_: Optimizer) -> None:
            checkpoint.restore_precision(verified, self, self._is_float64)

        checkpoint.require_dict(state_dict, self)
        with (
            self.register_load_state_dict_pre_hook(verify),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _is_float64(self, key: str) -> bool:
        """Whether this part of the state is kept in float64, whatever the parameter's precision."""
        return False

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        """State with the keys and shapes that steps would leave, and the effect of none."""
        raise NotImplementedError

    def _start_blank_if_asked(self) -> bool:
        """torch.distributed.checkpoint asks for state to load into by a step with lr=0 on gradients of zero."""
        slots = [slot for slot in self._slots() if slot.parameter.requires_grad]
        if self.state or any(
            s.options["lr"] or s.parameter.grad is None or s.parameter.grad.any() for s in slots
        ):
            return False
        self.state.update({slot.parameter: self._blank_state(slot) for slot in slots})
        return bool(slots)

    def _compare_weights(self, parameters: Tree, ranks: Ranks) -> None:
        if not self._weights_compared:
            require_same_weights(parameters, ranks)
            self._weights_compared = True

    def __getstate__(self) -> dict[str, Any]:
        # A process group cannot be copied; True and False can.
        return super().__getstate__() | {"_group": self._group if isinstance(self._group, bool) else None}

    def _option(self, name: str) -> Any:
        return self.param_groups[0][name]

    def _ranks(self) -> Ranks:
        return _choose_ranks(self._group)

    def _buffer(self, slot: Slot, name: str, like: Tensor | None = None) -> Tensor:
        """A tensor of the parameter's state, which starts at zero."""
        state: dict[str, Tensor] = self.state[slot.parameter]
        if name not in state:
            state[name] = torch.zeros_like(slot.grad if like is None else like)
        return state[name]

    def _count_step(self, slot: Slot) -> int:
        state: dict[str, int] = self.state[slot.parameter]
        state["step"] = state.get("step", 0) + 1
        return state["step"]

    def _shared_state(self) -> dict[str, Any]:
        """State that belongs to no one parameter is kept with the first, as torch's LBFGS does."""
        state: dict[str, Any] = self.state[self._slots()[0].parameter]
        return state

    def _peek_shared_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.state.get(self._slots()[0].parameter, {})
        return state

    def _slots(self) -> list[Slot]:
        slots: dict[str, Slot] = {}
        seen: set[Tensor] = set()
        for group in self.param_groups:
            for position, parameter in enumerate(group["params"]):
                if parameter not in seen:
                    index = len(seen)
                    seen.add(parameter)
                    name = group["param_names"][position] if "param_names" in group else f"parameter {index}"
                    name = f"{name} (parameter {index})" if name in slots else name
                    slots[name] = Slot(index, name, parameter, group)
        return list(slots.values())

    def _check_groups(self) -> None:
        for group in self.param_groups:
            read_options(group, self._rules)
        require_same(self.param_groups, self._same_in_all_groups)


def _choose_ranks(group: Group) -> Ranks:
    if group is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise ExgradError(
            f"This job has {dist.get_world_size()} ranks, but the optimizer was given no group=. Its "
            "gradients do not go through DistributedDataParallel's averaging, so each replica would "
            "follow its own examples. Pass group=torch.distributed.group.WORLD to train one model together, "
            "or group=False to keep this rank on its own."
        )
    return Ranks(group)
