"""Gauss-Newton steps for a sum of squares, whose Jacobian is the per-example gradients of the residuals."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from exgrad.data import Group
from exgrad.eager import eager
from exgrad.errors import ConvergenceWarning, ExgradError, warn
from exgrad.optim.engine import checkpoint, groups
from exgrad.optim.engine.options import (
    COUNT,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    optional,
    read_options,
    shared,
)
from exgrad.optim.engine.slots import Slot, slots_of
from exgrad.optim.engine.team import Team
from exgrad.optim.engine.trees import wide
from exgrad.optim.least_squares.convergence import Fit, Verdict, verdict
from exgrad.optim.least_squares.linearization import Linearization
from exgrad.optim.least_squares.residuals import Closure, Residuals
from exgrad.optim.least_squares.step_search import Outcome, StepSearch
from exgrad.optim.linalg.rows import MAX_BYTES, Columns

# As shares of the trace of JᵀJ. The least only keeps the damping within reach of one step's trials.
_FIRST_DAMPING, _LEAST_DAMPING = 1e-2, 1e-32
_HISTORY = "largest", "largest_norms"  # of each entry's magnitude, and of its column of J
_RULES = {
    "damping": optional(POSITIVE),
    "scaled": shared(FLAG)._replace(former=False),
    "geodesic": shared(FLAG),
    "momentum": FRACTION,
    "adapt_damping": shared(FLAG),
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
        options = {"momentum": momentum, "adapt_damping": adapt_damping, "max_bytes": max_bytes}
        scaled = damping is None if scaled is None else scaled
        groups.initialize(
            self, params, _RULES, damping=damping, scaled=scaled, geodesic=geodesic, lr=lr, **options
        )
        self._team = Team(group)
        self._team.ranks(self)

    @eager
    def step(self, closure: Closure | None = None) -> float:  # type: ignore[override]
        """Take a step, and return ½‖r‖² before it. If it raises, the parameters are as they were.

        `closure` returns the residuals, as a tensor of any shape or a list of them, and is called several times.
        """
        if closure is None and (slots := checkpoint.slots_to_start(self)):
            self.state.update({slot.parameter: self._blank_state(slot) for slot in slots})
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
        read_options(limits, {"max_steps": COUNT, "tolerance": optional(FRACTION)})
        steps, ending = 0, None
        while ending is None and steps < max_steps:
            _, cost, ending = self._step(closure, partial(verdict, tolerance=tolerance))
            steps += 1
        fit = Fit(cost, steps, *ending or (False, "it was still moving. Raise max_steps to go on"))
        if not fit.converged:
            warn(f"The fit has not converged after {steps} steps: {fit.reason}.", ConvergenceWarning)
        return fit

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        groups.add(self, param_group, _RULES, partial(groups.check, self, _RULES))

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.save(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoint.load(self, state_dict, _RULES, lambda key, saved, parameter: wide(parameter.dtype))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_team": self._team}

    def _option(self, name: str) -> Any:
        return self.param_groups[0][name]

    def _step(
        self, closure: Closure | None, judge: Callable[[Linearization, float], Verdict] | None = None
    ) -> tuple[float, float, Verdict]:
        """The loss before and after the step, and what `judge` made of it."""
        ranks, problem = self._team.ranks(self), None
        try:
            with ranks.together():
                slots = self._trainable_slots(closure)
                assert closure is not None
                columns = Columns({slot.name: slot.parameter for slot in slots})
                self._team.require_same_weights(ranks, columns.parameters)
                # A parameter with more damping is one with shorter columns.
                damping = next((g["damping"] for g in self.param_groups if g["damping"] is not None), None)
                stretch = {slot.name: self._damping_share(slot.options, damping) ** -0.5 for slot in slots}
                problem = Linearization(
                    Residuals(closure, columns),
                    columns,
                    ranks,
                    stretch=columns.spread(stretch),
                    history={key: columns.flatten(self._stored(key, slots)) for key in _HISTORY},
                    scaled=self._option("scaled"),
                    max_bytes=self._option("max_bytes"),
                )
                if not slots_of(self)[0].peek("step"):
                    _require_repeatable(problem)
                outcome = self._search(problem, slots, columns, damping)
                ending = judge(problem, outcome.loss) if judge else None
                problem.move(outcome.step)
        except BaseException:
            if problem is not None:
                problem.move(None)
            raise
        self._remember(problem, outcome, slots, columns, damping)
        return problem.loss, outcome.loss, ending

    def _stored(self, key: str, slots: list[Slot]) -> dict[str, Tensor]:
        return {s.name: s.state[key] for s in slots if key in self.state.get(s.parameter, {})}

    def _trainable_slots(self, closure: Closure | None) -> list[Slot]:
        if not callable(closure):
            raise ExgradError(
                f"step() got {type(closure).__name__} for its closure, but it evaluates the residuals several times "
                "and does not read .grad. Pass a function that returns them, as in step(lambda: model(x) - y)."
            )
        groups.check(self, _RULES)
        slots = [slot for slot in slots_of(self) if slot.parameter.requires_grad]
        if not slots:
            raise ExgradError(
                "No parameter requires gradients, so none can be fitted. Call requires_grad_()."
            )
        return slots

    @staticmethod
    def _damping_share(group: dict[str, Any], first: float | None) -> float:
        return 1.0 if group["damping"] is None or first is None else float(group["damping"] / first)

    def _search(
        self, problem: Linearization, slots: list[Slot], columns: Columns, damping: float | None
    ) -> Outcome:
        size = problem.system.matrix.trace().item() or 1.0
        damping = max(_FIRST_DAMPING * size if damping is None else float(damping), _LEAST_DAMPING * size)
        rates = columns.spread({slot.name: float(slot.options["lr"]) for slot in slots})
        if not rates.any():
            return Outcome(None, problem.loss, damping)
        search, drift = StepSearch(problem, rates), self._drift(problem, slots, columns)
        damping = search.lightened(damping)
        outcome = search.run(damping, drift, geodesic=True) if self._option("geodesic") else None
        outcome = outcome or search.run(damping, drift, geodesic=False)
        if outcome is None and search.failed_trials and not search.finite_trials:
            warn(
                "The residuals were not finite after any step, however short, so the parameters were left as they "
                "were. They may lie on the edge of a root's or a logarithm's domain: start further inside it.",
                ConvergenceWarning,
            )
        # Where no shorter step helps, the next search begins with a longer one.
        return outcome or Outcome(None, problem.loss, damping / 10)

    def _drift(self, problem: Linearization, slots: list[Slot], columns: Columns) -> Tensor | None:
        """μφ, where φ is the last step before `lr` scaled it."""
        last = self._stored("direction", [slot for slot in slots if slot.options["momentum"]])
        drift = {slot.name: slot.options["momentum"] * last[slot.name] for slot in slots if slot.name in last}
        return columns.flatten(drift) / problem.stretch if drift else None

    def _remember(
        self,
        problem: Linearization,
        outcome: Outcome,
        slots: list[Slot],
        columns: Columns,
        damping: float | None,
    ) -> None:
        if self._option("adapt_damping") or damping is None:
            for group in self.param_groups:
                group["damping"] = outcome.next_damping * self._damping_share(group, damping)
        steps = columns.unflatten(problem.stretch * (0 if outcome.step is None else outcome.step))
        for slot in slots_of(self):
            slot.count_step()
        history = {key: columns.unflatten(values) for key, values in problem.history.items()}
        for slot in slots:
            slot.state.update({key: tree[slot.name] for key, tree in history.items()})
            if slot.options["momentum"]:
                slot.state["direction"] = steps[slot.name] / (float(slot.options["lr"]) or 1)

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        keys = (*_HISTORY, "direction") if slot.options["momentum"] else _HISTORY
        return {"step": 0} | {key: slot.zeros() for key in keys}


def _require_repeatable(problem: Linearization) -> None:
    change = problem.half_square(problem.at(torch.zeros_like(problem.start)) - problem.r)
    if change > 1e-4 * problem.loss:
        raise ExgradError(
            "The closure returned different residuals for the same parameters, so a step cannot be judged. It is "
            "called several times per step: draw the points, or fetch the batch, before step()."
        )
