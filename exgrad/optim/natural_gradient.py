"""Natural gradient descent, solved exactly."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from exgrad import Gradients, stream
from exgrad.checks import as_float64
from exgrad.data import Group
from exgrad.errors import ExgradError
from exgrad.optim.base import PerExampleOptimizer
from exgrad.optim.engine import fisher as fishers
from exgrad.optim.engine.batch import Batch
from exgrad.optim.engine.changes import Factors
from exgrad.optim.engine.options import FLAG, POSITIVE, one_of, shared
from exgrad.optim.engine.passes import Examples, Reading
from exgrad.optim.engine.slots import Slot, slots_of
from exgrad.optim.engine.trees import Tree, require_finite
from exgrad.optim.linalg.damped_fisher import DampedFisher
from exgrad.optim.linalg.damped_system import require_room
from exgrad.optim.linalg.rows import Columns, Rows

_DAMPING_FACTOR = 1.5
_LOWEST_DAMPING, _HIGHEST_DAMPING = 1e-4, 1e4


class _Piece(NamedTuple):
    """The examples of one `backward` call on one rank."""

    rows: Gradients
    numbers: Tensor  # per row: its sign in the Fisher, or √s_i for the improved form
    names: list[str]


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
        **fishers.RULES,
        "fisher": shared(one_of("exact", "sampled", "empirical", "improved")),
        "damping": shared(POSITIVE),
        "adapt_damping": shared(FLAG),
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

    def _request(self, examples: Examples) -> Reading:
        self._check_rows(fishers.count_rows(examples, self.param_groups[0]), examples.parameters)
        roots = _output_gradient_norms(examples) if self._option("fisher") == "improved" else None
        read_rows = fishers.request_rows(examples, slots_of(self)[0])

        def read(hooks: Factors) -> Batch:
            rows, signs = read_rows()
            piece = _Piece(rows, signs if roots is None else roots, list(examples.parameters))
            return Batch(pieces={"rows": [piece]}).scaled(hooks)

        return read

    def _check_rows(self, count: int, parameters: Tree) -> None:
        remedy = "Use a smaller batch, or fisher='sampled', which has one row per example and not per output."
        columns = Columns(parameters)
        require_room(count, columns.size, columns.device, f"a Fisher of {count:,} rows", remedy)

    def _check_step(self, batch: Batch, slots: list[Slot]) -> None:
        self._check_rows(sum(len(piece.rows) for piece in batch["rows"]), self._parameters_of(batch))
        if any(piece.names != batch["rows"][0].names for piece in batch["rows"]):
            raise ExgradError(
                "The trainable parameters changed between two backward calls, so their rows do not form one "
                "matrix. Call zero_grad(), and freeze or add parameters only between steps."
            )

    def directions(self, batch: Batch, slots: list[Slot]) -> list[Tensor]:
        columns = Columns(self._parameters_of(batch))
        # An entry that a mask holds still is no column of the Fisher.
        masks = dict.fromkeys(batch.masked, 0.0) | {
            s.name: s.grad != 0 for s in slots if s.name in batch.masked
        }
        pieces = [piece.rows._times(masks) if masks else piece.rows for piece in batch["rows"]]
        numbers = torch.cat([piece.numbers.to(columns.device).double() for piece in batch["rows"]])
        gradient = columns.flatten({slot.name: slot.grad for slot in slots})
        ranks, damping = self._team.ranks(self), self._next_damping(slots)
        with ranks.together():
            if self._option("fisher") == "improved":
                targets = numbers.square() * _scale_along_mean(Rows(pieces, columns), gradient)
                flat = DampedFisher(pieces, columns, torch.ones_like(numbers), damping, ranks).fit(targets)
            else:
                flat = DampedFisher(pieces, columns, numbers / batch.size, damping, ranks).solve(gradient)
            direction = columns.unflatten(flat)
            require_finite(direction, {})
        for slot in slots:
            slot.count_step()
        fishers.count_step(slots_of(self)[0])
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
        return {name: known[name] for name in batch["rows"][0].names}

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        adapting = {"last_step": slot.zeros(), "slope": 0.0} if self._option("adapt_damping") else {}
        return fishers.blank_state(slot) | adapting


def _inner(first: Tensor, second: Tensor) -> float:
    return (as_float64(first) * as_float64(second)).sum().item()


def _output_gradient_norms(examples: Examples) -> Tensor:
    assert examples.outputs is not None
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
