"""A measured step while it is under way: its batches, and what has been taken from them."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from exgrad.checks import describe
from exgrad.data import Ranks
from exgrad.errors import ExgradError
from exgrad.sharpness.monitor.edge import BatchHessian
from exgrad.sharpness.monitor.hessian import LastingProducts
from exgrad.sharpness.monitor.statistics import Floats, Sample, squared_norms
from exgrad.streaming import StepStream


class Call:
    """One batch, whose gradients come with the next backward pass."""

    def __init__(
        self, losses: Tensor, rows: Any, parameters: dict[str, Tensor], mixing: Literal["exact", "split"]
    ) -> None:
        self.stream = StepStream(losses, parameters, mixing=mixing)
        self.norms, self.total = self.stream.norms(per_parameter=True), self.stream.sum()
        self.losses = losses.detach().flatten().clone()  # the caller may go on to weight them in place
        self.hessian: BatchHessian | None = None
        self.rows = np.full(len(losses), np.nan)
        if rows is not None:
            numbers = np.asarray(rows.cpu() if isinstance(rows, Tensor) else rows)
            if numbers.shape != self.rows.shape or (len(numbers) and numbers.dtype.kind not in "iu"):
                raise ExgradError(
                    f"rows is {describe(rows)}, but it must hold one whole number for each of the {len(losses)} "
                    "losses. Pass the examples' positions in the data set, or leave it out."
                )
            self.rows[:] = numbers


@dataclass
class MeasuredStep:
    number: int
    readings: dict[str, float] = field(default_factory=dict)  # as handed out with its last batch
    # For each batch, a column for each example: its row, its loss, and its gradient's norm by each parameter.
    tables: list[Floats] = field(default_factory=list)
    total: dict[str, Tensor] = field(default_factory=dict)  # Σ g_i
    hessians: list[BatchHessian | None] = field(default_factory=list)
    lasting: LastingProducts | None = None

    def add(self, call: Call) -> None:
        call.stream.close()
        norms = torch.stack([part.to(call.losses.device) for part in call.norms.result().values()])
        self.tables.append(np.vstack([call.rows, call.losses.cpu().double(), norms.cpu().double()]))
        earlier, self.total = self.total, call.total.result()
        if earlier:
            torch._foreach_add_(list(self.total.values()), list(earlier.values()))
        if self.hessians and self.hessians[-1]:  # only the latest counts, and it is as large as the model
            self.hessians[-1].step_size = None
        self.hessians.append(call.hessian)

    def sample(self, ranks: Ranks) -> Sample:
        """Of every rank's examples, in rank order. Under FSDP2, the total is that of all ranks already."""
        ranks.sum_(part for part in self.total.values() if not hasattr(part, "full_tensor"))
        table = np.hstack(ranks.gather_objects(np.hstack(self.tables)))
        rows = np.arange(table.shape[1]) if np.isnan(table[0]).any() else table[0]
        return Sample(rows, table[1], table[2:] ** 2, self.total, squared_norms(self.total))
