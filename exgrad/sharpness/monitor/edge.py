"""The edge of stability: a batch's top Hessian eigenvalue, and the most that the optimizer can bear."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from exgrad import hessians
from exgrad.errors import warn
from exgrad.sharpness.flat import FlatWeights
from exgrad.solvers import Limits, Operators, largest_eigenpairs

# This bounds the residual. The eigenvalue's error is about its square, over the relative gap to the next.
_LIMITS = Limits(rtol=0.02, max_steps=100)


def top_eigenpair(
    losses: Tensor, count: int, weights: FlatWeights, start: Tensor | None
) -> tuple[float, Tensor]:
    """Of the mean Hessian of the ``count`` losses that all ranks hold. ``start`` is the last vector."""
    mean = hessians(losses, weights.parameters).mean() if len(losses) else None
    if start is not None:
        start = start.to(weights.device, weights.dtype)[None, None] if len(start) == weights.size else None

    def multiply(vectors: Tensor) -> Tensor:
        product = weights.zeros() if mean is None else weights.flat(mean.matvec(weights.tree(vectors[0])))
        weights.ranks.sum_([product.mul_(len(losses) / count)])
        return product[None]

    def solve(matvec: Callable[[Tensor], Tensor]) -> tuple[float, Tensor]:
        operator = Operators(matvec, 1, weights.size, weights.dtype, weights.device)
        values, vectors = largest_eigenpairs(operator, 1, _LIMITS, start)
        return float(values), vectors[0, 0].cpu()

    value, vector = weights.iterate(multiply, solve)
    return value, vector.to(weights.device)


def stability_bound(optimizer: Optimizer, direction: Mapping[Tensor, Tensor], batch_size: int) -> float:
    """The curvature along a unit ``direction`` v past which the optimizer's steps on a quadratic grow.

    Steps θ −= D·g are stable if λmax(D·H) ≤ 2, and momentum changes the 2 by a known factor, which is put into D. If
    H has no negative curvature and v is its top eigenvector, λmax(D·H) ≥ λ·vᵀDv. So λ must stay below 2 / vᵀDv.
    """
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # Accelerate's wrapper
        optimizer = optimizer.optimizer  # type: ignore[attr-defined]
    rates = next((_RATES[kind.__name__] for kind in type(optimizer).__mro__ if kind.__name__ in _RATES), None)
    if rates is None:
        warn(
            f"stability_bound is NaN, since none is known for {type(optimizer).__name__}. There is one for "
            f"{', '.join(_RATES)} and their subclasses. Leave out optimizer= to get the sharpness alone.",
            UserWarning,
        )
        return math.nan
    shares = []
    for group in optimizer.param_groups:
        for parameter in filter(direction.__contains__, group["params"]):
            if (rate := rates(group, optimizer.state.get(parameter, {}), batch_size)) is not None:
                shares.append((direction[parameter].float().square() * rate).sum().cpu() * float(group["lr"]))
    if not shares:  # before an adaptive method's first step
        return math.nan
    total = float(torch.stack(shares).sum())
    return 2 / total if total else math.inf


Options = dict[str, Any]


def _sgd(group: Options, state: Options, batch_size: int) -> float:
    momentum: float = group["momentum"]
    gain: float = 1 + 2 * momentum if group["nesterov"] else 1 - group["dampening"] if momentum else 1
    return gain / (1 + momentum)


def _adam(group: Options, state: Options, batch_size: int) -> Tensor | None:
    if not (step := float(state.get("step", 0))):
        return None
    first, second = map(float, group["betas"])
    squares = state.get("max_exp_avg_sq", state["exp_avg_sq"]) / (1 - second**step)
    return _inverse_root(squares, group) * ((1 - first) / (1 + first))


def _rmsprop(group: Options, state: Options, batch_size: int) -> Tensor | None:
    if "square_avg" not in state:
        return None
    squares = state["square_avg"] - (state["grad_avg"].square() if group["centered"] else 0)
    return _inverse_root(squares, group) / float(1 + group["momentum"])


def _adagrad(group: Options, state: Options, batch_size: int) -> Tensor | None:
    if not (step := float(state.get("step", 0))):
        return None
    return _inverse_root(state["sum"], group) / float(1 + step * group["lr_decay"])


def _exact_adagrad(group: Options, state: Options, batch_size: int) -> Tensor | None:
    """It follows the sum of the examples' gradients."""
    if "sum" not in state:
        return None
    return _inverse_root(state["sum"], group) * (batch_size if group["per_example"] else 1)


def _inverse_root(squares: Tensor, group: Options) -> Tensor:
    """An entry that has had no gradient yet, such as a new token's, gets its first step from that gradient alone."""
    return (squares.float().sqrt() + float(group["eps"])).reciprocal().where(squares > 0, 0)


# D / lr, entry by entry, or None for a parameter without state. By name, as research modules do not import each other.
_RATES: dict[str, Callable[[Options, Options, int], Tensor | float | None]] = {
    "SGD": _sgd,
    "Adam": _adam,
    "AdamW": _adam,
    "RMSprop": _rmsprop,
    "Adagrad": _adagrad,
    "ExactAdam": _adam,
    "ExactAdaGrad": _exact_adagrad,
}
