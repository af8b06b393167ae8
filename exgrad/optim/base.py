"""The base class of the optimizers on losses: it gathers a batch's statistics, checks them, and takes the step."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from exgrad import Gradients
from exgrad.checks import working_dtype
from exgrad.data import Group
from exgrad.eager import eager
from exgrad.errors import ExgradError
from exgrad.optim.engine import checkpoint, rules
from exgrad.optim.engine.batch import Batch, Law
from exgrad.optim.engine.changes import Factors
from exgrad.optim.engine.examples import CallersPass, Reading, ReducedExamples
from exgrad.optim.engine.peaks import Peaks, described, require_finite
from exgrad.optim.engine.pending import Pending
from exgrad.optim.engine.slots import Slot, Tree, local, slots_of
from exgrad.optim.engine.subclasses import StatisticsTrial, checked_directions, is_ours
from exgrad.optim.engine.team import Team, joined, joined_as_averaged
from exgrad.streaming import registered

Closure = Callable[[], Tensor | tuple[Tensor, Tensor] | None]
_EMPTY = "The batch is empty on every rank, so it has no mean gradient. Skip this step."


class PerExampleOptimizer(Optimizer):
    """A subclass states its `statistics` of the examples' gradients, and the `directions` that follow from them.

    It gets `backward`, `reduce`, accumulation, ranks, weight decay, checks and `state_dict`. Further keywords are
    its hyper-parameters, which each parameter group may set for itself. `weight_decay` is decoupled:
    θ ← (1 − lr · weight_decay) θ. `mixing` is as in `exgrad.gradients`. `group` is a process group, or True for the
    default one, whose ranks train one model together; False keeps a rank on its own.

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

    _rules: ClassVar[dict[str, rules.Rule]] = {
        "lr": rules.NON_NEGATIVE,
        "weight_decay": rules.NON_NEGATIVE,
        "mixing": rules.shared(rules.one_of("exact", "split")),
    }
    # Whether the step follows the sum of the gradients, as in the AdaGrad family, or their mean.
    _follows_sum = False
    # Whether the one statistic is "square", the second moment, which is taken layer by layer and can be sharded.
    _is_diagonal = False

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
        defaults = {"lr": lr, "weight_decay": weight_decay, "mixing": mixing, **options}
        rules.initialize(self, params, self._rules, defaults | checkpoint.signature(self))
        # These have no default in the class, so a wrapper that subclasses ours, as Lightning's does, shares them.
        self._team, self._probe, self._pending = Team(group), StatisticsTrial(), Pending(self._parameters())
        self._team.ranks(self)

    def statistics(self, g: Gradients) -> Mapping[str, Any]:
        """What the update needs to know of some examples, by name. Results of `g` are dicts by `slot.name`.

        Each statistic is a mean over the examples, as such a dict or as one tensor, and is averaged over calls and
        ranks. A `Gradients` is kept as it is. If `.grad` is clipped, each is scaled as if `g` had been.
        """
        raise NotImplementedError(f"{type(self).__name__} must define statistics(g).")

    def directions(self, batch: Batch, slots: list[Slot]) -> Iterable[Tensor]:
        """Advance each slot's state, and give its d for θ −= lr · d, which is as a rule a function of `slot.grad`.

        `batch[name]` is a statistic of all `batch.size` examples of the step; for a `Gradients`, a list of them.
        """
        raise NotImplementedError(f"{type(self).__name__} must define directions(batch, slots).")

    @eager
    def reduce(self, losses: Tensor, outputs: Tensor | None = None) -> Tensor:
        """`losses.mean()`, for code that calls `backward()` itself. That pass also gathers the statistics.

        It adds to `.grad` what the plain mean would. Several passes add up to one larger batch, in which each
        example counts as much as it does in `.grad`. Without a pass, nothing happens.
        """
        if isinstance(losses, Tensor) and not (losses.requires_grad and torch.is_grad_enabled()):
            return losses.mean()
        watcher = CallersPass(self._examples(losses, outputs), self._request, self._pending)
        mean = losses.mean()
        registered(mean.register_hook, watcher)
        return mean

    @eager
    def backward(
        self, losses: Tensor, outputs: Tensor | None = None, *, retain_graph: bool | None = None
    ) -> None:
        """`reduce` and a backward pass, which leaves the mean gradient in `.grad` of these parameters alone.

        Calls between two steps add up to one larger batch. With `group=`, every rank makes each call. By default
        the pass frees the graph if that has activation checkpoints, and otherwise keeps it.
        """
        ranks = self._team.ranks(self)
        with ranks.together():
            examples = self._examples(losses, outputs)
            earlier = self._pending.before_pass("backward", examples.parameters)
            read = examples.start("backward", self._request, earlier)
            with examples.hooks:
                gradient = examples.take_pass(retain_graph)
            batch = read()
            if earlier.refusal:  # only now, since under FSDP2 the other ranks need this one in the pass
                raise ExgradError(earlier.refusal)
            require_finite(described(gradient, batch.means))
            if self._team.check_replicas(ranks, examples.parameters):
                batch, gradient = joined(batch, gradient, ranks, examples.parameters)
            if not batch.size:
                raise ExgradError(_EMPTY)
        with torch.no_grad():
            self._pending.keep_with_mean(earlier, batch, gradient, examples.parameters)

    @eager
    def step(self, closure: Closure | None = None) -> Tensor | None:  # type: ignore[override]
        """Apply `.grad` as it stands. Returns the losses of `closure`, which may return `outputs` too.

        If it returns None, the step is on the pending batch, and none is taken if there is none.
        """
        with self._team.ranks(self).together():
            losses = None if closure is None else self._run(closure)
            # Until the step is taken. A refused one may be tried again, but no new batch adds to its own.
            self._pending.step_was_refused = True
            parameters = self._trainable()
            found = self._pending.before_step(parameters)
            if found is None:
                if (closure is not None and losses is None) or self._start_blank_if_asked():
                    return None
                raise ExgradError(
                    "step() found no per-example statistics: an ordinary loss.backward() gathers none, and step() "
                    "and zero_grad() drop them. Call optimizer.backward(losses) before each step, or give your "
                    "trainer optimizer.reduce(losses) as the loss."
                )
            batch = self._completed(*found, parameters)
            slots = [s for s in slots_of(self) if s.name in batch.names and s.parameter.grad is not None]
            self._check_step(batch, slots)
        for slot, direction in zip(slots, self._directions(batch, slots), strict=True):
            weight, lr = local(slot.parameter), float(slot.options["lr"])
            if slot.options["weight_decay"]:
                weight.mul_(1 - lr * slot.options["weight_decay"])
            weight.sub_(direction.detach(), alpha=lr * batch.size if self._follows_sum else lr)
        self._pending.reset(self._parameters())
        return losses

    def zero_grad(self, set_to_none: bool = True) -> None:
        """It drops the statistics of a pending batch too."""
        super().zero_grad(set_to_none)
        self._pending.reset({})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """A group with an invalid hyper-parameter is refused."""
        rules.add_group(self, param_group, self._rules, self._check_groups)

    def state_dict(self) -> dict[str, Any]:
        """It has a `format_version`, and loads with `weights_only=True`."""
        return checkpoint.save(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As it leaves `.grad` alone, so it does a batch that is being accumulated."""
        checkpoint.load(self, state_dict, self._rules, self._state_dtype)

    def __getstate__(self) -> dict[str, Any]:
        ours = {name: getattr(self, name) for name in ("_team", "_probe", "_pending")}
        return super().__getstate__() | ours

    def _examples(self, losses: Tensor, outputs: Tensor | None) -> ReducedExamples:
        return ReducedExamples(
            losses, outputs, self._trainable(), self._option("mixing"), self._team.ranks(self)
        )

    def _request(self, examples: ReducedExamples) -> Reading:
        """Before the backward pass, ask for what the statistics need."""
        if self._is_batch_form():
            return Batch().scaled
        if self._is_diagonal and is_ours(self.statistics):
            squares, laws = examples.second_moment(), {"square": Law(2, is_entrywise=True)}
            return lambda hooks: Batch(means={"square": squares()}, laws=laws).scaled(hooks)
        gradients = examples.gradients()
        return lambda hooks: self._measure(gradients(), hooks, examples)

    def _measure(self, g: Gradients, hooks: Factors, examples: ReducedExamples) -> Batch:
        """The statistics of gradients that are at hand all at once."""
        hooked = Batch.of({"g": g}, g).scaled(hooks)
        (g,) = hooked["g"]
        with torch.no_grad(), self._full_precision():
            batch = Batch.of(self.statistics(g), g)
            laws = self._probe.laws(self.statistics, g, batch, examples)
        return replace(batch, laws=laws | batch.laws, masked=hooked.masked, refusal=hooked.refusal)

    def _run(self, closure: Closure) -> Tensor | None:
        calls = self._pending.calls
        with torch.enable_grad():
            result: Any = closure()
            is_pair = isinstance(result, tuple | list) and len(result) == 2
            losses: Tensor | None = result[0] if is_pair else result
            # The closure may have run the backward pass already, as is the habit with torch's optimizers.
            if losses is not None and calls == self._pending.calls:
                self.backward(losses, result[1] if is_pair else None)
        return losses

    def _completed(self, batch: Batch, peaks: Peaks, parameters: Tree) -> Batch:
        """The statistics of all ranks' examples, whose mean gradient is `.grad`, with these `peaks`."""
        if self._pending.route == "reduce":
            ranks = self._team.ranks(self)
            if self._team.check_replicas(ranks, parameters):
                batch = joined_as_averaged(batch, peaks, ranks, parameters)
            batch = replace(batch, weight=batch.weight * batch.size)
        batch = batch.with_weight(1.0)
        if batch.refusal or not batch.size:
            raise ExgradError(batch.refusal or _EMPTY)
        if strays := [name for name, peak in peaks.items() if peak and name not in batch.names]:
            raise ExgradError(
                f"{strays[0]} has a gradient but no statistics: none of the losses depends on it. Call zero_grad() "
                "before each step, and add any other term to each loss."
            )
        return replace(batch, size=1) if self._is_batch_form() else batch

    def _check_step(self, batch: Batch, slots: list[Slot]) -> None:
        """Raise now, while nothing has changed, if the step cannot be taken."""

    def _directions(self, batch: Batch, slots: list[Slot]) -> list[Tensor]:
        with torch.no_grad(), self._full_precision():
            return checked_directions(self.directions(batch, slots), slots)

    def _parameters(self) -> Tree:
        return {slot.name: slot.parameter for slot in slots_of(self)}

    def _trainable(self) -> Tree:
        self._check_groups()
        parameters = {name: p for name, p in self._parameters().items() if p.requires_grad}
        if halves := [name for name, parameter in parameters.items() if parameter.dtype == torch.float16]:
            raise ExgradError(
                f"{halves[0]} is stored in float16, where the square of a gradient below 2e-4 is zero and the step "
                "would blow up. Keep the parameters in float32, and run the model under autocast."
            )
        return parameters

    def _check_groups(self) -> None:
        takes_shards = self._is_diagonal and is_ours(self.statistics) and is_ours(self.directions)
        rules.check_groups(self, self._rules, takes_shards)

    def _option(self, name: str) -> Any:
        return self.param_groups[0][name]

    def _is_batch_form(self) -> bool:
        """Whether the method sees the mean gradient as its one example."""
        return "per_example" in self._rules and not self._option("per_example")

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler reads this before it steps."""
        if self._pending.route == "backward":
            self._pending.step_was_refused = True
            raise ExgradError(
                "GradScaler cannot follow optimizer.backward(), which refuses the overflows that a scaler expects. "
                "Call scaler.scale(optimizer.reduce(losses)).backward() instead."
            )
        return False

    def _state_dtype(self, key: str, saved: Tensor, parameter: Tensor) -> torch.dtype:
        return working_dtype(parameter.dtype) if is_ours(self.directions) else saved.dtype

    def _blank_state(self, slot: Slot) -> dict[str, Any]:
        """State with the keys and shapes that steps would leave, and the effect of none."""
        raise NotImplementedError

    def _start_blank_if_asked(self) -> bool:
        slots = checkpoint.slots_to_start(self)
        if is_ours(self.directions):
            self.state.update({slot.parameter: self._blank_state(slot) for slot in slots})
        elif slots:
            # Only a step shows what a subclass keeps. Like torch's optimizers, it takes one on gradients of zero.
            with torch.enable_grad():
                total = torch.stack([slot.parameter.sum().to(slots[0].grad) for slot in slots]).sum()
                examples = self._examples(total.repeat(2) * 0, None)
            read = examples.start("backward", self._request, Batch())
            with examples.hooks:
                examples.take_pass(retain_graph=False)
            self._directions(read(), slots)
        return bool(slots)

    def _full_precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.param_groups[0]["params"][0].device.type, enabled=False)
