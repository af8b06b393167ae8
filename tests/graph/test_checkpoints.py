"""Selective checkpoints, which torch lets only one backward pass go through."""

import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import exgrad
from exgrad.graph.releases import RELEASE
from tests.support import oracle

pytestmark = pytest.mark.skipif(RELEASE < (2, 10), reason="torch does not show the checkpoint")
CACHED = [torch.ops.aten.addmm.default, torch.ops.aten.t.default]


def run(selective, **options):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.2), nn.GELU(), nn.Linear(3, 3)) for _ in range(2)]
    model, hidden = nn.ModuleList(blocks).double(), torch.randn(4, 3).double()
    contexts = partial(create_selective_checkpoint_contexts, CACHED, **options)
    for block in model:
        hidden = (
            checkpoint(block, hidden, use_reentrant=False, context_fn=contexts)
            if selective
            else block(hidden)
        )
    return model, hidden.sin().sum(1)


def test_clipping_in_a_step_takes_its_two_passes():
    model, losses = run(selective=False)
    rows = oracle.flatten(oracle.loop(losses, model))
    expected = oracle.unflatten((rows * (0.1 / rows.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0), model)
    model, losses = run(selective=True)
    with exgrad.stream(losses, model) as g:
        clipped = g.clip(0.1).sum()
        losses.sum().backward()
    torch.testing.assert_close(clipped.result(), expected)
    torch.testing.assert_close(torch.cat([p.grad.flatten() for p in model.parameters()]), rows.sum(0))


def test_curvature_and_then_the_users_pass():
    results = []
    for selective in (False, True):
        model, losses = run(selective)
        traces = exgrad.hessians(losses, model).trace()
        losses.sum().backward()
        results.append((traces, [p.grad for p in model.parameters()]))
    torch.testing.assert_close(*results)


def test_the_cache_keeps_no_recomputed_tensor():
    (model, losses), recomputed = run(selective=True), []
    model[1][2].register_forward_pre_hook(lambda _, x: recomputed.append(weakref.ref(x[0].untyped_storage())))
    with exgrad.stream(losses, model) as g:
        g.norms()
    assert [storage() for storage in recomputed] == [None]


def test_a_cache_that_may_be_changed_is_refused():
    model, losses = run(selective=True, allow_cache_entry_mutation=True)
    with pytest.raises(exgrad.ExgradError, match="selective"), exgrad.stream(losses, model) as g:
        g.clip(1).sum()
