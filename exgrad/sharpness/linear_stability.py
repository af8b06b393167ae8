"""Whether SGD can stay at a minimum: the linear stability of Wu, Ma and E (2018)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from exgrad.checks import require_count, require_size
from exgrad.data import Data, Group, Loss
from exgrad.data.layers import Layers
from exgrad.errors import ConvergenceWarning, ExgradError, warn
from exgrad.sharpness.landscape import Landscape
from exgrad.sharpness.products import OperatorFactory, solve_on
from exgrad.sharpness.spectrum import widest_spread
from exgrad.solvers.lanczos import MAX_BYTES, MAX_STEPS, Limits, extreme_eigenpairs, largest_eigenpairs

_MAX_RATE_REFINEMENTS = 30


@dataclass(frozen=True, kw_only=True, repr=False)
class Stability:
    """The result of `stability`. Print it for the verdict, with what it does and does not mean.

    >>> data = torch.ones(2, 1), torch.zeros(2, 1)
    >>> result = stability(nn.Linear(1, 1, bias=False), data, lr=1.5, batch_size=1, loss=nn.MSELoss(reduction="none"))
    >>> result.stable, round(result.max_lr, 2)
    (False, 1.0)
    """

    sharpness: float
    non_uniformity: float
    min_eigenvalue: float
    radius: float
    max_lr: float
    lr: float
    batch_size: int
    n_examples: int
    tol: float

    @property
    def stable(self) -> bool:
        """radius ≤ 1 + tol: sufficient for stability, but not necessary."""
        return self.radius <= 1 + self.tol

    @property
    def sharpness_bound(self) -> float:
        """2 / lr."""
        return 2 / self.lr

    @property
    def non_uniformity_bound(self) -> float:
        """√(B(n−1)/(n−B)) / lr, which is infinite for the full batch."""
        noise = _batch_noise(self.n_examples, self.batch_size)
        return 1 / (math.sqrt(noise) * self.lr) if noise else math.inf

    def __repr__(self) -> str:
        def row(name: str, value: float, bound: float, formula: str) -> str:
            verdict = "within" if value <= bound else "exceeds"
            return f"  {name:<15} {value:<11.7g} {verdict} {formula} = {bound:.7g}"

        verdict = "stable" if self.stable else "not certified stable"
        lines = [
            f"SGD with lr={self.lr:g} and batches of {self.batch_size} out of {self.n_examples}: {verdict}",
            row("radius", self.radius, 1 + self.tol, "1 + tol"),
            row("sharpness", self.sharpness, self.sharpness_bound, "2/lr"),
            row("non-uniformity", self.non_uniformity, self.non_uniformity_bound, "sqrt(B(n-1)/(n-B))/lr"),
            f"  min eigenvalue  {self.min_eigenvalue:.7g}",
            f"  max_lr          {self.max_lr:.7g}",
            "The radius test is a sufficient condition only: SGD may stay where it fails.",
            "Any negative eigenvalue lifts the radius above 1 at every rate.",
        ]
        if (1 - self.lr * min(self.min_eigenvalue, 0)) ** 2 > 1 + self.tol:
            lines.append("That alone fails the test here, so go by the paper's two bounds above.")
        return "\n".join(lines)


def stability(
    model: nn.Module,
    data: Data,
    *,
    lr: float,
    batch_size: int,
    layers: Layers = None,
    loss: Loss | None = None,
    tol: float | None = None,
    rtol: float | None = None,
    max_steps: int = MAX_STEPS,
    max_bytes: int = MAX_BYTES,
    chunk_size: int | None = None,
    seed: int = 0,
    progress: bool = False,
    group: Group = None,
) -> Stability:
    """Test whether plain SGD, drawing B = ``batch_size`` of the n examples at each step, can stay here.

    Near a minimum that fits every example, a step multiplies the expected squared distance by at most
    radius = λmax((I − lr·H)² + lr²·(n−B)/(B(n−1))·Σ). Flat directions put that at 1, so ``.stable`` is
    radius ≤ 1 + ``tol`` (by default 1e-6 in float64 and 1e-4 in float32), and ``.max_lr`` is the largest rate
    that passes. The condition is sufficient only, and a negative eigenvalue lifts the radius above 1 at every
    rate. With ``group``, ``batch_size`` counts the examples of all ranks.

    The paper's toy has the losses 0.1(x−1)² and 1.9(x−1)²:

    >>> model = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.ones_(model.weight)
    >>> data = torch.ones(2, 1), torch.tensor([[0.1], [1.9]])
    >>> result = stability(model, data, lr=0.7, batch_size=1, loss=lambda x, scale: scale * (x - 1) ** 2)
    >>> [round(value, 4) for value in (result.sharpness, result.non_uniformity, result.radius, result.max_lr)]
    [2.0, 1.8, 1.7476, 0.5525]
    >>> result.stable
    False
    """
    lr, batch_size = require_size(lr, "lr"), require_count(batch_size, "batch_size")
    limits = Limits(rtol, max_steps=max_steps, max_bytes=max_bytes, seed=seed)
    landscape = Landscape(model, data, loss, chunk_size, seed, group, layers)
    n_examples = landscape.runner.size
    if batch_size > n_examples:
        raise ExgradError(
            f"batch_size is {batch_size}, but batches are drawn without replacement from {n_examples} "
            f"examples. Pass batch_size={n_examples} for full-batch gradient descent."
        )
    noise = _batch_noise(n_examples, batch_size)
    if tol is None:
        tol = 1e-6 if landscape.precision == torch.float64 else 1e-4
    # Below this, rounding would decide the verdict wherever a direction is flat.
    slack = max(require_size(tol, "tol", zero=True), 8 * torch.finfo(landscape.precision).eps)

    def solve(operators: OperatorFactory) -> Stability:
        ends = extreme_eigenpairs(operators(linear=1), limits)
        largest, smallest = ends.values[0].tolist()
        spread, spread_direction = widest_spread(operators, max(largest, -smallest), limits)
        if noise:
            growth, direction = _growth(operators, lr, noise, limits)
            radius = max(1 + growth, 0)
            max_lr = _max_lr(operators, [*ends.vectors[0], spread_direction, direction], noise, slack, limits)
        else:
            radius = max((1 - lr * value) ** 2 for value in (largest, smallest))
            max_lr = min(_rate_limit(value, value**2, slack) for value in (largest, smallest))
        return Stability(
            sharpness=largest,
            non_uniformity=spread,
            min_eigenvalue=smallest,
            radius=radius,
            max_lr=max_lr,
            lr=lr,
            batch_size=batch_size,
            n_examples=n_examples,
            tol=slack,
        )

    return solve_on(landscape, progress, solve)


def _growth(operators: OperatorFactory, lr: float, noise: float, limits: Limits) -> tuple[float, Tensor]:
    """radius − 1 and its direction: the top of −2·lr·H + lr²·(H² + noise·Σ).

    Leaving the identity out keeps the digits of a small growth.
    """
    values, vectors = largest_eigenpairs(operators(linear=-2, squared=lr, spread=lr * noise), 1, limits)
    return lr * float(values), vectors[0, 0]


def _max_lr(
    operators: OperatorFactory, guesses: list[Tensor], noise: float, tol: float, limits: Limits
) -> float:
    """Each direction bounds the rate from above, and the worst one at that rate tightens the bound.

    The radius is convex in the rate, so these bounds fall to the answer as fast as Newton's method.
    """

    def limit_along(direction: Tensor) -> float:
        first = float((operators(linear=1).matvec(direction[None]) * direction).sum())
        second = float((operators(squared=1, spread=noise).matvec(direction[None]) * direction).sum())
        return _rate_limit(first, max(second, first**2), tol)

    rate = min(map(limit_along, guesses))
    for _ in range(_MAX_RATE_REFINEMENTS):
        if math.isinf(rate):
            return rate
        _, direction = _growth(operators, rate, noise, limits)
        previous, rate = rate, min(rate, limit_along(direction))
        if rate >= previous * (1 - limits.rtol_for(direction.dtype)):
            return rate
    warn(
        f"max_lr was still falling after {_MAX_RATE_REFINEMENTS} refinements, so {rate:g} is only an "
        "upper bound: many directions are nearly flat. Raise tol or rtol.",
        ConvergenceWarning,
    )
    return rate


def _rate_limit(first: float, second: float, tol: float) -> float:
    """The positive root of second·lr² − 2·first·lr = tol, in the form that does not cancel."""
    if second == 0:
        return math.inf
    root = math.sqrt(first**2 + second * tol)
    return (first + root) / second if first > 0 else tol / (root - first)


def _batch_noise(n_examples: int, batch_size: int) -> float:
    """The variance of a batch's mean over that of one example, when drawing without replacement."""
    return (n_examples - batch_size) / (batch_size * max(n_examples - 1, 1))
