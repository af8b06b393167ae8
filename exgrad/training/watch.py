"""The norms and the sum of one batch's gradients, for an onlooker of a training step."""

from typing import NamedTuple

import torch
from torch import Tensor

from exgrad.ownership.structure import Mixing
from exgrad.streaming import StepStream


class Summary(NamedTuple):
    losses: Tensor
    norms: Tensor  # (parameter, example)
    total: dict[str, Tensor]  # Σ g_i, in tensors of its own with at least single precision


class Watch:
    def __init__(self, losses: Tensor, parameters: dict[str, Tensor], mixing: Mixing, last: object) -> None:
        self._stream = StepStream(losses, parameters, mixing=mixing)
        self._losses = losses.detach().flatten().clone()
        self._norms, self._total = self._stream.norms(per_parameter=True), self._stream.sum()
        self._stream.open()
        self.is_waiting = True

    def take(self) -> Summary:
        self._stream.close()
        norms = [part.to(self._losses.device) for part in self._norms.result().values()]
        return Summary(self._losses, torch.stack(norms), self._total.result())
