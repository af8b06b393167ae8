"""The monitor itself: which steps it measures, and what it keeps of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from exgrad.checks import describe, require_count, require_format_version
from exgrad.data import Group, Ranks, require_same_weights
from exgrad.data.layers import Layer, chosen_parameters
from exgrad.eager import eager
from exgrad.errors import ExgradError, warn
from exgrad.sharpness.flat import FlatWeights, require_measurable
from exgrad.sharpness.monitor.edge import stability_bound, top_eigenpair
from exgrad.sharpness.monitor.history import History
from exgrad.sharpness.monitor.noise import RunningNoise
from exgrad.sharpness.monitor.panel import draw
from exgrad.sharpness.monitor.readings import Readings
from exgrad.sharpness.monitor.sample import Sample, checked_rows
from exgrad.training.watch import Watch

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

FORMAT_VERSION = 1


class Monitor:
    """The gradient noise scale and other per-example statistics, for any training loop and any optimizer.

    It changes nothing in the run, the random numbers included.

    Args:
        every: measure the first step, and each so many after it.
        layers: keep the gradients to these modules, classes of modules, parameters or names.
        accumulation: how many calls of ``observe`` make one step.
        horizon: the running estimates fade by a factor of e over so many measured examples.
        sharpness_every: at each so many steps, add the top eigenvalue of the batch's Hessian.
        optimizer: adds the bound that its present rate sets on that eigenvalue.
        mixing: as in :func:`exgrad.gradients`, for a batch norm in training mode.
        group: the ranks that train one model. Each makes every call, and gets the readings of the joined batch.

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
        layers: Layer | Iterable[Layer] | None = None,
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
        self._horizon = require_count(horizon, "horizon")
        self._sharpness_every = (
            0 if sharpness_every is None else require_count(sharpness_every, "sharpness_every")
        )
        self._model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        self._optimizer, self._mixing, self._group = optimizer, mixing, group
        # By name, since moving or loading the model may replace the tensors.
        self._names = None if layers is None else list(chosen_parameters(self._model, layers))
        require_measurable(self._trainable())

        self._calls, self._history, self._noise = 0, History(), RunningNoise(self._horizon)
        self._eigenvector: Tensor | None = None
        self._weights_compared = False
        self._sample: Sample | None = None  # the examples of this step so far
        self._watch: Watch | None = None  # of the last measured call
        self._unsettled: partial[None] | None = None

    def observe(self, losses: Tensor, rows: Tensor | Sequence[int] | None = None) -> dict[str, float]:
        """Call it before ``backward()``, with one loss per example. ``rows`` numbers them in the data set.

        Returns a flat dict of floats, which is empty unless this call completes a measured step. Read it after
        ``backward()`` if you can: the gradients then come from that pass, and not from one of their own.
        A call under ``no_grad``, as in evaluation, does not count.
        """
        # The compiler reads a dict's entries directly, so it must get one that is filled already.
        return self._observe(losses, rows, may_wait=not torch.compiler.is_dynamo_compiling())

    @eager
    def _observe(
        self, losses: Tensor, rows: Tensor | Sequence[int] | None, may_wait: bool
    ) -> dict[str, float]:
        if not torch.is_grad_enabled():
            return {}
        self._settle()
        step, part = divmod(self._calls, self._accumulation)
        wants_sharpness = bool(self._sharpness_every) and step % self._sharpness_every == 0
        if step % self._every and not wants_sharpness:
            self._calls += 1
            return {}

        ranks, is_last = Ranks(self._group), part == self._accumulation - 1
        with ranks.together():
            trainable = self._trainable()
            # A collective cannot wait for a reader, since only one rank may come to read.
            watch = Watch(
                losses, self._watched(trainable), self._mixing, self._watch if ranks.size == 1 else None
            )
            numbers = checked_rows(rows, len(losses))
            if not self._weights_compared:
                require_same_weights(trainable, ranks, exact=False)
                self._weights_compared = True
            known = {"step": float(step)}
            if wants_sharpness and is_last:
                known |= self._sharpness(losses, FlatWeights(trainable, ranks))
        self._calls, self._watch = self._calls + 1, watch
        if part == 0:
            self._sample = None
        readings = Readings(known, self._settle) if is_last else None
        self._unsettled = partial(self._add, watch, numbers, _fingerprint(trainable), readings)
        waits = may_wait and watch.is_waiting
        if not waits:
            self._settle()
        return {} if readings is None else readings if waits else dict(readings)

    def history(self) -> "pd.DataFrame":
        """One row for each measured step, and one column for each key. What a step did not measure is NaN."""
        self._settle()
        return self._history.frame()

    def plot(self) -> "Figure":
        """The history as one panel. It needs Matplotlib."""
        return draw(self.history())

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs. Like ``.grad``, a step that is half accumulated is left out."""
        self._settle()
        self._noise.move_to(_fingerprint(self._trainable()))
        return {
            "format_version": FORMAT_VERSION,
            "calls": self._calls,
            "history": self._history.state_dict(),
            "noise": self._noise.state_dict(),
            "eigenvector": self._eigenvector,
            "shapes": self._shapes(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping):
            state_dict = {}
        require_format_version(state_dict.get("format_version"), FORMAT_VERSION, "This state")
        if not state_dict.keys() >= {"format_version", "calls", "history", "noise", "eigenvector", "shapes"}:
            raise ExgradError("This is not the state of a monitor. Load the result of Monitor.state_dict().")
        if state_dict["shapes"] != self._shapes():
            raise ExgradError(
                "This state is that of a monitor of other parameters. Build the model, and pass layers=, as they "
                "were when it was saved."
            )
        self._settle()
        self._calls, self._eigenvector = state_dict["calls"], state_dict["eigenvector"]
        self._history, self._sample = History(state_dict["history"]), None
        self._noise.load_state_dict(state_dict["noise"])

    def _trainable(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._model.named_parameters() if p.requires_grad}

    def _watched(self, trainable: dict[str, Tensor]) -> dict[str, Tensor]:
        return trainable if self._names is None else {n: trainable[n] for n in self._names if n in trainable}

    def _shapes(self) -> dict[str, list[int]]:
        watched = self._watched(dict(self._model.named_parameters()))
        return {name: list(parameter.shape) for name, parameter in watched.items()}

    def _sharpness(self, losses: Tensor, weights: FlatWeights) -> dict[str, float]:
        count = sum(weights.ranks.gather_objects(len(losses)))
        if not count:
            return {}
        value, vector = top_eigenpair(losses, count, weights, self._eigenvector)
        if not math.isfinite(value):
            return {"sharpness": math.nan}
        self._eigenvector = vector
        if self._optimizer is None:
            return {"sharpness": value}
        direction = {weights.parameters[name]: part for name, part in weights.tree(vector).items()}
        bound = stability_bound(self._optimizer, direction, count * self._accumulation)
        return {"sharpness": value, "stability_bound": bound}

    def _settle(self) -> None:
        unsettled, self._unsettled = self._unsettled, None
        if unsettled is not None:
            unsettled()

    def _add(
        self, watch: Watch, rows: list[int] | None, weights: list[float], readings: Readings | None
    ) -> None:
        """Add a call's examples to the step, and with ``readings`` complete it."""
        try:
            self._sample = Sample.of(watch.take(), rows, weights).after(self._sample)
        except ExgradError as error:
            warn(
                f"The monitor has left out one batch, and measures the next in a pass of its own. {error}",
                UserWarning,
            )
        if readings is None:
            return
        sample, self._sample = self._sample, None
        if sample is not None and (sample := sample.joined(Ranks(self._group))).count:
            self._noise.add(sample)
            readings.update(sample.readings() | self._noise.readings(sample.count))
        self._history.append(readings)


def _fingerprint(parameters: Mapping[str, Tensor]) -> list[float]:
    """It tells whether the weights have moved. Version counters miss writes through ``.data``."""
    tensors = [parameter.detach() for parameter in parameters.values()]
    norms = torch._foreach_norm(
        tensors, 2, torch.float32 if all(t.itemsize < 8 for t in tensors) else torch.float64
    )
    return torch.stack([norm.to(tensors[0].device) for norm in norms]).tolist()
