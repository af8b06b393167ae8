"""The values that each hyper-parameter may take."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from exgrad.errors import ExgradError

# A reader returns a plain value, which `torch.load(weights_only=True)` accepts, or raises TypeError.
Reader = Callable[[Any], Any]


def _number(accepts: Callable[[float], bool]) -> Reader:
    def read(value: Any) -> float:
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, float | Real):
            raise TypeError
        if not (math.isfinite(value) and accepts(float(value))):
            raise TypeError
        return float(value)

    return read


def _count(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise TypeError
    return int(value)


def _seed(value: Any) -> int:
    if not isinstance(value, Integral):
        raise TypeError
    return int(value)


def _betas(value: Any) -> tuple[float, float]:
    if len(value) != 2:
        raise TypeError
    return _fraction(value[0]), _fraction(value[1])


_fraction = _number(lambda value: 0 <= value < 1)

Rule = tuple[Reader, str]


def one_of(*choices: object) -> Rule:
    def read(value: Any) -> object:
        if value not in choices:
            raise TypeError
        return choices[choices.index(value)]

    return read, " or ".join(map(repr, choices))


def optional(rule: Rule) -> Rule:
    read, expected = rule
    return (lambda value: None if value is None else read(value)), f"None or {expected}"


NON_NEGATIVE: Rule = _number(lambda value: value >= 0), "a finite number, 0 or more"
POSITIVE: Rule = _number(lambda value: value > 0), "a finite number above 0"
FRACTION: Rule = _fraction, "a number from 0 up to, but not including, 1"
BETAS: Rule = _betas, "two numbers from 0 up to, but not including, 1"
COUNT: Rule = _count, "a whole number, 1 or more"
LIMIT = optional(COUNT)
SEED: Rule = _seed, "a whole number"
FLAG = one_of(True, False)
MIXING = one_of("exact", "split")


def read_options(group: dict[str, Any], rules: dict[str, Rule]) -> dict[str, Any]:
    """The group's hyper-parameters as plain values."""
    options = {}
    for name, (read, expected) in rules.items():
        try:
            options[name] = read(group.get(name))
        except TypeError:
            raise ExgradError(
                f"{name} is {group.get(name)!r}, for which the update is not defined. Pass {expected}."
            ) from None
    return options


def require_same(groups: list[dict[str, Any]], names: tuple[str, ...]) -> None:
    for name in names:
        values = [group.get(name) for group in groups]
        if any(value != values[0] for value in values):
            raise ExgradError(
                f"{name} differs between the parameter groups ({values}), but it applies to all parameters "
                "at once. Set it on the optimizer and not in a group."
            )
