"""One pass over the data: what the model, as it stands, makes of every example."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from exgrad.checks import require_finite_rows, working_dtype
from exgrad.data import Batch, Runner
from exgrad.data.layers import chosen_parameters
from exgrad.mislabel.signals.inputs import InputProbe
from exgrad.mislabel.signals.tasks import TASKS
from exgrad.store.sketches import sketches_and_norms


class Checkpoint(NamedTuple):
    """One row per example, in data set order. The first five are those of a `Predictions`."""

    labels: Tensor
    logits: Tensor
    margins: Tensor
    classes: Tensor
    rivals: Tensor  # no columns but for tokens
    sketches: Tensor  # of the parameter gradients
    norms: Tensor  # of the same
    logit_slopes: Tensor  # input gradient of the given label's logit
    loss_slopes: Tensor
    slope_counts: Tensor
    points: Tensor  # no columns unless asked for


def measure(runner: Runner, settings: dict[str, Any], with_points: bool) -> Checkpoint:
    """`settings` are a `Tracker`'s."""
    seed, max_features = settings["seed"], settings["max_features"]
    parameters = chosen_parameters(runner.model, None)

    def of_batch(batch: Batch) -> list[Tensor]:
        probe = InputProbe(batch.inputs, len(batch.rows), seed)
        with probe.watching(runner.model):
            losses, outputs = runner.forward(batch._replace(inputs=probe.inputs))
        read = TASKS[settings["task"]](outputs, batch.targets, losses, runner.loss)
        require_finite_rows(read.logits.isfinite().all(1) & losses.isfinite(), "outputs", batch.rows)

        sketches, norms = sketches_and_norms(losses, parameters, settings["sketch_dim"], seed)
        logit_slopes, counts = probe.gradients(read.support, max_features)
        loss_slopes = logit_slopes if read.support is losses else probe.gradients(losses, max_features)[0]
        finite = norms.isfinite() & (logit_slopes.isfinite() & loss_slopes.isfinite()).all(1)
        require_finite_rows(finite, "gradients", batch.rows)

        classes = torch.full_like(batch.rows, read.classes)
        rivals = read.logits[:, :0] if read.rivals is None else read.rivals
        points = probe.points() if with_points else read.logits[:, :0]
        fields = [*read[:3], classes, rivals, sketches, norms, logit_slopes, loss_slopes, counts, points]
        return [one.to(working_dtype(one.dtype)) if one.is_floating_point() else one for one in fields]

    with runner.measuring():
        new = Checkpoint(*runner.collect(of_batch))
    new.margins.nan_to_num_(
        posinf=float(new.logits.max())
    )  # a sequence without a label has nothing wrong with it
    return new
