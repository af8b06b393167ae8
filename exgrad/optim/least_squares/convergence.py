"""Whether a fit has converged. No test here depends on the damping, or on the parameters' units."""

import math
from dataclasses import dataclass

from exgrad.optim.least_squares.linearization import Linearization
from exgrad.optim.linalg.rounding import noise_like

Verdict = tuple[bool, str] | None  # whether the fit has converged and why, or None if it should go on


@dataclass(frozen=True)
class Fit:
    """What `LevenbergMarquardt.minimize` reached: the final `cost` ½‖r‖², after `steps` Jacobians."""

    cost: float
    steps: int
    converged: bool
    reason: str


def verdict(problem: Linearization, cost: float, tolerance: float | None) -> Verdict:
    """On a step that led to `cost`."""
    tolerance = problem.eps**0.9 if tolerance is None else tolerance
    if cost >= problem.loss / 2 and problem.loss <= _rounding(problem):
        return True, "the residuals are zero, to their rounding error"
    if problem.loss - cost > tolerance * problem.loss:
        return None
    if problem.decrease(problem.undamped) <= tolerance * problem.loss:
        reason = "an undamped step would lower the cost by less than the tolerance"
    elif cost < problem.loss:
        return None
    elif _is_in_a_bowl(problem):
        reason = "the cost is at a minimum, to its rounding error"
    else:
        return False, "no step lowers the cost, as on a plateau or at a kink. Try another start, in float64"
    if _has_faded_entries(problem):
        return False, "the fit is on a plateau, where a parameter has lost its effect. Try another start"
    return True, reason


def _rounding(problem: Linearization) -> float:
    """The cost that rounding the parameters would explain. Those that all shrink to zero keep their earlier size."""
    is_zero = (problem.start.abs() <= problem.eps**0.5 * problem.largest).all()
    sizes = problem.largest if is_zero else problem.start
    return float((2 * problem.eps * problem.column_norms * sizes).square().sum())


def _is_in_a_bowl(problem: Linearization) -> bool:
    """Whether, along the undamped step, the true curvature outweighs slope and rounding within a tiny distance."""
    moves = (problem.undamped * problem.stretch / problem.largest).abs().nan_to_num(posinf=0)
    step = problem.undamped * (problem.eps ** (1 / 3) / moves.max().item() if moves.any() else 1)
    change = problem.times(step)
    least = 2 * abs(problem.dot(problem.r, change)) + math.sqrt(problem.loss * _rounding(problem))

    def rise(length: float) -> float:
        """To second order only: in fourth order the cost also rises on both sides of a curved valley's floor."""
        true_change = problem.at(length * step) - problem.r
        return problem.dot(problem.r, true_change) + problem.half_square(length * change)

    # Rounding and kinks also raise the cost on both sides, but not with the square of the distance.
    return all(least < rise(side) < rise(10 * side) / 50 for side in (1, -1))


def _has_faded_entries(problem: Linearization) -> bool:
    """Whether some entries do not reach the unfitted residuals here, although they do at other values."""
    unfitted = problem.r.square() > problem.eps**0.5 * problem.loss / problem.count
    reach = problem.transposed_times(noise_like(problem.r) * unfitted).abs() / problem.stretch
    faded = reach <= problem.eps * problem.column_norms
    positions = [problem.start.masked_fill(faded, value) for value in (0, 1e30) if faded.any()]
    changes = (problem.at_position(position) - problem.r for position in positions)
    return any(problem.half_square(change.where(unfitted, 0)) != 0 for change in changes)
