"""A graph is stale after a step, whichever kernel took it."""

import pytest
import torch
from torch import nn

import exgrad


def problem(kind, **options):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    outputs = model(torch.randn(5, 3))
    losses = outputs.square().sum(1)
    losses.sum().backward(retain_graph=True)
    return model, outputs, losses, kind(model.parameters(), lr=0.1, **options)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad])
@pytest.mark.parametrize("fused", [False, True])
def test_old_losses_after_a_step(kind, fused):
    model, outputs, losses, optimizer = problem(kind, fused=fused)
    g, h = exgrad.gradients(losses, model), exgrad.hessians(losses, model)
    before = g.flat()
    optimizer.step()
    with pytest.raises(exgrad.ExgradError, match="changed since the forward pass"):
        h.trace()
    for old in losses, outputs.sum(1):
        for call in exgrad.gradients, exgrad.hessians:
            with pytest.raises(exgrad.ExgradError, match="changed in place"):
                call(old, model)
    assert torch.equal(g.flat(), before)


def test_a_step_that_leaves_the_weights_alone_leaves_the_graph_fresh():
    model, _, losses, optimizer = problem(torch.optim.Adam, fused=True)
    optimizer.zero_grad()
    optimizer.step()
    assert exgrad.check(losses, model)


def test_a_fused_step_still_compiles():
    model, _, losses, optimizer = problem(torch.optim.SGD, fused=True)
    torch.compiler.reset()
    torch.compile(optimizer.step, backend="eager")()
    with pytest.raises(exgrad.ExgradError, match="changed in place"):
        exgrad.gradients(losses, model)
