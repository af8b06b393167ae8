"""The largest rise of the loss within a ball of weights, the measure that SAM minimises."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from exgrad import gradients
from exgrad.checks import require_size
from exgrad.data import Batch, Data, Group, Loss
from exgrad.data.layers import Layers
from exgrad.errors import ConvergenceWarning, ExgradError, warn
from exgrad.sharpness.landscape import Landscape, finite
from exgrad.solvers.lanczos import MAX_STEPS, Limits

# The loss and its gradient at a point of the unit ball.
Objective = Callable[[Tensor], tuple[float, Tensor]]
_LBFGS = partial(torch.optim.LBFGS, tolerance_grad=0, history_size=10, line_search_fn="strong_wolfe")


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
    chunk_size = 1 if per_example else chunk_size
    landscape = Landscape(model, data, loss, chunk_size, seed, group, layers, ordered=per_example)
    axes = radius * (landscape.flatten(landscape.parameters).abs() if adaptive else landscape.zeros() + 1)
    maximise = partial(_maximise, landscape, limits, one_step)

    def on_all_data(point: Tensor) -> tuple[float, Tensor]:
        total, gradient = _sum_at(landscape, axes, landscape.batches(), point)
        mean = sum(landscape.ranks.gather_objects(total)) / landscape.runner.size
        return mean, landscape.mean_over_examples(gradient, "The gradient")

    def search_alone(example: Batch) -> tuple[Tensor, Tensor]:
        rise, settled = maximise(partial(_sum_at, landscape, axes, [example]))
        landscape.advance()
        return torch.tensor([rise], dtype=torch.float64, device="cpu"), torch.tensor([settled])

    with landscape.measuring(progress, one_pass=per_example):
        landscape.check_gradients_repeat()
        if per_example:
            rises, settled = landscape.runner.collect(search_alone)
            converged = bool(settled.all())
        else:
            rise, converged = landscape.iterate(on_all_data, maximise)
    if not converged:
        warn(
            f"The loss was still rising after {limits.max_steps} steps, so the result is only a lower bound. "
            "Raise max_steps, or loosen rtol.",
            ConvergenceWarning,
        )
    return rises if per_example else rise


def _sum_at(
    landscape: Landscape, axes: Tensor, batches: Iterable[Batch], point: Tensor
) -> tuple[float, Tensor]:
    """The losses' sum at the weights plus ``axes * point``, and its gradient by the point."""
    total, gradient = 0.0, landscape.zeros()
    with landscape.moved(axes * point):
        for batch in batches:
            losses = landscape.losses(batch)
            total += float(losses.detach().cpu().double().sum())
            landscape.add_(gradient, gradients(losses, landscape.parameters).sum())
    if not math.isfinite(total):
        raise ExgradError(
            f"The loss is {total} for some weights within the radius, so it has no finite maximum there. "
            "Pass a smaller radius."
        )
    return total, axes * finite(gradient, "The gradient")


def _maximise(
    landscape: Landscape, limits: Limits, one_step: bool, objective: Objective
) -> tuple[float, bool]:
    base, gradient = objective(landscape.zeros())
    if one_step:
        return objective(_unit(gradient))[0] - base, True
    climb = partial(_climb, objective, base, limits.rtol_for(landscape.precision), limits.max_steps)
    random = _unit(landscape.signs(torch.Generator().manual_seed(landscape.seed)))
    near, summit, near_settled = climb(_unit(gradient) if gradient.any() else random)
    # Where curvature dominates there is a second peak opposite. The random part breaks any symmetry.
    far, _, far_settled = climb(0.7 * _unit(0.3 * random - _unit(summit)))
    return max(near, far, 0.0), near_settled and far_settled


def _climb(
    objective: Objective, base: float, rtol: float, most: int, start: Tensor
) -> tuple[float, Tensor, bool]:
    """The best rise and its point, and whether a step gained under rtol / 100 of it within ``most`` steps.

    It is L-BFGS on z, which needs no constraint because 2z / (1 + ‖z‖²) maps all of space onto the unit ball.
    """
    z, rise, summit = start.clone(), -math.inf, start
    scale, steps = 0.0, 0

    def evaluate() -> float:
        nonlocal rise, summit, scale, steps
        shrink = 2 / (1 + z.square().sum())
        point = shrink * z
        value, gradient = objective(point)
        steps += 1
        if value - base > rise:
            rise, summit = value - base, point
        # Dividing by the first slope makes the optimizer's absolute tolerances relative.
        scale = scale or max(float((gradient * _unit(gradient)).sum()), abs(rise)) or 1.0
        gradient = gradient / scale
        z.grad = (gradient * point).sum() * point - shrink * gradient
        return (base - value) / scale

    _LBFGS([z], max_iter=most, max_eval=most, tolerance_change=rtol / 100).step(evaluate)
    return rise, summit, steps < most


def _unit(vector: Tensor) -> Tensor:
    """``vector`` at length 1, unless it is zero. Its squares may underflow."""
    if not vector.any():
        return vector
    vector = vector / vector.abs().max()
    return vector / vector.square().sum().sqrt()
