"""One training run of one optimizer."""

import inspect
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exgrad.checks import describe
from exgrad.data import Batch
from exgrad.data.sources import fingerprint
from exgrad.errors import ExgradError
from exgrad.optim.comparing.task import Task
from exgrad.optim.least_squares.levenberg_marquardt import LevenbergMarquardt


class Run(NamedTuple):
    curve: list[tuple[int, float, float]]  # step, seconds, validation loss; a failed run ends at infinity
    failure: str = ""

    @property
    def loss(self) -> float:
        return self.curve[-1][2]


Key = tuple[str, int, int]  # the rival's name, the exponent of its rate, and the seed
Runs = dict[Key, Run]


class Rival:
    def __init__(self, name: str, make: Callable[..., Any], task: Task) -> None:
        self.make = make
        self.task = task
        self.gradient_first: bool | None = None
        try:
            signature = inspect.signature(make)
            self._keywords = signature.parameters
            signature.bind_partial(*(["parameters"] if "lr" in self._keywords else ["parameters", "lr"]))
        except TypeError as error:
            raise ExgradError(
                f"optimizers[{name!r}] is {describe(make)}, which cannot make an optimizer for each run. "
                "Pass a class, or a function of (parameters, lr)."
            ) from error

    def optimizer(self, rate: float) -> Any:
        """For the task's present model. The rate goes by name if it can, since some classes have it further back."""
        model = {"model": self.task.runner.model} if "model" in self._keywords else {}
        if "lr" in self._keywords:
            return self.make(self.task.trainable(), lr=rate, **model)
        return self.make(self.task.trainable(), rate, **model)

    def run(
        self, rate: float, seed: int, schedule: Sequence[float], stops: set[int], advance: Callable[[], None]
    ) -> Run:
        task = self.task
        with task.seeded(seed):
            if self.gradient_first is None:
                with suppress(Exception):  # the run itself will report it
                    self.gradient_first = self._rehearse(rate)
        task.restart(seed)
        curve = [(0, 0.0, task.validation_losses().mean().item())]
        seconds = 0.0
        with task.seeded(seed + 2**31):
            for step, batch in enumerate(task.batches(seed, len(schedule)), start=1):
                try:
                    if step == 1:
                        optimizer = self.optimizer(rate)
                        peaks = [float(group["lr"]) for group in optimizer.param_groups]
                    for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                        group["lr"] = peak * schedule[step - 1]
                    closure = partial(self._closure, optimizer, batch, hash((seed, step)) % 2**32)
                    started = self._clock()
                    _step(optimizer, closure, self.gradient_first is not False)
                    seconds += self._clock() - started
                    if step in stops:
                        curve.append((step, seconds, task.validation_losses().mean().item()))
                        if not math.isfinite(curve[-1][2]):
                            return Run([*curve[:-1], (step, seconds, math.inf)], f"diverged by step {step}")
                except Exception as error:
                    failure = f"{type(error).__name__} at step {step}: {error}"
                    return Run([*curve, (step, seconds, math.inf)], failure)
                advance()
        return Run(curve)

    def _rehearse(self, rate: float) -> bool:
        """Whether `step` wants a gradient beforehand: it ignores its closure, or moves first, as SAM does.

        This step on a spare model also keeps imports and other costs of a first call out of the seconds.
        """
        self.task.restart(0)
        optimizer = self.optimizer(rate)
        batch = next(self.task.batches(0, 1))
        weights_at_calls = []

        def closure() -> Tensor:
            weights_at_calls.append(fingerprint(self.task.trainable()))
            return self._closure(optimizer, batch, 0)

        _step(optimizer, closure, gradient_first=True)
        return len(weights_at_calls) == 1 or weights_at_calls[0] != weights_at_calls[1]

    def _closure(self, optimizer: Any, batch: Batch, seed: int) -> Tensor:
        """Dropout is the same in each call of a step, and for each rival, whatever that draws itself."""
        with torch.enable_grad(), self.task.seeded(seed):
            losses, outputs = self.task.runner.forward(batch)
            if isinstance(optimizer, LevenbergMarquardt):
                # Residuals whose ½r² are the losses. The root has no derivative at zero.
                return (2 * losses.where(losses != 0, torch.finfo(losses.dtype).tiny)).sqrt()
            optimizer.zero_grad()
            if hasattr(optimizer, "backward"):
                optimizer.backward(losses, outputs if isinstance(outputs, Tensor) else None)
                return losses
            loss = losses.mean()
            loss.backward()
            return loss

    def _clock(self) -> float:
        torch.zeros((), device=self.task.runner.device).item()  # waits for an accelerator's queue
        return time.perf_counter()


def _step(optimizer: Any, closure: Callable[[], Tensor], gradient_first: bool) -> None:
    if gradient_first:
        closure()
    if inspect.signature(optimizer.step).parameters:
        optimizer.step(closure)
    else:
        optimizer.step()
