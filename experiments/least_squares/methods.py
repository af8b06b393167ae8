"""Levenberg-Marquardt and its rivals. Each is a generator that trains a little at a time, until the budget ends."""

import time

import torch

from exgrad.optim import LevenbergMarquardt


class Budget:
    """Seconds of the processor for training. Measuring the error does not count."""

    def __init__(self, seconds, clock=time.process_time):
        self.seconds, self._clock, self._start = seconds, clock, clock()

    @property
    def elapsed(self):
        return self._clock() - self._start

    @property
    def share(self):
        return self.elapsed / self.seconds

    def off_the_clock(self, function):
        before = self._clock()
        result = function()
        self._start += self._clock() - before
        return result


def levenberg_marquardt(model, residuals, budget, **options):
    optimizer = LevenbergMarquardt(model.parameters(), **options)
    while True:
        optimizer.step(residuals)
        yield


def _loss(residuals):
    return sum(block.square().sum() for block in residuals()) / 2


def adam(model, residuals, budget, lr, until=1.0):
    """The rate falls linearly to zero, at the share `until` of the budget. These betas beat torch's defaults here."""
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters, betas=(0.99, 0.99), fused=True)
    while (progress := budget.share / until) < 1:
        optimizer.param_groups[0]["lr"] = lr * (1 - progress)
        optimizer.zero_grad()
        _loss(residuals).backward(inputs=parameters)
        optimizer.step()
        yield


def lbfgs(model, residuals, budget, history):
    parameters = list(model.parameters())
    options = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS(parameters, max_iter=20, max_eval=100, history_size=history, **options)

    def closure():
        optimizer.zero_grad()
        # torch skips updates whose curvature is below a fixed 1e-10, which stalls a small loss unless it is scaled.
        loss = 1e10 * _loss(residuals)
        loss.backward(inputs=parameters)
        return loss

    while True:
        optimizer.step(closure)
        yield


def adam_then_lbfgs(model, residuals, budget, lr, until, history):
    yield from adam(model, residuals, budget, lr, until)
    yield from lbfgs(model, residuals, budget, history)


METHODS = {
    "Levenberg-Marquardt": levenberg_marquardt,
    "Adam": adam,
    "L-BFGS": lbfgs,
    "Adam, then L-BFGS": adam_then_lbfgs,
}
