"""Gauss-Newton steps for a sum of squares, whose Jacobian is the per-example gradients of the residuals."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from exgrad.checks import working_dtype
from exgrad.data import Group
from exgrad.eager import eager
from exgrad.errors import ConvergenceWarning, ExgradError, warn
from exgrad.optim.engine import checkpoint, rules
from exgrad.optim.engine.rules import COUNT, FLAG, FRACTION, NON_NEGATIVE, POSITIVE, optional, shared
from exgrad.optim.engine.slots import Slot, slots_of
from exgrad.optim.engine.team import Team
from exgrad.optim.least_squares.convergence import Fit, Verdict, verdict
from exgrad.optim.least_squares.linearization import Linearization
from exgrad.optim.least_squares.residuals import Closure
from exgrad.optim.least_squares.step_search import Outcome, StepSearch
from exgrad.optim.linalg.rows import MAX_BYTES

_RULES = {
    "damping": optional(POSITIVE),
    "scaled": FLAG,
    "geodesic": FLAG,
    "momentum": FRACTION,
    "adapt_damping": FLAG,
    "lr": NON_NEGATIVE,
    "max_bytes": shared(COUNT),
}


class LevenbergMarquardt(Optimizer):
    """Minimises ½‖r‖² by steps v = −(JᵀJ + λD²)⁻¹ Jᵀr, where J is the Jacobian of the residuals r.

    A step that would raise the loss is retried with a larger damping λ, and one that succeeds sets the λ of the
    next. The diagonal D follows the norms of J's columns, so the fit does not depend on the parameters' units.

    Args:
        damping: the λ that the first step tries. By default it is a hundredth of the trace of D⁻¹JᵀJD⁻¹.
        scaled: if False, D is the identity. By default it is True, unless you give a `damping`.
        geodesic: bend each step along the curvature of the residuals, for a few more calls of the closure.
        momentum: SPRING's μ, from 0 up to but not including 1, for points that are drawn afresh at each step.
        adapt_damping: if False, every step starts from `damping` again.
        lr: multiplies v.
        max_bytes: a larger Jacobian is formed in chunks of this size.
        group: the ranks that fit one model together, each with residuals of its own.

    >>> t = torch.linspace(0, 1e-9, 20, dtype=torch.float64)
    >>> p = torch.tensor([1.0, 1e9], dtype=torch.float64, requires_grad=True)
    >>> fit = LevenbergMarquardt([p]).minimize(lambda: p[0] * torch.exp(-p[1] * t) - 3 * torch.exp(-2e9 * t))
    >>> fit.converged, [f"{entry:.9g}" for entry in p.tolist()]
    (True, ['3', '2e+09'])
    """

    def __init__(
        self,
        params: ParamsT,
        damping: float | None = None,
        *,
        scaled: bool | None = None,
        geodesic: bool = True,
        momentum: float = 0.0,
        adapt_damping: bool = True,
        lr: float = 1.0,
        max_bytes: int = MAX_BYTES,
        group: Group = None,
    ) -> None:
        scaled = damping is None if scaled is None else scaled
        search = {"damping": damping, "adapt_damping": adapt_damping, "geodesic": geodesic}
        defaults = search | {"scaled": scaled, "momentum": momentum, "lr": lr, "max_bytes": max_bytes}
        rules.initialize(self, params, _RULES, defaults | checkpoint.signature(self))
        self._team = Team(group)
        self._team.ranks(self)

    @eager
    def step(self, closure: Closure | None = None) -> float:  # type: ignore[override]
        """Take a step, and return ½‖r‖² before it. If it raises, the parameters are as they were.

        `closure` returns the residuals, as a tensor of any shape or a list of them, and is called several times.
        """
        if closure is None and (slots := checkpoint.slots_to_start(self)):
            for slot in slots:
                slot.state.update({key: slot.zeros() for key in _state_keys(slot)}, step=0)
            return float("nan")
        return self._step(closure)[0]

    @eager
    def minimize(self, closure: Closure, *, max_steps: int = 1000, tolerance: float | None = None) -> Fit:
        """Step until the fit has converged. Returns its `cost` ½‖r‖², `steps`, `converged` and `reason`.

        It has converged when even an undamped step would lower the cost by less than the share `tolerance`, or
        by no more than rounding error. That is 8e-15 in float64 and 6e-7 in float32 by default. After `max_steps`,
        or on a plateau, `converged` is False and there is a `ConvergenceWarning`. A further call goes on from there.
        """
        limits = {"max_steps": max_steps, "tolerance": tolerance}
        rules.read_options(limits, {"max_steps": COUNT, "tolerance": optional(FRACTION)})
        steps, ending = 0, None
        while ending is None and steps < max_steps:
            _, cost, ending = self._step(closure, partial(verdict, tolerance=tolerance))
            steps += 1
        fit = Fit(cost, steps, *ending or (False, "it was still moving. Raise max_steps to go on"))
        if not fit.converged:
            warn(f"The fit has not converged after {steps} steps: {fit.reason}.", ConvergenceWarning)
        return fit

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """A group with an invalid hyper-parameter is refused."""
        rules.add_group(self, param_group, _RULES, partial(rules.check_groups, self, _RULES))

    def state_dict(self) -> dict[str, Any]:
        """It has a `format_version`, and loads with `weights_only=True`."""
        return checkpoint.save(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state of another method, or of other parameters, is refused."""
        checkpoint.load(self, state_dict, _RULES, lambda key, saved, p: working_dtype(p.dtype))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_team": self._team}

    def _step(
        self, closure: Any, judge: Callable[[Linearization, float], Verdict] | None = None
    ) -> tuple[float, float, Verdict]:
        """The loss before and after the step, and what `judge` made of it."""
        ranks, problem = self._team.ranks(self), None
        try:
            with ranks.together():
                slots = self._trainable_slots(closure)
                self._team.check_replicas(ranks, {slot.name: slot.parameter for slot in slots})
                damping = next((g["damping"] for g in self.param_groups if g["damping"] is not None), None)
                shares = {slot.name: _damping_share(slot.options, damping) for slot in slots}
                problem = Linearization(closure, slots, shares, ranks)
                if not slots_of(self)[0].peek("step"):
                    _require_repeatable(problem)
                outcome = StepSearch(problem).run(damping, slots[0].options["geodesic"])
                ending = judge(problem, outcome.loss) if judge else None
                problem.move(outcome.step)
        except BaseException:
            if problem is not None:
                problem.move(None)
            raise
        self._remember(problem, outcome, damping)
        return problem.loss, outcome.loss, ending

    def _trainable_slots(self, closure: Any) -> list[Slot]:
        if not callable(closure):
            raise ExgradError(
                f"step() got {type(closure).__name__} for its closure, but it evaluates the residuals several times "
                "and does not read .grad. Pass a function that returns them, as in step(lambda: model(x) - y)."
            )
        rules.check_groups(self, _RULES)
        if slots := [slot for slot in slots_of(self) if slot.parameter.requires_grad]:
            return slots
        raise ExgradError("No parameter requires gradients, so none can be fitted. Call requires_grad_().")

    def _remember(self, problem: Linearization, outcome: Outcome, damping: float | None) -> None:
        for group in self.param_groups:
            if group["adapt_damping"] or damping is None:
                group["damping"] = outcome.next_damping * _damping_share(group, damping)
        for slot in slots_of(self):
            slot.count_step()
        step, rates = problem.stretch * (0 if outcome.step is None else outcome.step), problem.option("lr")
        vectors = {"largest": problem.largest, "largest_norms": problem.largest_norms}
        vectors["direction"] = step / rates.where(rates > 0, 1)
        trees = {key: problem.space.unflatten(vector) for key, vector in vectors.items()}
        for slot in problem.slots:
            slot.state.update({key: trees[key][slot.name] for key in _state_keys(slot)})


def _state_keys(slot: Slot) -> list[str]:
    return ["largest", "largest_norms", *(["direction"] if slot.options["momentum"] else [])]


def _damping_share(group: dict[str, Any], first: float | None) -> float:
    return 1.0 if group["damping"] is None or first is None else float(group["damping"] / first)


def _require_repeatable(problem: Linearization) -> None:
    change = problem.half_square(problem.at(torch.zeros_like(problem.start)) - problem.r)
    if change > 1e-4 * problem.loss:
        raise ExgradError(
            "The closure returned different residuals for the same parameters, so a step cannot be judged. It is "
            "called several times per step: draw the points, or fetch the batch, before step()."
        )
