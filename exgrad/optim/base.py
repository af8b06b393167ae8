"""The base class of the optimizers on losses: it gathers a batch's statistics, checks them, and takes the step."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from exgrad import Gradients
from exgrad.data import Group
from exgrad.eager import eager
from exgrad.errors import ExgradError
from exgrad.optim.engine.batch import GRADIENT, Batch, Examples, Tree, used, wide
from exgrad.optim.engine.checked import CheckedOptimizer, Slot
from exgrad.optim.engine.options import MIXING, NON_NEGATIVE, Rule
from exgrad.optim.engine.pending import Pending, finite_norms
from exgrad.optim.engine.reduce import reduced
from exgrad.optim.engine.subclasses import checked_directions, is_ours, require_means
from exgrad.streaming import running_pass

Closure = Callable[[], Tensor | tuple[Tensor, Tensor] | None]


class PerExampleOptimizer(CheckedOptimizer):
    """A subclass states its `statistics` of the examples' gradients, and the `directions` that follow from them.

    It gets `backward`, `reduce`, accumulation, ranks, weight decay, checks and `state_dict`. Further keywords are
    its hyper-parameters, which each parameter group may set for itself.

    >>> class Normalized(PerExampleOptimizer):
    ...     def statistics(self, g):
    ...         return {"norm": g.norms().mean()}
    ...
    ...     def directions(self, batch, slots):
    ...         return [slot.grad / batch["norm"] for slot in slots]
    >>> weight = torch.zeros(1, requires_grad=True)
    >>> optimizer = Normalized([weight], lr=1.0)
    >>> optimizer.reduce(weight * torch.tensor([3.0, -1.0])).backward()
    >>> optimizer.step()
    >>> weight.item()  # −mean(3, −1) / mean(3, 1)
    -0.5
    """

    _rules: ClassVar[dict[str, Rule]] = {"lr": NON_NEGATIVE, "weight_decay": NON_NEGATIVE, "mixing": MIXING}
    _same_in_all_groups: ClassVar[tuple[str, ...]] = ("mixing",)
    # Whether the step follows the sum of the gradients, as in the AdaGrad family, or their mean.
    _follows_sum = False
    _means_checked = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.0,
        mixing: str = "exact",
        group: Group = None,
        **options: Any,
    ) -> None:
        super().__init__(params, group, lr=lr, weight_decay=weight_decay, mixing=mixing, **options)
        # One object with no default in the class, which a wrapper that subclasses ours, as Lightning's, then shares.
        self._pending = Pending()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_pending", Pending()).drop()

    def statistics(self, g: Gradients) -> Mapping[str, Any]:
        """What the update needs to know of some examples, by name. Results of `g` are dicts by `slot.name`.

        Each statistic is a mean over the examples, as such a dict or as one tensor, and is averaged over calls and
        ranks. A `Gradients` is kept as it is. If `g.mean()` comes as a by-product, return it as "mean_gradient".
        """
        raise NotImplementedError(f"{type(self).__name__} must define statistics(g).")

    def directions(self, batch: Batch, slots: list[Slot]) -> Iterable[Tensor]:
        """Advance each slot's state, and give its d for θ −= lr · d, which is as a rule a function of `slot.grad`.

        `batch[name]` is a statistic of all `batch.size` examples of the step; for a `Gradients`, a list of them.
        """
        raise NotImplementedError(f"{type(self).__name__} must define directions(batch, slots).")

    @eager
    def backward(self, losses: Tensor, outputs: Tensor | None = None) -> None:
        """Gather the statistics of one loss per example, and leave the mean gradient in `.grad`.

        Calls between two steps add up to one larger batch. With `group=`, every rank makes each call.
        """
        ranks, pending = self._ranks(), self._pending
        with ranks.together(), self._full_precision():
            parameters = self._trainable()
            pending.before_backward("backward")
            batch = self._batch_of(Examples(losses, outputs, parameters))
            norms = finite_norms(batch.means)
            if ranks.size > 1:
                self._compare_weights(parameters, ranks)
                batch = batch.joined(ranks, parameters)
        self._keep_unclipped(batch)
        was_zero = None if pending.batch or ranks.size > 1 else not any(norms.values())
        if pending.batch is not None:
            pending.batch.means[GRADIENT] = {n: g.to(wide(g.dtype)) for n, g in pending.grads().items()}
            batch = pending.batch + batch
        gradient = batch.means.pop(GRADIENT)
        for slot in self._slots():
            if slot.name in gradient:
                slot.parameter.grad = _laid_out_like(slot.parameter, gradient[slot.name])
            elif slot.parameter.requires_grad:
                slot.parameter.grad = None
        pending.keep(
            batch, "backward", {s.name: s.parameter for s in self._slots() if s.name in gradient}, was_zero
        )

    @eager
    def reduce(self, losses: Tensor, outputs: Tensor | None = None) -> Tensor:
        """`losses.mean()`, for code that calls `backward()` itself. That pass also gathers the statistics.

        It adds to `.grad` what the plain mean would, however that is scaled on the way, while the statistics are
        those of the unscaled losses. Several passes add up to one larger batch. Without one, nothing happens.
        """
        if isinstance(losses, Tensor) and not (losses.requires_grad and torch.is_grad_enabled()):
            return losses.mean()
        return reduced(Examples(losses, outputs, self._trainable()), self._gather)

    @eager
    def step(self, closure: Closure | None = None) -> Tensor | None:  # type: ignore[override]
        """Apply `.grad` as it stands. Returns the losses of `closure`, which may return `outputs` too.

        If it returns None, the step is on the pending batch, and none is taken if there is none.
        """
        losses, pending = None, self._pending
        with self._ranks().together():
            self._refuse_scaler()
            if closure is not None:
                calls = pending.calls
                with torch.enable_grad():
                    losses, outputs = _losses_and_outputs(closure())
                    # The closure may have run the backward pass already, as is the habit with torch's optimizers.
                    if losses is not None and calls == pending.calls:
                        self.backward(losses, outputs)
            # Until the step is taken. A refused one may be tried again, but no new batch adds to its own.
            pending.step_was_refused = True
            self._check_groups()
            norms = pending.before_step()
            if pending.batch is None:
                if (closure is not None and losses is None) or self._start_blank_if_asked():
                    return None
                raise ExgradError(
                    "step() found no per-example statistics: an ordinary loss.backward() gathers none, and step() "
                    "and zero_grad() drop them. Call optimizer.backward(losses) before each step, or give your "
                    "trainer optimizer.reduce(losses) as the loss."
                )
            batch = self._completed(pending.batch, norms) if pending.route == "reduce" else pending.batch
            slots = [s for s in self._slots() if s.name in batch.names and s.parameter.grad is not None]
            self._check_step(batch, slots)
        self._update(batch, slots)
        pending.drop()
        return losses

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pending.drop()
        super().zero_grad(set_to_none)

    def _measure(self, examples: Examples) -> Batch:
        """The statistics of these examples, with their mean gradient."""
        g = examples.gradients(self._option("mixing"))
        batch = Batch.of(self.statistics(g), g)
        is_part = self._pending.batch is not None or self._ranks().size > 1
        if is_part and not self._means_checked and not is_ours(self.statistics):
            self._means_checked = require_means(self.statistics, g, batch)
        if GRADIENT not in batch.means:
            batch.means[GRADIENT] = used(g.mean(), g)
        return batch

    def _needs_unclipped(self) -> bool:
        """Whether the update reads the mean gradient as it was before anything changed `.grad`."""
        return False

    def _check_step(self, batch: Batch, slots: list[Slot]) -> None:
        """Raise now, while nothing has changed, if the step cannot be taken."""

    def _as_seen(self, batch: Batch) -> Batch:
        """The batch that `directions` gets."""
        return batch

    def _update(self, batch: Batch, slots: list[Slot]) -> None:
        with torch.no_grad(), self._full_precision():
            batch = self._as_seen(batch)
            directions = checked_directions(self.directions(batch, slots), slots)
            scale = batch.size if self._follows_sum else 1
            for options, members in _by_group(slots):
                parameters, lr = [slots[member].parameter for member in members], float(options["lr"])
                if options["weight_decay"]:
                    torch._foreach_mul_(parameters, 1 - lr * options["weight_decay"])
                torch._foreach_add_(parameters, [directions[member] for member in members], alpha=-lr * scale)

    def _batch_of(self, examples: Examples) -> Batch:
        if not examples.is_empty:
            batch = self._measure(examples)
            batch.names = set(batch.means[GRADIENT])
            return batch
        if self._ranks().size == 1:
            raise ExgradError("The batch is empty, so it has no mean gradient. Pass at least one example.")
        return Batch(means={GRADIENT: {}})

    def _keep_unclipped(self, batch: Batch) -> None:
        if self._needs_unclipped():
            batch.means["unclipped"] = {name: mean.clone() for name, mean in batch[GRADIENT].items()}

    def _gather(self, examples: Examples) -> Tree:
        """Within the caller's backward pass. It neither waits for the device nor talks to other ranks."""
        with torch.no_grad(), self._full_precision():
            self._pending.before_backward("reduce")
            batch = self._batch_of(examples)
            self._keep_unclipped(batch)
        running_pass.when_finished(partial(self._add_reduced, batch, examples.parameters))
        return batch.means.pop(GRADIENT)

    def _add_reduced(self, batch: Batch, parameters: Tree) -> None:
        earlier = self._pending.batch
        self._pending.keep(batch if earlier is None else earlier + batch, "reduce", parameters)

    def _completed(self, batch: Batch, norms: dict[str, float]) -> Batch:
        """All ranks' examples, if `.grad`, which has these norms, can be theirs."""
        ranks = self._ranks()
        if ranks.size > 1:
            parameters = self._trainable()
            self._compare_weights(parameters, ranks)
            total = math.hypot(*norms.values())
            if not all(math.isclose(total, theirs, rel_tol=1e-5) for theirs in ranks.gather_objects(total)):
                raise ExgradError(
                    ".grad differs between the ranks, whose replicas would drift apart: reduce() leaves the averaging "
                    "to DistributedDataParallel. Wrap the model in it and run the last pass of a step outside "
                    "no_sync(), or call optimizer.backward(losses), which averages by itself."
                )
            batch = batch.joined(ranks, parameters)
        if strays := [name for name, norm in norms.items() if norm and name not in batch.names]:
            raise ExgradError(
                f"{strays[0]} has a gradient but no statistics: none of the losses that went through reduce() "
                "depends on it. Call zero_grad() before each step, and add any other term to each loss."
            )
        return batch

    def _trainable(self) -> Tree:
        self._check_groups()
        parameters = {slot.name: slot.parameter for slot in self._slots() if slot.parameter.requires_grad}
        for name, parameter in parameters.items():
            if parameter.dtype == torch.float16:
                raise ExgradError(
                    f"{name} is stored in float16, where the square of a gradient below 2e-4 is zero and the step "
                    "would blow up. Keep the parameters in float32, and run the model under autocast."
                )
        return parameters

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """It makes GradScaler hand over its scale, so that `step` can refuse it. After `reduce` there is no need."""
        return self._pending.route == "backward"

    def _refuse_scaler(self) -> None:
        if hasattr(self, "grad_scale"):
            # GradScaler removes these only after a step that succeeds.
            for name in ("grad_scale", "found_inf"):
                vars(self).pop(name, None)
            self._pending.step_was_refused = True
            raise ExgradError(
                "GradScaler cannot follow optimizer.backward(): it unscales .grad but not the statistics. "
                "Call scaler.scale(optimizer.reduce(losses)).backward() instead."
            )

    def _state_dtype(self, key: str, saved: torch.dtype, parameter: Tensor) -> torch.dtype:
        return wide(parameter.dtype) if is_ours(self.directions) else saved

    def _start_blank(self, slots: list[Slot]) -> None:
        if is_ours(self.directions):
            return super()._start_blank(slots)
        # Only a step shows what a subclass keeps. Like torch's optimizers, it takes one on gradients of zero.
        with torch.enable_grad():
            losses = (
                torch.stack([slot.parameter.sum().to(slots[0].grad) for slot in slots]).sum().repeat(2) * 0
            )
        batch = self._batch_of(Examples(losses, None, self._trainable()))
        self._keep_unclipped(batch)
        weights = [slot.parameter.detach().clone() for slot in slots]
        self._update(batch, slots)
        torch._foreach_copy_([slot.parameter.data for slot in slots], weights)  # a direction may be 0 / 0

    def _full_precision(self) -> AbstractContextManager[Any]:
        devices = (parameter.device.type for group in self.param_groups for parameter in group["params"])
        return torch.autocast(next(devices, "cpu"), enabled=False)


def _by_group(slots: list[Slot]) -> list[tuple[dict[str, Any], list[int]]]:
    """Each parameter group, with the positions of its members in `slots`."""
    groups: dict[int, tuple[dict[str, Any], list[int]]] = {}
    for position, slot in enumerate(slots):
        groups.setdefault(id(slot.options), (slot.options, []))[1].append(position)
    return list(groups.values())


def _losses_and_outputs(result: Any) -> tuple[Tensor | None, Tensor | None]:
    if isinstance(result, tuple | list) and len(result) == 2:
        return result[0], result[1]
    return result, None


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    if (gradient.dtype, gradient.stride()) == (parameter.dtype, parameter.stride()):
        return gradient
    return torch.empty_like(parameter).copy_(gradient)
