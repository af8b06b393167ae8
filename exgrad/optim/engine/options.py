"""The values that each hyper-parameter may take."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import Tensor

from exgrad.errors import ExgradError


class Rule(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]
    plain: Callable[[Any], Any]  # makes a value that `torch.load(weights_only=True)` accepts
    is_shared: bool = False  # it acts on all parameters at once, so all groups must agree
    former: Any = None  # what stored states meant that are older than the hyper-parameter


def _number(expected: str, within: Callable[[float], bool]) -> Rule:
    def accepts(value: Any) -> bool:
        value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        return isinstance(value, Real) and not isinstance(value, bool) and within(float(value))

    return Rule(expected, accepts, float)


def one_of(*choices: object) -> Rule:
    return Rule(
        " or ".join(map(repr, choices)), choices.__contains__, lambda value: choices[choices.index(value)]
    )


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
LIMIT = optional(COUNT)
FLAG = one_of(True, False)


def read_options(group: Mapping[str, Any], rules: Mapping[str, Rule]) -> dict[str, Any]:
    """The group's hyper-parameters as plain values."""
    for name, rule in rules.items():
        if not rule.accepts(group.get(name)):
            raise ExgradError(
                f"{name} is {group.get(name)!r}, for which the update is not defined. Pass {rule.expected}."
            )
    return {name: rule.plain(group.get(name)) for name, rule in rules.items()}
