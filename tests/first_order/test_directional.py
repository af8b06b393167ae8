"""Derivatives along a direction, against one backward pass for each entry."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed, count_passes, noise
from tests.zoo import CASES


def assert_as_the_loop(values, model, tolerance=1e-8):
    rows = oracle.flatten(oracle.loop(values.flatten(), model))
    v, passes = noise(rows, rows.shape[1]), count_passes(values)
    found = exgrad.directional(values, model, oracle.unflatten(v, model))
    oracle.assert_close(found, (rows @ v).view(values.shape), tolerance)
    assert not found.requires_grad and all(p.grad is None for p in model.parameters())
    return len(passes)


@pytest.mark.parametrize(
    "name",
    [
        *("gpt2_eval", "encoder_layer_batch_first", "batch_norm_training", "contrastive_loss", "weight_norm"),
        *("checkpointed_with_dropout", "experts_chosen_by_top_k", "frozen_and_unused", "embedding_sparse"),
    ],
)
def test_one_pass_through_the_model_serves_all_entries(name):
    model, losses, outputs = CASES[name].build(3)
    assert assert_as_the_loop(losses, model) == 1
    assert assert_as_the_loop(outputs[..., :2].flatten(1)[:, :4].unsqueeze(0), model) == 1


def test_a_scalar_no_entries_and_autocast(k):
    m = k.chain(nn.Linear(k.d, k.c), nn.Tanh(), nn.Linear(k.c, 2))
    assert_as_the_loop(m(k.vectors()).square().sum(), m)
    assert exgrad.directional(m(k.vectors())[:0], m, dict(m.named_parameters())).shape == (0, 2)
    with torch.autocast("cpu"):
        values = m.float()(k.vectors().float())
    assert assert_as_the_loop(values, m, 5e-2) == 1


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, delta: torch.from_numpy(2 * delta.detach().numpy()))


def ctc(logits):
    lengths = torch.full((len(logits),), 2)
    targets = torch.ones(len(logits), 2, dtype=torch.int64)
    return F.ctc_loss(logits.log_softmax(2).transpose(0, 1), targets, 3 * lengths, lengths, reduction="none")


@pytest.mark.parametrize("last", [Doubled.apply, lambda h: h.sin() + 0.01 * Doubled.apply(h), ctc])
def test_a_backward_that_cannot_be_differentiated(k, last):
    m = k.chain(nn.Linear(k.d, k.c))
    with any_speed():
        assert_as_the_loop(last(m(k.sequences())), m)


def test_bad_input(k):
    m = k.chain(nn.Linear(k.d, k.c))
    values, v = m(k.vectors()).square(), dict(m.named_parameters())
    for arguments, message in [
        (([values], m, v), "Pass a tensor"),
        ((values.detach(), m, v), "no graph"),
        ((values, m, {"0.bias": v["0.bias"]}), "lacks the keys"),
    ]:
        with pytest.raises(exgrad.ExgradError, match=message):
            exgrad.directional(*arguments)
    values.sum().backward()
    with pytest.raises(exgrad.ExgradError, match="freed"):
        exgrad.directional(values, m, v)
