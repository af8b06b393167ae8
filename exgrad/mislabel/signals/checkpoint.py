"""One pass over the data: what the model, as it stands, makes of every example."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from exgrad.checks import working_dtype
from exgrad.data import Batch, Stream
from exgrad.data.layers import chosen_parameters
from exgrad.errors import ExgradError
from exgrad.mislabel.signals.inputs import InputProbe
from exgrad.mislabel.signals.tasks import UNLABELLED, Task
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


def measure(stream: Stream, task: Task, resolution: Resolution, *, with_points: bool) -> Checkpoint:
    columns: dict[str, list[Tensor]] = defaultdict(list)
    rows = []
    with stream.measuring():
        for batch in stream:
            rows.append(batch.rows)
            for name, value in _measure_batch(stream, task, batch, resolution, with_points)._asdict().items():
                wide = working_dtype(value.dtype) if value.is_floating_point() else None
                columns[name].append(value.detach().to("cpu", wide))
        return Checkpoint(*(_gather(stream, rows, columns.pop(name, [])) for name in Checkpoint._fields))


def _gather(stream: Stream, rows: list[Tensor], parts: list[Tensor]) -> Tensor:
    """Batches of sequences differ in width."""
    width = max(stream.ranks.gather_objects(max((part.shape[-1] for part in parts), default=0)))
    filler = UNLABELLED if parts and parts[0].dtype == torch.int64 else 0
    parts = [
        F.pad(p, (0, width - p.shape[1]), value=filler) if p.ndim == 2 and p.shape[1] < width else p
        for p in parts
    ]
    return stream.gather(rows, parts)


def _measure_batch(
    stream: Stream, task: Task, batch: Batch, resolution: Resolution, with_points: bool
) -> Checkpoint:
    count = len(batch.rows)
    probe = InputProbe(batch.inputs, count, resolution.seed)
    with probe.watching(stream.model):
        losses, outputs = stream.forward(batch._replace(inputs=probe.inputs))
    labels, logits, support, rivals = task.read(outputs, batch.targets, losses, stream.loss)
    _require_finite(logits, "output", batch)
    _require_finite(losses, "loss", batch)

    parameters = chosen_parameters(stream.model, None)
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
