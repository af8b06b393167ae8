"""What every optimizer here shares: checked hyper-parameters, ranks, and state that can be stored."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from exgrad.data import Group, Ranks, require_same_weights
from exgrad.errors import ExgradError
from exgrad.optim.engine import checkpoint
from exgrad.optim.engine.options import Rule, read_options, require_same
from exgrad.optim.engine.trees import Tree, is_sharded, local, wide


@dataclass
class Slot:
    """A parameter, with its position in the optimizer and its group's hyper-parameters."""

    index: int
    name: str
    parameter: Tensor
    options: dict[str, Any]
    _states: dict[Tensor, Any]

    @property
    def state(self) -> dict[str, Any]:
        """What lasts from step to step, and is saved by `state_dict`."""
        state: dict[str, Any] = self._states[self.parameter]
        return state

    @property
    def grad(self) -> Tensor:
        assert self.parameter.grad is not None
        return local(self.parameter.grad).to(wide(self.parameter.dtype))

    def peek(self, name: str, default: Any = None) -> Any:
        """A part of the state, without starting one."""
        return self._states.get(self.parameter, {}).get(name, default)

    def buffer(self, name: str, like: Tensor | None = None) -> Tensor:
        """A tensor of the state, which starts as zeros, by default of the parameter's shape."""
        if name not in self.state:
            self.state[name] = self.zeros() if like is None else torch.zeros_like(like)
        return local(self.state[name])

    def count_step(self) -> int:
        """Count a step of this parameter, and return its number, from 1."""
        count: int = self.state.get("step", 0) + 1
        self.state["step"] = count
        return count

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """For the parameter's state, and by default of its shape."""
        dtype = dtype or wide(self.parameter.dtype)
        if not shape:
            return torch.zeros_like(self.parameter, dtype=dtype)
        return torch.zeros(shape, dtype=dtype, device=checkpoint.home(self.parameter, dtype))


class CheckedOptimizer(Optimizer):
    _rules: ClassVar[dict[str, Rule]] = {}
    _same_in_all_groups: ClassVar[tuple[str, ...]] = ()
    # Hyper-parameters that older stored states lack, with the value that they meant.
    _added_options: ClassVar[dict[str, Any]] = {}

    # In the class, because a copy of a torch optimizer keeps only its state and groups.
    _weights_compared = False

    def __init__(self, params: ParamsT, group: Group, **defaults: Any) -> None:
        self._group = group
        defaults |= read_options(defaults, self._rules) | checkpoint.signature(self)
        try:
            super().__init__(params, defaults)
        except ExgradError:
            raise
        except (TypeError, ValueError) as error:
            raise ExgradError(f"params cannot be optimized: {error}. Pass model.parameters().") from error
        self._ranks()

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
            checkpoint.restore_precision(verified, self, self._state_dtype)

        checkpoint.require_dict(state_dict, self)
        with (
            self.register_load_state_dict_pre_hook(verify),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _state_dtype(self, key: str, saved: torch.dtype, parameter: Tensor) -> torch.dtype:
        """The dtype that this part of the state is loaded in."""
        return wide(parameter.dtype)

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        """State with the keys and shapes that steps would leave, and the effect of none."""
        raise NotImplementedError

    def _start_blank_if_asked(self) -> bool:
        """torch.distributed.checkpoint asks for state to load into by a step with lr=0 on gradients of zero."""
        slots = [slot for slot in self._slots() if slot.parameter.requires_grad]
        if self.state or any(s.options["lr"] or s.parameter.grad is None or s.grad.any() for s in slots):
            return False
        if slots:
            self._start_blank(slots)
        return bool(slots)

    def _start_blank(self, slots: list[Slot]) -> None:
        self.state.update({slot.parameter: self._blank_state(slot) for slot in slots})

    def _compare_weights(self, parameters: Tree, ranks: Ranks) -> None:
        if not self._weights_compared:
            require_same_weights(parameters, ranks)
            self._weights_compared = True

    def __getstate__(self) -> dict[str, Any]:
        # A process group cannot be copied; True and False can.
        return super().__getstate__() | {"_group": self._group if isinstance(self._group, bool) else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in (self.defaults, *self.param_groups):
            group.update(self._added_options | group)

    def _option(self, name: str) -> Any:
        return self.param_groups[0][name]

    def _ranks(self) -> Ranks:
        if self._group is not None or not (dist.is_available() and dist.is_initialized()):
            return Ranks(self._group)
        first = self.param_groups[0]["params"][0]
        if is_sharded(first):
            return Ranks(first.device_mesh.get_group() if first.device_mesh.ndim == 1 else True)
        if dist.get_world_size() > 1:
            raise ExgradError(
                f"This job has {dist.get_world_size()} ranks, but the optimizer was given no group=. Its "
                "statistics do not go through DistributedDataParallel's averaging, so each replica would "
                "follow its own examples. Pass group=torch.distributed.group.WORLD to train one model together, "
                "or group=False to keep this rank on its own."
            )
        return Ranks(None)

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
                    slots[name] = Slot(index, name, parameter, group, self.state)
        return list(slots.values())

    def _check_groups(self) -> None:
        for group in self.param_groups:
            read_options(group, self._rules)
        require_same(self.param_groups, self._same_in_all_groups)
        if not self._is_entrywise() and any(is_sharded(p) for g in self.param_groups for p in g["params"]):
            raise ExgradError(
                f"The parameters are DTensors, sharded as by FSDP2, but {type(self).__name__} needs whole gradients "
                "on each rank. Use ExactAdam or ExactAdaGrad, or whole parameters under DistributedDataParallel."
            )

    def _is_entrywise(self) -> bool:
        """Whether the method treats each entry on its own, and so can work on shards."""
        return False
