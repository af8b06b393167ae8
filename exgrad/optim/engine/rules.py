"""The values that each hyper-parameter may take. Groups are checked as they are added, and again before each use."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from exgrad.errors import ExgradError
from exgrad.optim.engine.slots import is_sharded


class Rule(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]
    plain: Callable[[Any], Any]  # makes a value that `torch.load(weights_only=True)` accepts
    is_shared: bool = False  # it acts on all parameters at once, so all groups must agree


Rules = Mapping[str, Rule]


def _number(expected: str, within: Callable[[float], bool]) -> Rule:
    def accepts(value: Any) -> bool:
        value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        return isinstance(value, Real) and not isinstance(value, bool) and within(float(value))

    return Rule(expected, accepts, float)


def one_of(*choices: object) -> Rule:
    expected = " or ".join(map(repr, choices))
    return Rule(expected, choices.__contains__, lambda value: choices[choices.index(value)])


def optional(rule: Rule) -> Rule:
    return Rule(
        f"None or {rule.expected}",
        lambda value: value is None or rule.accepts(value),
        lambda value: None if value is None else rule.plain(value),
    )


def shared(rule: Rule) -> Rule:
    return rule._replace(is_shared=True)


NON_NEGATIVE = _number("a finite number, 0 or more", lambda value: 0 <= value < math.inf)
POSITIVE = _number("a finite number above 0", lambda value: 0 < value < math.inf)
FRACTION = _number("a number from 0 up to, but not including, 1", lambda value: 0 <= value < 1)
BETAS = Rule(
    "two numbers from 0 up to, but not including, 1",
    lambda value: hasattr(value, "__len__") and len(value) == 2 and all(map(FRACTION.accepts, value)),
    lambda value: tuple(map(float, value)),
)
SEED = Rule("a whole number", lambda value: isinstance(value, Integral), int)
COUNT = Rule("a whole number, 1 or more", lambda value: SEED.accepts(value) and POSITIVE.accepts(value), int)
LIMIT = shared(optional(COUNT))
FLAG = shared(one_of(True, False))


def read_options(group: Mapping[str, Any], rules: Rules) -> dict[str, Any]:
    """The group's hyper-parameters as plain values."""
    for name, rule in rules.items():
        if not rule.accepts(group.get(name)):
            raise ExgradError(
                f"{name} is {group.get(name)!r}, for which the update is not defined. Pass {rule.expected}."
            )
    return {name: rule.plain(group.get(name)) for name, rule in rules.items()}


def initialize(optimizer: Optimizer, params: ParamsT, rules: Rules, defaults: dict[str, Any]) -> None:
    defaults |= read_options(defaults, rules)
    try:
        Optimizer.__init__(optimizer, params, defaults)
    except ExgradError:
        raise
    except (TypeError, ValueError) as error:
        raise ExgradError(f"params cannot be optimized: {error}. Pass model.parameters().") from error


def add_group(optimizer: Optimizer, group: dict[str, Any], rules: Rules, check: Callable[[], None]) -> None:
    Optimizer.add_param_group(optimizer, group)
    try:
        check()
    except ExgradError:
        optimizer.param_groups.pop()
        raise
    group.update(read_options(group, rules))


def check_groups(optimizer: Optimizer, rules: Rules, takes_shards: bool = False) -> None:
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
