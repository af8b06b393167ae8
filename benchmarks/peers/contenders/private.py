"""A whole step of DP-SGD: Poisson sampling, the clipped sum, noise and the update. Each call has a new batch size."""

import copy
from dataclasses import replace

import torch
from torch import nn

import exgrad

from . import Call

MAX_NORM, NOISE, RATE, LR = 1.0, 1.0, 0.1, 1e-6


def sampled(work):
    """A model of the contender's own, and a function that draws batches, of the workload's size on average."""
    data, generator = work.repeated(round(1 / RATE)), torch.Generator().manual_seed(0)

    def draw():
        rows = (torch.rand(len(data.inputs), generator=generator) < RATE).to(data.inputs.device)
        return replace(data, inputs=data.inputs[rows], targets=data.targets[rows])

    data = replace(data, model=copy.deepcopy(work.model))
    return data.model, draw


def exgrad_step(work):
    model, draw = sampled(work)
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=LR), len(work.inputs)

    def run():
        clipped = exgrad.gradients(draw().losses(), model, strict=True).clip(MAX_NORM).sum()
        for parameter, total in zip(model.parameters(), clipped.values(), strict=True):
            parameter.grad = torch.normal(total, NOISE * MAX_NORM).div_(expected)
        optimizer.step()
        optimizer.zero_grad()

    return Call(run, warm_ups=1, release=exgrad.empty_cache)


def opacus_step(work, mode):
    from opacus.grad_sample import GradSampleModuleFastGradientClipping, wrap_model
    from opacus.optimizers import get_optimizer_class
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    model, draw = sampled(work)
    optimizer = get_optimizer_class("flat", False, mode)(
        torch.optim.SGD(model.parameters(), lr=LR),
        noise_multiplier=NOISE,
        max_grad_norm=MAX_NORM,
        expected_batch_size=len(work.inputs),
    )
    if mode == "ghost":
        wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=MAX_NORM)
        loss = DPLossFastGradientClipping(wrapped, optimizer, nn.CrossEntropyLoss())
    else:
        wrapped, loss = wrap_model(model, mode), nn.CrossEntropyLoss()

    def run():
        batch = draw()
        loss(wrapped(batch.inputs), batch.targets).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

    return Call(run, warm_ups=1)
