"""One pass over the data: what the model, as it stands, makes of every example."""

from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.checks import working_dtype
from exgrad.data import Batch, Runner
from exgrad.data.layers import chosen_parameters
from exgrad.errors import ExgradError
from exgrad.mislabel.signals.inputs import InputProbe
from exgrad.mislabel.signals.tasks import Task
from exgrad.store.sketches import sketches_and_norms


class Checkpoint(NamedTuple):
    """One row per example, in data set order."""

    labels: Tensor
    logits: Tensor  # see `Reading`
    norms: Tensor  # of the parameter gradients
    sketches: Tensor  # of the same
    logit_slopes: Tensor  # input gradient of the given label's logit
    loss_slopes: Tensor
    slope_counts: Tensor
    rivals: Tensor  # no columns but for tokens
    points: Tensor  # no columns unless asked for
    classes: Tensor  # how many the model tells apart


class Resolution(NamedTuple):
    sketch_dim: int
    max_features: int | None
    seed: int


def measure(runner: Runner, task: Task, resolution: Resolution, *, with_points: bool) -> Checkpoint:
    def widened(batch: Batch) -> list[Tensor]:
        values = _measure_batch(runner, task, batch, resolution, with_points)
        return [one.to(working_dtype(one.dtype)) if one.is_floating_point() else one for one in values]

    with runner.measuring():
        return Checkpoint(*runner.collect(widened))


def _measure_batch(
    runner: Runner, task: Task, batch: Batch, resolution: Resolution, with_points: bool
) -> Checkpoint:
    count = len(batch.rows)
    probe = InputProbe(batch.inputs, count, resolution.seed)
    with probe.watching(runner.model):
        losses, outputs = runner.forward(batch._replace(inputs=probe.inputs))
    labels, logits, support, rivals = task.read(outputs, batch.targets, losses, runner.loss)
    _require_finite(logits, "output", batch)
    _require_finite(losses, "loss", batch)

    parameters = chosen_parameters(runner.model, None)
    sketches, norms = sketches_and_norms(losses, parameters, resolution.sketch_dim, resolution.seed)
    logit_slopes, counts = probe.gradients(support, resolution.max_features)
    loss_slopes = logit_slopes if support is losses else probe.gradients(losses, resolution.max_features)[0]
    for values in (norms, logit_slopes, loss_slopes):
        _require_finite(values, "gradient", batch)
    none = logits[:, :0]
    return Checkpoint(
        labels,
        logits,
        norms,
        sketches,
        logit_slopes,
        loss_slopes,
        counts,
        none.long() if rivals is None else rivals,
        probe.points() if with_points else none,
        torch.full((count,), task.classes(outputs)),
    )


def _require_finite(values: Tensor, what: str, batch: Batch) -> None:
    broken = ~values.detach().reshape(len(values), -1).isfinite().all(1) if values.numel() else None
    if broken is not None and broken.any():
        raise ExgradError(
            f"The {what} of example {int(batch.rows[broken.cpu()][0])} is not finite: its input holds NaN or "
            "infinity, or training has diverged. Mend the input or lower the learning rate. "
            "This checkpoint was not recorded."
        )
