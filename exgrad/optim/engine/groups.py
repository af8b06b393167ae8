"""Parameter groups that are checked as they are added, and again before each use."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.optim.optimizer import Optimizer, ParamsT

from exgrad.errors import ExgradError
from exgrad.optim.engine.checkpoint import signature
from exgrad.optim.engine.options import Rule, read_options
from exgrad.optim.engine.trees import is_sharded


def initialize(optimizer: Optimizer, params: ParamsT, rules: Mapping[str, Rule], **defaults: Any) -> None:
    try:
        Optimizer.__init__(optimizer, params, defaults | read_options(defaults, rules) | signature(optimizer))
    except ExgradError:
        raise
    except (TypeError, ValueError) as error:
        raise ExgradError(f"params cannot be optimized: {error}. Pass model.parameters().") from error


def add(
    optimizer: Optimizer, group: dict[str, Any], rules: Mapping[str, Rule], check: Callable[[], None]
) -> None:
    Optimizer.add_param_group(optimizer, group)
    try:
        check()
    except ExgradError:
        optimizer.param_groups.pop()
        raise
    group.update(read_options(group, rules))


def check(optimizer: Optimizer, rules: Mapping[str, Rule], takes_shards: bool = False) -> None:
    groups = [read_options(group, rules) for group in optimizer.param_groups]
    for name, rule in rules.items():
        if rule.is_shared and any(group[name] != groups[0][name] for group in groups):
            raise ExgradError(
                f"{name} differs between the parameter groups ({[group[name] for group in groups]}), but it applies "
                "to all parameters at once. Set it on the optimizer and not in a group."
            )
    if not takes_shards and any(is_sharded(p) for group in optimizer.param_groups for p in group["params"]):
        raise ExgradError(
            f"The parameters are DTensors, sharded as by FSDP2, but {type(optimizer).__name__} needs whole gradients "
            "on each rank. Use ExactAdam or ExactAdaGrad, or whole parameters under DistributedDataParallel."
        )
