"""The edge of stability: the top eigenvalue of a step's Hessian, and the most that the optimizer can bear.

Steps θ −= R·g on a quadratic are stable if λmax(R·H) ≤ 2. Here R = rate · D⁻¹, where D is the optimizer's diagonal, and
the rate is lr times a known factor for momentum.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from exgrad.errors import ExgradError, warn
from exgrad.sharpness.flat import FlatWeights
from exgrad.sharpness.monitor.hessian import LastingProducts, passing_product
from exgrad.sharpness.preconditioner import Options, preconditioner
from exgrad.solvers.lanczos import Limits, largest_eigenpairs
from exgrad.solvers.operators import Operators

# This bounds the residual. The eigenvalue's error is about its square, over the relative gap to the next.
_LIMITS = Limits(rtol=0.02, max_steps=100)


class BatchHessian:
    """Σ H_i of this rank's examples of one batch, and the optimizer as it stood then."""

    def __init__(
        self,
        losses: Tensor,
        weights: FlatWeights,
        lasting: LastingProducts | None,
        optimizer: Optimizer | None,
    ) -> None:
        make_product = passing_product if lasting is None else lasting.of
        self.weights, self.examples = weights, len(losses)
        self.product = make_product(losses, weights.parameters) if len(losses) else None
        self.step_size = None if optimizer is None else StepSize(optimizer, weights)


class StepSize:
    """D^−½ as a flat ``scale``, and the rates. Either is None where it is not known."""

    def __init__(self, optimizer: Optimizer, weights: FlatWeights) -> None:
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):  # Accelerate's wrapper
            optimizer = optimizer.optimizer  # type: ignore[attr-defined]
        self.scale = self._gain = None
        with suppress(ExgradError):
            self.scale = preconditioner(optimizer, weights)
            known = [kind.__name__ for kind in type(optimizer).__mro__ if kind.__name__ in _GAINS]
            self._gain = _GAINS[known[0]] if known else None
        if self._gain is None:
            unknown = "preconditioned_sharpness, " if self.scale is None else ""
            warn(
                f"{unknown}stability_ratio and stability_bound are NaN, since none is known for "
                f"{type(optimizer).__name__}. They are for {', '.join(_GAINS)} and their subclasses, if these hold "
                "the model's own parameters.",
                UserWarning,
            )
        options = {
            p: group | {"lr": float(group["lr"]), "step": float(optimizer.state.get(p, {}).get("step", 0))}
            for group in (optimizer.param_groups if self._gain else ())
            for p in group["params"]
        }
        self._options = {name: options.get(p) for name, p in weights.parameters.items()}

    def rates(self, batch_size: int) -> dict[str, float] | None:
        """For each parameter."""
        if (gain := self._gain) is None:
            return None
        return {
            name: own["lr"] * gain(own, batch_size) if own else 0.0 for name, own in self._options.items()
        }


def edge_readings(batches: list[BatchHessian], starts: dict[str, Any]) -> dict[str, float]:
    """Of the mean Hessian of all ranks' examples. ``starts`` keeps the last eigenvectors."""
    weights, step = batches[-1].weights, batches[-1].step_size
    products = [batch.product for batch in batches if batch.product]
    if not (count := sum(weights.ranks.gather_objects(sum(batch.examples for batch in batches)))):
        return {}

    def top(key: str, scale: Tensor | float) -> float:
        def multiply(vectors: Tensor) -> Tensor:
            vector, total = weights.unflatten(scale * vectors[0]), weights.zeros()
            for product in products:
                weights.add_(total, product(vector))
            weights.ranks.sum_([total])
            return (total * scale / count)[None]

        value, vector = _top_eigenpair(multiply, weights, starts.get(key))
        if math.isfinite(value):
            starts[key] = vector
        return value

    sharpness = top("sharpness", 1.0)
    if step is None:
        return {"sharpness": sharpness}
    preconditioned = bound = ratio = math.nan
    if step.scale is not None and math.isfinite(sharpness):
        preconditioned = sharpness if (step.scale == 1).all() else top("preconditioned", step.scale)
        if (rates := step.rates(count)) is not None:
            roots = weights.spread(rates).sqrt() * step.scale  # R^½
            # If H has no negative curvature and v is its top eigenvector, λmax(R·H) ≥ λ·vᵀRv.
            bound = float(2 / (roots * starts["sharpness"]).square().sum())
            rate, *others = set(rates.values())
            ratio = float(top("by rate", roots) if others else preconditioned * rate) / 2
    return {
        "sharpness": sharpness,
        "stability_bound": bound,
        "preconditioned_sharpness": preconditioned,
        "stability_ratio": ratio,
    }


def _top_eigenpair(
    multiply: Callable[[Tensor], Tensor], weights: FlatWeights, start: Tensor | None
) -> tuple[float, Tensor]:
    if start is not None:
        start = start.to(weights.device, weights.dtype)[None, None] if len(start) == weights.size else None

    def solve(matvec: Callable[[Tensor], Tensor]) -> tuple[float, Tensor]:
        operator = Operators(matvec, 1, weights.size, weights.dtype, weights.device)
        values, vectors = largest_eigenpairs(operator, 1, _LIMITS, start)
        return float(values), vectors[0, 0].cpu()

    value, vector = weights.iterate(multiply, solve)
    return value, vector.to(weights.device)


def _sgd(group: Options, batch_size: int) -> float:
    momentum: float = group["momentum"]
    gain: float = 1 + 2 * momentum if group["nesterov"] else 1 - group["dampening"] if momentum else 1
    return gain / (1 + momentum)


def _averaged(group: Options, batch_size: int) -> float:
    return float((1 - group["betas"][0]) / (1 + group["betas"][0]))


# The rate over lr. By name, as research modules do not import each other.
_GAINS: dict[str, Callable[[Options, int], float]] = {
    "SGD": _sgd,
    **dict.fromkeys(["Adam", "AdamW", "Adamax", "ExactAdam"], _averaged),
    "RMSprop": lambda group, _: 1 / (1 + group["momentum"]),
    "Adagrad": lambda group, _: 1 / (1 + group["step"] * group["lr_decay"]),
    "ExactAdaGrad": lambda group, size: size if group["per_example"] else 1,  # it follows the examples' sum
}
