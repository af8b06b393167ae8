"""The largest rise of the loss within a ball of weights, the measure that SAM minimises."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from exgrad import gradients
from exgrad.checks import require_size
from exgrad.data import Batch, Data, Group, Loss
from exgrad.errors import ConvergenceWarning, ExgradError
from exgrad.sharpness.landscape import Landscape, Layers, finite
from exgrad.solvers import MAX_STEPS, Limits

# The loss and its gradient at a point of the unit ball.
Objective = Callable[[Tensor], tuple[float, Tensor]]

_HISTORY = 10


def worst_case_rise(
    model: nn.Module,
    data: Data,
    *,
    radius: float,
    adaptive: bool = False,
    per_example: bool = False,
    one_step: bool = False,
    layers: Layers = None,
    loss: Loss | None = None,
    rtol: float | None = None,
    max_steps: int = MAX_STEPS,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = False,
    group: Group = None,
) -> float | Tensor:
    """max L(θ + ε) − L(θ) over ‖ε‖ ≤ ``radius``, for the mean loss L.

    ``adaptive`` bounds ‖ε / θ‖ instead, so that rescaling a layer changes nothing. ``per_example`` gives each
    example its own ε, and returns a float64 tensor in the data's order. The maximum is a local one, climbed
    from the gradient's direction and then from the far side of the ball. ``one_step`` stops at SAM's own
    ε = radius · g / ‖g‖, which is cheap but sees no curvature where g is zero.

    At the minimum of (3w)², a step of 0.1 costs 0.09:

    >>> model, data = nn.Linear(1, 1, bias=False), (torch.tensor([[3.0]]), torch.zeros(1, 1))
    >>> _ = nn.init.zeros_(model.weight)
    >>> round(worst_case_rise(model, data, radius=0.1, loss=nn.MSELoss(reduction="none")), 4)
    0.09
    """
    radius = require_size(radius, "radius", zero=True)
    limits = Limits(rtol, max_steps=max_steps, max_bytes=0, seed=seed)
    chunk_size, passes = (1, 1) if per_example else (chunk_size, None)
    with Landscape(
        model,
        data,
        loss,
        chunk_size,
        seed,
        progress,
        group,
        layers=layers,
        passes=passes,
        ordered=per_example,
    ) as landscape:
        axes = radius * (landscape.flatten(landscape.parameters).abs() if adaptive else landscape.zeros() + 1)
        search = _Search(landscape, axes, limits, one_step)
        rise, converged = search.each_example() if per_example else search.whole_data()
    if not converged:
        warnings.warn(
            f"The loss was still rising after {limits.max_steps} steps, so the result is only a lower bound. "
            "Raise max_steps, or loosen rtol.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return rise


@dataclass(frozen=True)
class _Search:
    """A search over the weight changes ``axes * point``, for points of the unit ball."""

    landscape: Landscape
    axes: Tensor
    limits: Limits
    one_step: bool

    def whole_data(self) -> tuple[float, bool]:
        landscape = self.landscape

        def objective(point: Tensor) -> tuple[float, Tensor]:
            total, gradient = self._sum_at(landscape.batches(), point)
            mean = sum(landscape.ranks.gather_objects(total)) / landscape.runner.size
            return mean, landscape.mean_over_examples(gradient, "The gradient")

        return landscape.iterate(objective, self._maximise)

    def each_example(self) -> tuple[Tensor, bool]:
        def search(example: Batch) -> tuple[Tensor, Tensor]:
            rise, settled = self._maximise(partial(self._sum_at, [example]))
            self.landscape.advance()
            return torch.tensor([rise], dtype=torch.float64, device="cpu"), torch.tensor([settled])

        rises, settled = self.landscape.runner.collect(search)
        return rises, bool(settled.all())

    def _sum_at(self, batches: Iterable[Batch], point: Tensor) -> tuple[float, Tensor]:
        landscape = self.landscape
        total, gradient = 0.0, landscape.zeros()
        with landscape.moved(self.axes * point):
            for batch in batches:
                losses = landscape.losses(batch)
                total += float(losses.detach().cpu().double().sum())
                gradient += landscape.flatten(gradients(losses, landscape.parameters).sum())
        if not math.isfinite(total):
            raise ExgradError(
                f"The loss is {total} for some weights within the radius, so it has no finite maximum there. "
                "Pass a smaller radius."
            )
        return total, self.axes * finite(gradient, "The gradient")

    def _maximise(self, objective: Objective) -> tuple[float, bool]:
        base, gradient = objective(self.landscape.zeros())
        if self.one_step:
            return objective(_unit(gradient))[0] - base, True
        random = _unit(self.landscape.signs(torch.Generator().manual_seed(self.limits.seed)))
        near = _Climb(objective, base, _unit(gradient) if gradient.any() else random)
        near_settled = near.run(self.limits.rtol_for(self.landscape.precision), self.limits.max_steps)
        # Where curvature dominates there is a second peak opposite. The random part breaks any symmetry.
        far = _Climb(objective, base, 0.7 * _unit(0.3 * random - _unit(near.summit)))
        far_settled = far.run(self.limits.rtol_for(self.landscape.precision), self.limits.max_steps)
        return max(near.rise, far.rise, 0.0), near_settled and far_settled


class _Climb:
    """L-BFGS on z, which needs no constraint because 2z / (1 + ‖z‖²) maps all of space onto the unit ball."""

    def __init__(self, objective: Objective, base: float, start: Tensor) -> None:
        self.objective, self.base, self.position = objective, base, start.clone()
        self.rise, self.summit = -math.inf, start
        self.scale, self.steps = 0.0, 0

    def run(self, rtol: float, max_steps: int) -> bool:
        """Climb until a step gains under rtol / 100 of the rise, and say whether that happened in time."""
        optimizer = torch.optim.LBFGS(
            [self.position],
            max_iter=max_steps,
            max_eval=max_steps,
            tolerance_grad=0,
            tolerance_change=rtol / 100,
            history_size=_HISTORY,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(self._evaluate)
        return self.steps < max_steps

    def _evaluate(self) -> float:
        z = self.position
        shrink = 2 / (1 + z.square().sum())
        point = shrink * z
        value, gradient = self.objective(point)
        self.steps += 1
        if value - self.base > self.rise:
            self.rise, self.summit = value - self.base, point
        # Dividing by the first slope makes the optimizer's absolute tolerances relative.
        self.scale = self.scale or max(float((gradient * _unit(gradient)).sum()), abs(self.rise)) or 1.0
        gradient = gradient / self.scale
        z.grad = (gradient * point).sum() * point - shrink * gradient
        return (self.base - value) / self.scale


def _unit(vector: Tensor) -> Tensor:
    """``vector`` at length 1, unless it is zero. Its squares may underflow."""
    if not vector.any():
        return vector
    vector = vector / vector.abs().max()
    return vector / vector.square().sum().sqrt()
