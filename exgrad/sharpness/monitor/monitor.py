"""The monitor itself: which steps it measures, and what it keeps of them."""

import copy
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from exgrad.checks import describe, require_count, require_state
from exgrad.data import Group, Ranks, require_same_weights
from exgrad.data.layers import Layers, chosen_parameters
from exgrad.eager import eager
from exgrad.errors import ExgradError, warn
from exgrad.sharpness.flat import FlatWeights, require_measurable
from exgrad.sharpness.monitor.edge import BatchHessian, edge_readings
from exgrad.sharpness.monitor.hessian import LastingProducts
from exgrad.sharpness.monitor.history import ReadingsTable
from exgrad.sharpness.monitor.panel import draw
from exgrad.sharpness.monitor.readings import Readings
from exgrad.sharpness.monitor.statistics import RunningNoise
from exgrad.sharpness.monitor.step import Call, MeasuredStep
from exgrad.sharpness.monitor.step_ends import GradientLife, follow_optimizers, weight_norms
from exgrad.streaming import Shards

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
_STATE_KEYS = "calls", "history", "noise", "eigenvector", "shapes"
_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag


class Monitor:
    """The gradient noise scale and other per-example statistics, for any training loop and any optimizer.

    The noise scale is tr Cov(g) / ‖E g‖². The monitor changes nothing in the run, the random numbers included.

    Args:
        every: measure the first step, and each so many after it.
        layers: keep the gradients to these modules, classes of modules, parameters or names.
        accumulation: how many calls of ``observe`` make one step. A step ends sooner if the weights move or
            ``.grad`` is cleared, as at an epoch's end.
        horizon: the running estimates fade by a factor of e over so many measured examples.
        sharpness_every: at each so many steps, add the top eigenvalue of the step's Hessian.
        optimizer: adds that eigenvalue as this optimizer preconditions it, and the bounds that its rate sets.
        mixing: as in ``exgrad.gradients``, for a batch norm in training mode.
        group: the ranks that train one model. Each makes every call, and gets the readings of the joined batch.
            Under FSDP2 they are those that the model is sharded over.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> monitor = Monitor(model)
    >>> losses = model(torch.tensor([[1.0], [3.0]]))  # the gradients are 1 and 3
    >>> readings = monitor.observe(losses, rows=[17, 4])
    >>> losses.mean().backward()
    >>> round(readings["noise_scale"], 3), readings["norm/max"], readings["largest_row/1"]
    (0.667, 3.0, 4.0)
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        every: int = 1,
        layers: Layers = None,
        accumulation: int = 1,
        horizon: int = 10_000,
        sharpness_every: int | None = None,
        optimizer: Optimizer | None = None,
        mixing: Literal["exact", "split"] = "split",
        group: Group = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ExgradError(f"model is {describe(model)}, which has no layers. Pass a torch.nn.Module.")
        if not isinstance(optimizer, Optimizer | None):
            raise ExgradError(
                f"optimizer is {describe(optimizer)}, which has no rate. Pass a torch optimizer."
            )
        if mixing not in ("exact", "split"):
            raise ExgradError(f"mixing is {mixing!r}. Pass 'exact' or 'split'.")
        self._every = require_count(every, "every")
        self._accumulation = require_count(accumulation, "accumulation")
        self._sharpness_every = (
            0 if sharpness_every is None else require_count(sharpness_every, "sharpness_every")
        )
        self._model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        self._optimizer, self._mixing, self._group = optimizer, mixing, group
        # By name, since moving or loading the model may replace the tensors.
        self._names = None if layers is None else list(chosen_parameters(self._model, layers))
        self._ranks, self._is_sharded = Ranks(), False  # known from the first batch on
        trainable = self._trainable()
        if self._sharpness_every or not Shards([*trainable.values()]):
            require_measurable(trainable)

        self._calls = 0  # a shorter step counts as a whole one
        self._history = ReadingsTable()
        self._noise = RunningNoise(require_count(horizon, "horizon"))
        self._eigenvectors: dict[str, Any] = {}
        self._weights_compared = False
        self._may_wait = True  # for the user's backward pass
        self._step: MeasuredStep | None = None  # the measured one that is under way
        self._call: Call | None = None  # its last batch, until that is added
        self._gradient: GradientLife | None = None  # since the last batch of any step that is under way
        self._weights: list[float] = []  # their norms at that batch

    @property
    @eager
    def will_measure(self) -> bool:
        """Whether the next ``observe`` takes gradients, so that a compiled model must run eagerly for it.

        >>> monitor = Monitor(model := nn.Linear(1, 1), every=2)
        >>> monitor.will_measure, bool(monitor.observe(model(torch.ones(2, 1)))), monitor.will_measure
        (True, True, False)
        """
        self._catch_up()
        return self._measures(self._calls // self._accumulation)

    def observe(self, losses: Tensor, rows: Tensor | Sequence[int] | None = None) -> dict[str, float]:
        """Call it before ``backward()``, with one loss per example. ``rows`` numbers them in the data set.

        Returns a flat dict of floats, which is empty unless this call completes a measured step. Read it after
        ``backward()`` if you can: the gradients then come from that pass, and not from one of their own. The last
        dict of a step that ends early is filled by ``optimizer.step()``. A call under ``no_grad`` does not count.
        """
        # The compiler reads a dict's entries directly, so it must get one that is filled already.
        return self._observe(losses, rows, may_wait=not torch.compiler.is_dynamo_compiling())

    def history(self) -> "pd.DataFrame":
        """One row for each measured step, and one column for each key. What a step did not measure is NaN."""
        self._catch_up_alone()
        return self._history.frame()

    def plot(self) -> "Figure":
        """The history as one panel. It needs Matplotlib."""
        return draw(self.history())

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs. Like ``.grad``, a step that is half accumulated is left out."""
        self._catch_up_alone()
        noise = copy.copy(self._noise)
        noise.move_to([] if self._is_sharded else weight_norms(self._trainable().values()))
        return {
            "format_version": FORMAT_VERSION,
            "calls": self._calls,
            "history": self._history.state_dict(),
            "noise": noise.state_dict(),
            "eigenvector": self._eigenvectors.get("sharpness"),
            "other_eigenvectors": {key: v for key, v in self._eigenvectors.items() if key != "sharpness"},
            "shapes": self._shapes(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from where ``state_dict()`` was called."""
        require_state(state_dict, FORMAT_VERSION, _STATE_KEYS, "Monitor")
        if state_dict["shapes"] != self._shapes():
            raise ExgradError(
                "This state is that of a monitor of other parameters. Build the model, and pass layers=, as they "
                "were when it was saved."
            )
        self._catch_up_alone()
        self._step = self._call = self._gradient = None
        self._calls = state_dict["calls"]
        self._eigenvectors = dict(state_dict.get("other_eigenvectors", {}))
        self._eigenvectors["sharpness"] = state_dict["eigenvector"]
        self._history = ReadingsTable(state_dict["history"])
        self._noise.load_state_dict(state_dict["noise"])

    @eager
    def _observe(self, losses: Tensor, rows: Any, may_wait: bool) -> dict[str, float]:
        if not torch.is_grad_enabled():
            return {}
        is_measured = self.will_measure
        number, part = divmod(self._calls, self._accumulation)
        if is_measured or self._accumulation > 1:
            trainable = self._trainable()
            shards = Shards([*trainable.values()])
            self._ranks, self._is_sharded = Ranks(shards.group if shards else self._group), bool(shards)
            self._weights = weight_norms(trainable.values())
            follow_optimizers(self, Monitor._at_optimizer)
        if is_measured:
            step = self._step or MeasuredStep(number)
            self._call, self._step = self._measure(step, trainable, losses, rows), step
        if self._accumulation > 1:
            self._gradient = GradientLife([*trainable.values()][-1], is_first=part == 0)
        self._calls += 1
        if self._step is None or self._call is None:
            return {}
        readings, stream = self._step.readings, self._call.stream
        is_last = part == self._accumulation - 1
        stream.open(self._catch_up if self._is_sharded and is_last else None)
        # Joining the ranks cannot wait for a reader, since only one of them may come to read.
        if not (may_wait and self._may_wait) or (is_last and self._ranks.size > 1 and not self._is_sharded):
            self._catch_up()
        elif is_last:
            readings["step"] = float(number)
            return Readings(readings, lambda: self._fill(readings))
        return readings

    def _measure(self, step: MeasuredStep, trainable: dict[str, Tensor], losses: Tensor, rows: Any) -> Call:
        ranks = self._ranks
        with ranks.together():
            call = Call(losses, rows, self._watched(trainable), self._mixing)
            if not (self._weights_compared or self._is_sharded):
                require_same_weights(trainable, ranks, exact=False)
                self._weights_compared = True
            step.readings = {}
            if self._wants_sharpness(step.number):
                if self._accumulation > 1:
                    step.lasting = step.lasting or LastingProducts(self._model, self._accumulation)
                hessian = BatchHessian(losses, FlatWeights(trainable, ranks), step.lasting, self._optimizer)
                if step.lasting:
                    call.hessian = hessian
                else:  # now, since the backward pass frees the graph
                    step.readings |= edge_readings([hessian], self._eigenvectors)
        self._noise.move_to(ranks.gather_objects(self._weights)[0])
        return call

    def _fill(self, readings: dict[str, float]) -> None:
        if self._step is None or self._call is None or self._step.readings is not readings:
            return
        if self._is_sharded:
            raise ExgradError(
                "The readings were read before backward(), but under FSDP2 they come from that pass, in which all "
                "ranks take part. Read them after it."
            )
        self._catch_up()

    def _at_optimizer(self, optimizer: Optimizer) -> None:
        if self._gradient is not None or (self._call is not None and not self._call.stream.is_done):
            held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            if not held.isdisjoint(map(id, self._model.parameters())):
                self._catch_up()

    def _catch_up_alone(self) -> None:
        """For a call that only some ranks may make."""
        if self._ranks.size == 1:
            self._catch_up()

    def _catch_up(self) -> None:
        """Add the last batch to its step, and finish that if it has ended."""
        call, self._call = self._call, None
        began_anew = has_ended = False
        if self._gradient is not None:
            mine = self._gradient.take_new_beginning(), self._gradient.was_cleared() or self._has_moved()
            began_anew, has_ended = map(any, zip(*self._ranks.gather_objects(mine), strict=True))
        if began_anew:  # so the last batch was the first of the next step
            number = (self._calls - 1) // self._accumulation + 1
            self._finish()
            self._calls = number * self._accumulation + 1
            self._step = MeasuredStep(number) if self._measures(number) else None
        if call is not None and self._step is not None:
            try:
                if not call.stream.is_done and self._has_moved():
                    call.stream.cancel()
                    raise ExgradError("The weights moved before a backward pass came through its losses.")
                self._step.add(call)
            except ExgradError as error:
                self._may_wait = False
                warn(f"The monitor has left out one batch, and now takes its own pass. {error}", UserWarning)
        if has_ended or self._calls % self._accumulation == 0:
            self._calls += -self._calls % self._accumulation
            self._gradient = None
            self._finish()

    def _finish(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        readings = step.readings
        readings["step"] = float(step.number)
        sample = step.sample(self._ranks) if step.tables else None
        if sample is not None and len(sample.losses):
            self._noise.add(sample)
            if self._wants_sharpness(step.number) and None not in step.hessians:
                readings |= edge_readings([*filter(None, step.hessians)], self._eigenvectors)
            readings |= sample.readings() | self._noise.readings(len(sample.losses))
        elif sample is not None:  # as a Poisson draw may be
            readings["examples"] = 0.0
        self._history.append(readings)

    def _measures(self, step: int) -> bool:
        return step % self._every == 0 or self._wants_sharpness(step)

    def _wants_sharpness(self, step: int) -> bool:
        return bool(self._sharpness_every) and step % self._sharpness_every == 0

    def _has_moved(self) -> bool:
        trainable = self._trainable().values()
        # An embedding with max_norm changes in every forward pass.
        embeddings = (module for module in self._model.modules() if isinstance(module, _EMBEDDINGS))
        restless = {id(module.weight) for module in embeddings if module.max_norm}
        pairs = zip_longest(trainable, weight_norms(trainable), self._weights)
        return any(now != before and id(parameter) not in restless for parameter, now, before in pairs)

    def _trainable(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        if not found:
            require_measurable(found)
        return dict(zip(found, Shards([*found.values()]).sharded, strict=True))

    def _watched(self, trainable: dict[str, Tensor]) -> dict[str, Tensor]:
        return trainable if self._names is None else {n: trainable[n] for n in self._names if n in trainable}

    def _shapes(self) -> dict[str, list[int]]:
        watched = self._watched(dict(self._model.named_parameters()))
        return {name: list(parameter.shape) for name, parameter in watched.items()}
