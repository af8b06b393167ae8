"""Gauss-Newton steps for a sum of squares, whose Jacobian is the per-example gradients of the residuals."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from exgrad.data import Group
from exgrad.eager import eager
from exgrad.errors import ConvergenceWarning, ExgradError, warn
from exgrad.optim.engine.checked import CheckedOptimizer, Slot
from exgrad.optim.engine.options import COUNT, FLAG, FRACTION, NON_NEGATIVE, POSITIVE, Rule, optional
from exgrad.optim.least_squares.linearization import Linearization
from exgrad.optim.least_squares.residuals import Closure, Layouts, Residuals
from exgrad.optim.least_squares.step_search import Outcome, StepSearch
from exgrad.optim.linalg.rows import MAX_BYTES, Columns

# As shares of the trace of JᵀJ. The least only keeps the damping within reach of one step's trials.
_FIRST_DAMPING, _LEAST_DAMPING = 1e-2, 1e-32


class LevenbergMarquardt(CheckedOptimizer):
    """Minimises ½‖r‖² by steps v = −(JᵀJ + damping·I)⁻¹ Jᵀr, where J is the Jacobian of the residuals r.

    A step that would raise the loss is retried with more damping, and one that succeeds sets the damping of the
    next. By default it starts from the size of J.

    Args:
        geodesic: bend each step along the curvature of the residuals, for a few more calls of the closure.
        momentum: SPRING's μ, for points that are drawn afresh at each step.
        adapt_damping: if False, every step starts from `damping` again.
        lr: multiplies v.
        max_bytes: a larger Jacobian is formed in chunks of this size.

    >>> t = torch.linspace(0, 1, 20, dtype=torch.float64)
    >>> p = torch.ones(2, dtype=torch.float64, requires_grad=True)
    >>> optimizer = LevenbergMarquardt([p])
    >>> for _ in range(15):
    ...     loss = optimizer.step(lambda: p[0] * torch.exp(p[1] * t) - 3 * torch.exp(-2 * t))
    >>> [round(entry, 9) for entry in p.tolist()]
    [3.0, -2.0]
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "damping": optional(POSITIVE),
        "geodesic": FLAG,
        "momentum": FRACTION,
        "adapt_damping": FLAG,
        "lr": NON_NEGATIVE,
        "max_bytes": COUNT,
    }
    _same_in_all_groups = ("geodesic", "adapt_damping", "max_bytes")
    _layouts: Layouts | None = None

    def __init__(
        self,
        params: ParamsT,
        damping: float | None = None,
        *,
        geodesic: bool = True,
        momentum: float = 0.0,
        adapt_damping: bool = True,
        lr: float = 1.0,
        max_bytes: int = MAX_BYTES,
        group: Group = None,
    ) -> None:
        options = {"momentum": momentum, "adapt_damping": adapt_damping, "max_bytes": max_bytes}
        super().__init__(params, group, damping=damping, geodesic=geodesic, lr=lr, **options)

    @eager
    def step(self, closure: Closure | None = None) -> float:  # type: ignore[override]
        """Take a step, and return ½‖r‖² before it. If it raises, the parameters are as they were.

        `closure` returns the residuals, as a tensor of any shape or a list of them, and is called several times.
        """
        if closure is None and self._start_blank_if_asked():
            return float("nan")
        ranks, problem = self._ranks(), None
        try:
            with ranks.together():
                slots = self._trainable_slots(closure)
                assert closure is not None
                columns = Columns({slot.name: slot.parameter for slot in slots})
                self._compare_weights(columns.parameters, ranks)
                # A parameter with more damping is one with shorter columns.
                damping = next((g["damping"] for g in self.param_groups if g["damping"] is not None), None)
                stretch = {slot.name: self._damping_share(slot.options, damping) ** -0.5 for slot in slots}
                self._layouts = self._layouts or {}
                residuals = Residuals(closure, columns, self._layouts)
                problem = Linearization(residuals, columns, stretch, ranks, self._option("max_bytes"))
                if not self._peek_shared_state().get("step"):
                    _require_repeatable(problem)
                outcome = self._search(problem, slots, columns, damping)
                problem.move(outcome.step)
        except BaseException:
            if problem is not None:
                problem.move(None)
            raise
        self._remember(problem, outcome, slots, columns, damping)
        return problem.loss

    def _trainable_slots(self, closure: Closure | None) -> list[Slot]:
        if not callable(closure):
            raise ExgradError(
                f"step() got {type(closure).__name__} for its closure, but it evaluates the residuals several times "
                "and does not read .grad. Pass a function that returns them, as in step(lambda: model(x) - y)."
            )
        self._check_groups()
        slots = [slot for slot in self._slots() if slot.parameter.requires_grad]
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
            return Outcome(None, damping)
        search, drift = StepSearch(problem, rates, columns.eps), self._drift(problem, slots, columns)
        outcome = search.run(damping, drift, geodesic=True) if self._option("geodesic") else None
        outcome = outcome or search.run(damping, drift, geodesic=False)
        if outcome is None and search.failed_trials and not search.finite_trials:
            warn(
                "The residuals were not finite after any step, however short, so the parameters were left as they "
                "were. They may lie on the edge of a root's or a logarithm's domain: start further inside it.",
                ConvergenceWarning,
            )
        # Where no shorter step helps, the next search begins with a longer one.
        return outcome or Outcome(None, damping / 10)

    def _drift(self, problem: Linearization, slots: list[Slot], columns: Columns) -> Tensor | None:
        """μφ, where φ is the last step before `lr` scaled it."""
        states = ((slot, self.state.get(slot.parameter, {})) for slot in slots if slot.options["momentum"])
        drift = {
            s.name: s.options["momentum"] * state["direction"] for s, state in states if "direction" in state
        }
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
        for slot in self._slots():
            slot.count_step()
        for slot in slots:
            if slot.options["momentum"]:
                slot.state["direction"] = steps[slot.name] / (float(slot.options["lr"]) or 1)

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        return {"step": 0} | ({"direction": slot.zeros()} if slot.options["momentum"] else {})


def _require_repeatable(problem: Linearization) -> None:
    change = problem.half_square(problem.at(torch.zeros_like(problem.start)) - problem.r)
    if change > 1e-4 * problem.loss:
        raise ExgradError(
            "The closure returned different residuals for the same parameters, so a step cannot be judged. It is "
            "called several times per step: draw the points, or fetch the batch, before step()."
        )
