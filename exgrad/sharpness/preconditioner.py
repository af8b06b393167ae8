"""What an optimizer does to the curvature: it steps by θ −= lr · D⁻¹ · g, for a diagonal D, and with momentum."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from exgrad.checks import describe
from exgrad.errors import ExgradError
from exgrad.sharpness.flat import FlatWeights

Options: TypeAlias = dict[str, Any]
Inverse: TypeAlias = Callable[[Options], Tensor | float]  # D⁻¹, from a parameter's options and state


def preconditioner(optimizer: Optimizer, weights: FlatWeights) -> Tensor | None:
    """D^−½ as a flat vector, with zeros for the entries that the optimizer has not yet moved.

    None before an adaptive method's first step, and an error for a method that has no such diagonal.
    """
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # Accelerate's wrapper
        optimizer = optimizer.optimizer  # type: ignore[attr-defined]
    inverse = _inverse_of(optimizer)
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    if not any(parameter in groups for parameter in weights.parameters.values()):
        raise ExgradError(
            "The optimizer holds none of the measured parameters, so it belongs to another model or a copy. "
            "Pass the optimizer that trains this one."
        )
    scale = weights.zeros()
    for name, part in weights.views(scale).items():
        parameter = weights.parameters[name]
        state = optimizer.state.get(parameter, {})
        if parameter in groups and (inverse is _INVERSES["SGD"] or float(state.get("step", bool(state)))):
            state = {key: torch.as_tensor(value).to(scale) for key, value in state.items() if key in _KEYS}
            part.add_(inverse(groups[parameter] | state))
    return scale.sqrt_() if scale.any() else None


def _inverse_of(optimizer: Optimizer) -> Inverse:
    # By name, as research modules do not import each other. Other libraries use the same names for other states.
    for kind in type(optimizer).__mro__:
        if kind.__module__.startswith(("torch.optim.", "exgrad.")) and kind.__name__ in _INVERSES:
            return _INVERSES[kind.__name__]
    raise ExgradError(
        f"optimizer is {describe(optimizer)}, whose step is not known to divide the gradient by a diagonal. "
        f"Pass one of {', '.join(_INVERSES)} or a subclass, or leave out optimizer= for the plain sharpness."
    )


def _inverse_root(squares: Tensor, eps: float | Tensor) -> Tensor:
    """An entry that has had no gradient yet, such as a new token's, gets its first step from that gradient alone."""
    return (squares.sqrt() + eps).reciprocal().where(squares > 0, 0)


def _correction(own: Options) -> float:
    return float(1 - float(own["betas"][1]) ** float(own["step"]))


def _adam(own: Options) -> Tensor:
    squares = own["max_exp_avg_sq" if "max_exp_avg_sq" in own else "exp_avg_sq"]
    return _inverse_root(squares / _correction(own), own["eps"])


def _adam_with_early_eps(own: Options) -> Tensor:
    return _inverse_root(own["exp_avg_sq"], own["eps"]) * float(_correction(own) ** 0.5)


def _radam(own: Options) -> Tensor | float:
    """It takes plain steps until the average of squares rests on enough gradients."""
    beta, correction = float(own["betas"][1]), _correction(own)
    length = 2 / (1 - beta) - 1 - 2 * float(own["step"]) * (1 - correction) / correction
    return _adam_with_early_eps(own) if length > 5 else 1.0


_KEYS = {"step", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "square_avg", "grad_avg", "acc_delta", "sum"}
_INVERSES: dict[str, Inverse] = {
    **dict.fromkeys(["SGD", "ASGD"], lambda own: 1.0),
    **dict.fromkeys(["Adam", "AdamW", "NAdam", "ExactAdam"], _adam),
    **dict.fromkeys(["Adagrad", "ExactAdaGrad"], lambda own: _inverse_root(own["sum"], own["eps"])),
    "SparseAdam": _adam_with_early_eps,
    "RAdam": _radam,
    "Adamax": lambda own: own["exp_inf"].reciprocal().where(own["exp_inf"] > 2 * own["eps"], 0),
    "RMSprop": lambda own: _inverse_root(own["square_avg"] - own.get("grad_avg", 0) ** 2, own["eps"]),
    "Adadelta": lambda own: ((own["acc_delta"] + own["eps"]) / (own["square_avg"] + own["eps"])).sqrt(),
}
