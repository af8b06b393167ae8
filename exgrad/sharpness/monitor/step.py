"""A measured step while it is under way: its batches, and what has been taken from them."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from exgrad.checks import describe
from exgrad.errors import ExgradError
from exgrad.sharpness.monitor.edge import BatchHessian
from exgrad.sharpness.monitor.hessian import LastingProducts
from exgrad.sharpness.monitor.sample import Sample
from exgrad.streaming import StepStream


class Call:
    """One batch, whose gradients come with the next backward pass."""

    def __init__(
        self, losses: Tensor, rows: Any, parameters: dict[str, Tensor], mixing: Literal["exact", "split"]
    ) -> None:
        self.stream = StepStream(losses, parameters, mixing=mixing)
        self._norms, self._total = self.stream.norms(per_parameter=True), self.stream.sum()
        self._losses = losses.detach().flatten().clone()  # the caller may go on to weight them in place
        self._rows = _checked_rows(rows, len(losses))
        self.hessian: BatchHessian | None = None

    def sample(self) -> Sample:
        self.stream.close()
        norms = torch.stack([part.to(self._losses.device) for part in self._norms.result().values()])
        squares = norms.cpu().double().numpy() ** 2
        return Sample(self._losses.cpu().double().numpy(), self._rows, squares, self._total.result())


@dataclass
class Step:
    number: int
    readings: dict[str, float] = field(default_factory=dict)  # as handed out with its last batch
    sample: Sample | None = None
    hessians: list[BatchHessian | None] = field(default_factory=list)  # of the batches in the sample
    lasting: LastingProducts | None = None

    def add(self, call: Call, is_stale: bool) -> None:
        if is_stale:
            call.stream.cancel()
            raise ExgradError("The weights moved before a backward pass came through its losses.")
        self.sample = call.sample().after(self.sample)
        if self.hessians and (
            last := self.hessians[-1]
        ):  # only the latest counts, and it is as large as the model
            self.hessians[-1] = last._replace(step_size=None)
        self.hessians.append(call.hessian)


def _checked_rows(rows: Any, count: int) -> list[int] | None:
    if rows is None:
        return None
    numbers = np.asarray(rows.cpu() if isinstance(rows, Tensor) else rows)
    if numbers.shape != (count,) or (count and numbers.dtype.kind not in "iu"):
        raise ExgradError(
            f"rows is {describe(rows)}, but it must hold one whole number for each of the {count} losses. "
            "Pass the examples' positions in the data set, or leave it out."
        )
    listed: list[int] = numbers.tolist()
    return listed
