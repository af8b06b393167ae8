"""Find a step that lowers a sum of squares, and the damping to try next."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.errors import ConvergenceWarning, warn
from exgrad.optim.least_squares.linearization import Linearization

# As shares of the trace of JᵀJ. The least only keeps the damping within reach of one step's trials.
_FIRST_DAMPING, _LEAST_DAMPING = 1e-2, 1e-32
_TRIALS = 16  # each raises the damping by twice the factor before, so they span 40 orders of magnitude
_PROBE = 0.1  # the finite difference for the acceleration, as a share of the step
_MOST_ACCELERATION = 0.75  # ‖a‖ / ‖v‖, past which the expansion means nothing
_CORRECTIONS = 8
_GOOD_GAIN = 0.9
_CRAWL = 1e-6  # a share of the loss


class Outcome(NamedTuple):
    step: Tensor | None
    loss: float
    next_damping: float


class StepSearch:
    """The *gain* of a step is its decrease over the predicted one."""

    def __init__(self, problem: Linearization) -> None:
        self._problem = problem
        self._rates = problem.option("lr")
        self._negligible = 4 * problem.eps * problem.loss
        self._were_finite: list[bool] = []  # the losses that it has tried

    def run(self, damping: float | None, geodesic: bool) -> Outcome:
        problem = self._problem
        size = problem.system.matrix.trace().item() or 1.0
        damping = max(_FIRST_DAMPING * size if damping is None else float(damping), _LEAST_DAMPING * size)
        if not self._rates.any():
            return Outcome(None, problem.loss, damping)
        damping = self._lightened(damping)
        # μφ, where φ is the last step before `lr` scaled it.
        drift = problem.option("momentum") * problem.stored("direction") / problem.stretch
        for is_geodesic in (True, False) if geodesic else (False,):
            if outcome := self._trials(damping, drift if drift.any() else None, geodesic=is_geodesic):
                return outcome
        if self._were_finite and not any(self._were_finite):
            warn(
                "The residuals were not finite after any step, however short, so the parameters were left as they "
                "were. They may lie on the edge of a root's or a logarithm's domain: start further inside it.",
                ConvergenceWarning,
            )
        # Where no shorter step helps, the next search begins with a longer one.
        return Outcome(None, problem.loss, damping / 10)

    def _lightened(self, damping: float) -> float:
        """The damping, lowered for as long as it alone keeps the step from making progress."""
        problem = self._problem
        while damping > 1e-300 and problem.system.damp(damping):
            decrease = problem.decrease(problem.cancel(problem.r))
            if decrease >= _CRAWL * problem.loss or decrease >= problem.decrease(problem.undamped) / 10:
                break
            damping /= 10
        return damping

    def _trials(self, damping: float, drift: Tensor | None, *, geodesic: bool) -> Outcome | None:
        """Raise the damping until a step succeeds. `drift` is the momentum's share of the step."""
        problem, last_bend = self._problem, math.inf
        for trial in range(1, _TRIALS + 1):
            tried, damping = damping, damping * 2**trial
            if not problem.system.damp(tried):
                continue
            velocity = self._velocity(drift)
            target = problem.r + problem.times(velocity)
            predicted = problem.loss - problem.half_square(target)
            had_drift, drift = drift is not None, None  # no damping shortens it, so it gets one try
            if not predicted >= (self._negligible if had_drift else -self._negligible):
                continue  # the rates, the drift or an inaccurate solve have spoilt the step
            if predicted <= self._negligible:
                # The loss cannot judge so short a step, but the gradient still gives it digits.
                loss = self._evaluate(velocity)[1] if trial == 1 else math.inf
                return Outcome(velocity, loss, tried / 10) if loss <= problem.loss else None
            step = velocity
            if geodesic:
                acceleration = self._acceleration(velocity, target)
                bend = (acceleration.norm() / velocity.norm()).item()
                if not bend <= _MOST_ACCELERATION:
                    if last_bend <= bend < math.inf:
                        return None  # a shorter step bends no less, so this is rounding error or a kink
                    last_bend = bend if math.isfinite(bend) else math.inf
                    continue
                step = velocity + acceleration / 2
            residuals, loss = self._evaluate(step)
            gain = (problem.loss - loss) / predicted
            factor = _damping_factor(gain)
            if geodesic and gain > 0:
                factor = min(factor, 0.5)  # be bold, since a step that fails can be corrected
            elif geodesic and math.isfinite(loss):
                enough = problem.loss - _GOOD_GAIN * predicted
                step, loss = self._corrected(step, residuals, loss, target, enough)
                factor = _damping_factor((problem.loss - loss) / predicted)
            if loss < problem.loss:
                return Outcome(step, loss, tried * factor)
        return None

    def _velocity(self, drift: Tensor | None) -> Tensor:
        problem = self._problem
        if drift is None:
            return self._rates * problem.cancel(problem.r)
        return self._rates * (drift + problem.cancel(problem.r + problem.times(drift)))

    def _acceleration(self, velocity: Tensor, target: Tensor) -> Tensor:
        """Transtrum and Sethna's a = −(JᵀJ + λI)⁻¹ Jᵀ r″, with r″ the second derivative along the velocity."""
        slope = (self._evaluate(_PROBE * velocity)[0] - self._problem.r) / _PROBE
        return self._cancel(2 / _PROBE * (slope - (target - self._problem.r)))

    def _corrected(
        self, step: Tensor, residuals: Tensor, loss: float, target: Tensor, enough: float
    ) -> tuple[Tensor, float]:
        """The best of some steps towards r(θ + d) = r + J v, which the acceleration meets to second order only.

        Each costs a call of the closure and no new Jacobian. Anderson's method extrapolates from the earlier ones.
        """
        best, setbacks = (step, loss), 0
        corrections: list[Tensor] = []
        results: list[Tensor] = []
        while len(results) < _CORRECTIONS and setbacks < 2 and best[1] > enough and math.isfinite(loss):
            corrections.append(self._cancel(residuals - target))
            results.append(step + corrections[-1])
            step = _anderson(torch.stack(results), torch.stack(corrections))
            residuals, loss = self._evaluate(step)
            if loss < best[1]:
                best = step, loss
            else:
                setbacks += 1
        return best

    def _cancel(self, residuals: Tensor) -> Tensor:
        return self._problem.cancel(residuals).where(self._rates > 0, 0)

    def _evaluate(self, step: Tensor) -> tuple[Tensor, float]:
        residuals = self._problem.at(step)
        loss = self._problem.half_square(residuals)
        self._were_finite.append(math.isfinite(loss))
        return residuals, loss if math.isfinite(loss) else math.inf


def _damping_factor(gain: float) -> float:
    """Nielsen's rule, but faster where the residuals are all but linear."""
    return 0.1 if abs(gain - 1) < 1e-3 else max(1 / 3, 1 - (2 * min(max(gain, 0), 1) - 1) ** 3)


def _anderson(results: Tensor, corrections: Tensor) -> Tensor:
    """The affine combination of a fixed-point iteration's results whose corrections cancel best."""
    if len(results) == 1 or not corrections.isfinite().all():
        return results[-1]
    weights: Tensor = -corrections[-1] @ torch.linalg.pinv(corrections[:-1] - corrections[-1])
    return results[-1] + weights @ (results[:-1] - results[-1])
