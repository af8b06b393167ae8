"""What the optimizers on losses share: gathering a batch's statistics, checking them, and applying a direction."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor

from exgrad import Gradients
from exgrad.errors import ExgradError
from exgrad.optim.batch import Batch, Tree, wide
from exgrad.optim.checked import CheckedOptimizer, Slot
from exgrad.optim.options import NON_NEGATIVE, Rule
from exgrad.optim.watch import GradWatch, finite_norms

Closure = Callable[[], Tensor | tuple[Tensor, Tensor] | None]


class PerExampleOptimizer(CheckedOptimizer):
    """A subclass says what to `_measure` of some examples, and which `_directions` follow from it."""

    _rules: ClassVar[dict[str, Rule]] = {"lr": NON_NEGATIVE, "weight_decay": NON_NEGATIVE}
    # Makes GradScaler hand over its scale, so that `step` can refuse it.
    _step_supports_amp_scaling = True

    _pending: tuple[Batch, GradWatch] | None = None
    _backward_calls = 0
    _step_was_refused = False

    def _measure(self, losses: Tensor, outputs: Tensor | None, parameters: Tree) -> Batch:
        """The statistics of these examples, with their mean gradient under "gradient"."""
        raise NotImplementedError

    def _directions(self, batch: Batch, slots: list[Slot]) -> list[Tensor]:
        """Advance the state, and return the preconditioned `.grad` of each slot."""
        raise NotImplementedError

    def _check_step(self, batch: Batch, slots: list[Slot]) -> None:
        """Raise now, while nothing has changed, if the step cannot be taken."""

    def _update(self, batch: Batch, slots: list[Slot]) -> None:
        with self._full_precision():
            self._descend(slots, self._directions(batch, slots))

    def backward(self, losses: Tensor, outputs: Tensor | None = None) -> None:
        """Gather the statistics of one loss per example, and leave the mean gradient in `.grad`.

        Calls between two steps add up to one larger batch. With `group=`, every rank makes each call.
        """
        ranks = self._ranks()
        with ranks.together(), self._full_precision():
            self._check_groups()
            parameters = {slot.name: slot.parameter for slot in self._slots() if slot.parameter.requires_grad}
            _refuse_float16(parameters)
            if self._step_was_refused:
                self._drop_pending()
            earlier, _ = self._pending_batch(before_step=False)
            if ranks.size > 1 and isinstance(losses, Tensor) and losses.shape[:1] == (0,):
                batch = Batch()
            else:
                batch = self._measure(losses, outputs, parameters)
            norms = self._require_finite(batch)
            if ranks.size > 1:
                self._compare_weights(parameters, ranks)
                batch = batch.joined(ranks, parameters)
        self._record(earlier, batch, was_zero=None if earlier or ranks.size > 1 else not any(norms))

    def step(self, closure: Closure | None = None) -> Tensor | None:  # type: ignore[override]
        """Apply `.grad` as it stands. Returns the losses of `closure`, which may return `outputs` too.

        If it returns None, the step is on the pending batch, and none is taken if there is none.
        """
        losses = None
        with self._ranks().together():
            if hasattr(self, "grad_scale"):
                # GradScaler removes these only after a step that succeeds.
                for name in ("grad_scale", "found_inf"):
                    vars(self).pop(name, None)
                self._step_was_refused = True
                raise ExgradError(
                    "GradScaler cannot drive this optimizer: it unscales .grad but not the statistics. "
                    "Use bfloat16 autocast, which needs no scaler."
                )
            if closure is not None:
                calls = self._backward_calls
                with torch.enable_grad():
                    losses, outputs = _losses_and_outputs(closure())
                    # The closure may have called it already, as is the habit with torch's optimizers.
                    if losses is not None and calls == self._backward_calls:
                        self.backward(losses, outputs)
            # Until the step is taken. A refused one may be tried again, but no new batch adds to its own.
            self._step_was_refused = True
            self._check_groups()
            batch, slots = self._pending_batch(before_step=True)
            if batch is None:
                if (closure is not None and losses is None) or self._start_blank_if_asked():
                    return None
                raise ExgradError(
                    "step() found no per-example statistics: an ordinary loss.backward() gathers none, and "
                    "step() and zero_grad() drop them. Call optimizer.backward(losses) before each step."
                )
            self._check_step(batch, slots)
        with torch.no_grad():
            self._update(batch, slots)
        self._drop_pending()
        return losses

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._drop_pending()
        super().zero_grad(set_to_none)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._drop_pending()

    def _full_precision(self) -> AbstractContextManager[Any]:
        devices = (parameter.device.type for group in self.param_groups for parameter in group["params"])
        return torch.autocast(next(devices, "cpu"), enabled=False)

    @staticmethod
    def _require_finite(batch: Batch) -> list[float]:
        norms = finite_norms(batch.means.get("gradient", {}), "gradient")
        for statistic, tree in batch.means.items():
            if statistic != "gradient":
                finite_norms(tree, "gradient's statistic")
        return norms

    def _pending_batch(self, *, before_step: bool) -> tuple[Batch | None, list[Slot]]:
        """The batch that `.grad` still stands for, if any, and the parameters that have a gradient."""
        if self._pending is None:
            return None, []
        batch, watch = self._pending
        slots = [slot for slot in self._slots() if slot.name in watch and slot.parameter.grad is not None]
        norms = finite_norms({slot.name: slot.grad for slot in slots}, "gradient")
        if watch.was_cleared(norms, before_step=before_step):
            self._drop_pending()
            return None, []
        if watch.saw_ordinary_backward:
            raise ExgradError(
                "An ordinary backward() has added to .grad since optimizer.backward(losses), so the "
                "statistics no longer describe it. Call zero_grad(), and add any penalty to each loss."
            )
        return batch, slots

    @torch.no_grad()
    def _record(self, earlier: Batch | None, batch: Batch, *, was_zero: bool | None) -> None:
        """Add `batch` to the pending one, whose mean gradient lives in `.grad`."""
        slots = self._slots()
        if earlier is not None:
            assert self._pending is not None
            standing = [slot for slot in slots if slot.name in self._pending[1]]
            for slot in standing:
                if slot.parameter.grad is None:
                    earlier.forget(slot.name)
            earlier.means["gradient"] = {s.name: s.grad for s in standing if s.parameter.grad is not None}
            earlier.extend(batch)
            batch = earlier
        gradient = batch.means.pop("gradient")
        for slot in slots:
            if slot.name in gradient:
                slot.parameter.grad = _laid_out_like(slot.parameter, gradient[slot.name])
            elif slot.parameter.requires_grad:
                slot.parameter.grad = None
        if was_zero is None:
            was_zero = not any(finite_norms(gradient, "gradient"))
        self._drop_pending()
        self._pending = batch, GradWatch({s.name: s.parameter for s in slots if s.name in gradient}, was_zero)
        self._backward_calls += 1

    def _drop_pending(self) -> None:
        self._step_was_refused = False
        if self._pending is not None:
            self._pending[1].close()
            self._pending = None

    def _descend(self, slots: list[Slot], directions: list[Tensor], scale: float = 1) -> None:
        for options, members in by_group(slots):
            parameters, lr = [slots[member].parameter for member in members], float(options["lr"])
            if options["weight_decay"]:
                torch._foreach_mul_(parameters, 1 - lr * options["weight_decay"])
            torch._foreach_add_(parameters, [directions[member] for member in members], alpha=-lr * scale)


def by_group(slots: list[Slot]) -> list[tuple[dict[str, Any], list[int]]]:
    """Each parameter group, with the positions of its members in `slots`."""
    groups: dict[int, tuple[dict[str, Any], list[int]]] = {}
    for position, slot in enumerate(slots):
        groups.setdefault(id(slot.options), (slot.options, []))[1].append(position)
    return list(groups.values())


def used(tree: Any, g: Gradients) -> Tree:
    """`tree` in the precision of statistics, without the parameters that the losses do not depend on."""
    unused = set(g.unused_parameters)
    return {name: value.to(wide(value.dtype)) for name, value in tree.items() if name not in unused}


def used_sides(pairs: Any, g: Gradients) -> dict[str, Tree]:
    """A tree of pairs as the statistics "left" and "right". A parameter may have None for its pair."""
    return {
        side: used({name: pair[position] for name, pair in pairs.items() if pair is not None}, g)
        for position, side in enumerate(("left", "right"))
    }


def _refuse_float16(parameters: Tree) -> None:
    for name, parameter in parameters.items():
        if parameter.dtype == torch.float16:
            raise ExgradError(
                f"{name} is stored in float16, where the square of a gradient below 2e-4 is zero and the step "
                "would blow up. Keep the parameters in float32, and run the model under bfloat16 autocast."
            )


def _losses_and_outputs(result: Any) -> tuple[Tensor | None, Tensor | None]:
    if isinstance(result, tuple | list) and len(result) == 2:
        return result[0], result[1]
    return result, None


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    if (gradient.dtype, gradient.stride()) == (parameter.dtype, parameter.stride()):
        return gradient
    return torch.empty_like(parameter).copy_(gradient)
