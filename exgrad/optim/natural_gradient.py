"""Natural gradient descent, solved exactly."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from exgrad import stream
from exgrad.checks import as_float64
from exgrad.data import Group
from exgrad.errors import ExgradError
from exgrad.optim.base import PerExampleOptimizer
from exgrad.optim.engine.batch import Batch
from exgrad.optim.engine.examples import Reading, ReducedExamples
from exgrad.optim.engine.fisher import blank_counts, count_rows, request_rows
from exgrad.optim.engine.peaks import described, require_finite
from exgrad.optim.engine.rules import COUNT, FLAG, POSITIVE, SEED, one_of, shared
from exgrad.optim.engine.slots import Slot, Tree, slots_of
from exgrad.optim.linalg.damped_fisher import DampedFisher
from exgrad.optim.linalg.damped_system import require_room
from exgrad.optim.linalg.rows import Float64Space, Rows

_DAMPING_FACTOR = 1.5
_LOWEST_DAMPING, _HIGHEST_DAMPING = 1e-4, 1e4


class NaturalGradient(PerExampleOptimizer):
    """θ −= lr · (F + damping·I)⁻¹ mean g_i, with F the batch's mean Fisher. A large P is no obstacle.

    `fisher` is "exact" (the Gauss-Newton matrix at `outputs`), "sampled" (`samples` draws of it per example)
    or "empirical" (mean g_i g_iᵀ, which is not the Fisher and can point the wrong way). "improved" steps by
    Gᵀ(G Gᵀ + damping·I)⁻¹ s, where G has the rows g_i and s_i = ‖∂loss_i/∂outputs_i‖².

    With `adapt_damping=True`, each batch's gradient judges the step before it: the damping rises if that step
    went past the minimum along its line, and falls if it stopped short.

    >>> weight = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    >>> optimizer = NaturalGradient([weight], lr=1.0, damping=1e-6)
    >>> outputs = torch.tensor([[1.0, 0.0], [1.0, 1.0]], dtype=torch.float64) @ weight
    >>> optimizer.backward((outputs - torch.tensor([1.0, 3.0])).square(), outputs)
    >>> optimizer.step()
    >>> [round(entry, 3) for entry in weight.tolist()]  # least squares in one step
    [1.0, 2.0]
    """

    _rules = PerExampleOptimizer._rules | {
        "fisher": shared(one_of("exact", "sampled", "empirical", "improved")),
        "samples": shared(COUNT),
        "seed": shared(SEED),
        "damping": shared(POSITIVE),
        "adapt_damping": FLAG,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.3,
        damping: float = 1.0,
        fisher: str = "exact",
        *,
        adapt_damping: bool = False,
        samples: int = 1,
        seed: int = 0,
        weight_decay: float = 0.0,
        mixing: str = "exact",
        group: Group = None,
    ) -> None:
        source: dict[str, Any] = {"fisher": fisher, "samples": samples, "seed": seed, "mixing": mixing}
        options: dict[str, Any] = {"adapt_damping": adapt_damping, "weight_decay": weight_decay}
        super().__init__(params, lr, group=group, damping=damping, **source, **options)

    def _request(self, examples: ReducedExamples) -> Reading:
        """For each call and rank: the Fisher's rows, their parameters, and each row's sign or its √s_i."""
        _require_room(count_rows(examples, self.param_groups[0]), examples.parameters)
        rows, signs = request_rows(examples, slots_of(self)[0])
        numbers = _output_gradient_norms(examples) if self._option("fisher") == "improved" else signs
        known: dict[str, list[Any]] = {"numbers": [numbers], "names": [list(examples.parameters)]}
        return lambda hooks: Batch(pieces=known | {"rows": [rows()]}).scaled(hooks)

    def _check_step(self, batch: Batch, slots: list[Slot]) -> None:
        _require_room(sum(map(len, batch["rows"])), self._parameters_of(batch))
        if any(names != batch["names"][0] for names in batch["names"]):
            raise ExgradError(
                "The trainable parameters changed between two backward calls, so their rows do not form one "
                "matrix. Call zero_grad(), and freeze or add parameters only between steps."
            )

    def directions(self, batch: Batch, slots: list[Slot]) -> list[Tensor]:
        space = Float64Space(self._parameters_of(batch))
        # An entry that a mask holds still is no column of the Fisher.
        masks: dict[str, Any] = dict.fromkeys(batch.masked, 0.0)
        masks |= {slot.name: slot.grad != 0 for slot in slots if slot.name in masks}
        rows = Rows([g._times(masks) if masks else g for g in batch["rows"]], space)
        numbers = torch.cat([piece.to(space.device).double() for piece in batch["numbers"]])
        gradient = space.flatten({slot.name: slot.grad for slot in slots})
        ranks, damping = self._team.ranks(self), self._next_damping(slots)
        with ranks.together():
            if self._option("fisher") == "improved":
                targets = numbers.square() * _scale_along_mean(rows, gradient)
                flat = DampedFisher(rows, torch.ones_like(numbers), damping, ranks).fit(targets)
            else:
                flat = DampedFisher(rows, numbers / batch.size, damping, ranks).solve(gradient)
            direction = space.unflatten(flat)
            require_finite(described(direction, {}))
        for slot in slots:
            slot.count_step()
        slots_of(self)[0].count_step("steps_taken")
        if self._option("adapt_damping"):
            self._remember(slots, direction, damping)
        return [direction[slot.name] for slot in slots]

    def _next_damping(self, slots: list[Slot]) -> float:
        """From the loss's slopes along the last step: at its start, and on the new batch at its end.

        The Levenberg-Marquardt rule asks the batch that chose the step. A small batch nearly always approves of its
        own step, so that rule lowers the damping until training diverges.
        """
        damping: float = self._option("damping")
        moved = [slot for slot in slots if slot.peek("slope")]
        before = sum(slot.state["slope"] for slot in moved)
        if not (before and self._option("adapt_damping")):
            return damping
        after = sum(_inner(slot.state["last_step"], slot.grad) for slot in moved)
        wanted: float = damping * _DAMPING_FACTOR ** max(-1.0, min(after / abs(before), 1.0))
        return max(min(damping, _LOWEST_DAMPING), min(wanted, max(damping, _HIGHEST_DAMPING)))

    def _remember(self, slots: list[Slot], direction: Tree, damping: float) -> None:
        for group in self.param_groups:
            group["damping"] = damping
        for slot in slots:
            step = -float(slot.options["lr"]) * direction[slot.name].to(slot.grad.dtype)
            slot.state.update(last_step=step, slope=_inner(step, slot.grad))

    def _parameters_of(self, batch: Batch) -> Tree:
        known = self._parameters()
        return {name: known[name] for name in batch["names"][0]}

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        adapting = {"last_step": slot.zeros(), "slope": 0.0} if self._option("adapt_damping") else {}
        return blank_counts(slot) | adapting


def _require_room(count: int, parameters: Tree) -> None:
    remedy = "Use a smaller batch, or fisher='sampled', which has one row per example and not per output."
    require_room(count, Float64Space(parameters), f"a Fisher of {count:,} rows", remedy)


def _inner(first: Tensor, second: Tensor) -> float:
    return (as_float64(first) * as_float64(second)).sum().item()


def _output_gradient_norms(examples: ReducedExamples) -> Tensor:
    try:
        with stream(examples.losses, examples.outputs) as g:  # which keeps float16 in range
            norms = g.norms()
    except ExgradError as error:
        raise ExgradError(
            "The losses cannot be differentiated by outputs, which must come from the same forward pass and "
            "not be detached. Pass the very tensor that the losses were computed from."
        ) from error
    return torch.as_tensor(norms.result())


def _scale_along_mean(rows: Rows, gradient: Tensor) -> float:
    """The improved form does not hold `.grad`, so it is scaled as `.grad` was along the mean gradient."""
    mean = rows.combine(gradient.new_full((len(rows),), 1 / len(rows)))
    length = _inner(mean, mean)
    return _inner(mean, gradient) / length if length else 1.0
