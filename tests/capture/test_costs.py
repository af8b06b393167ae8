"""What a call costs: one pass through innocent lines, no padding of ragged examples, and a word for the rest."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import exgrad
from tests.support import oracle
from tests.support.checks import LargestTensor, any_speed, check_gradients, count_passes


def last_token(k, m, h):
    return (h + m.token)[k.arange(k.n), k.randint(k.t, k.n)]


def empty_second_part(k, m, h):
    return torch.cat([h[..., : k.d].sin(), h[..., k.d :]], -1)


def in_place_on_a_view(k, m, h):
    h = h.clone()
    h[:, :2] *= 2
    h[:, 1:, 0] += m.token[0]
    return h


def experts(k, m, h):
    rows = h.flatten(0, 1)
    weights, chosen = m.router(rows).softmax(1).topk(2)
    mixed = torch.zeros_like(rows)
    for number, expert in enumerate(m.experts):
        tokens, rank = torch.where(chosen == number)
        mixed.index_add_(0, tokens, expert(rows[tokens]) * weights[tokens, rank, None])
    return mixed.view_as(h)


def parameter_under_a_mask(k, m, h):
    h = h.clone()
    h[~k.valid()] = m.token
    return h


def sparse_features(k, m, h):
    return h.sum(1) + torch.sparse.mm(k.randn(k.n, k.d).relu().to_sparse(), m.experts[0].weight)


def complex_rotation(k, m, h):
    pairs = torch.view_as_complex(torch.stack([h, h.cos()], -1))
    return torch.view_as_real(torch.fft.fft(pairs * torch.polar(h.exp(), h).conj(), dim=1))


LINES = last_token, empty_second_part, in_place_on_a_view, experts, parameter_under_a_mask, sparse_features


@pytest.mark.parametrize("line", [*LINES, complex_rotation])
def test_an_innocent_line_takes_one_pass(k, line):
    m = k.model(first=nn.Linear(k.d, k.d), router=nn.Linear(k.d, 3), token=(k.d,))
    m.experts = k.adopt(nn.ModuleList(nn.Linear(k.d, k.d) for _ in range(3)))
    losses = line(k, m, m.first(k.randn(k.n, k.t, k.d))).sin().flatten(1).sum(1)
    expected, passes = oracle.loop(losses, m), count_passes(losses)
    g = exgrad.gradients(losses, m)
    check_gradients(g, expected, m, 1e-9)
    assert len(passes) == 1
    assert not g.explain().startswith("For ")


def arithmetic(compute):
    with FlopCounterMode(display=False) as counter:
        compute()
    return counter.get_total_flops()


def test_joined_losses_cost_what_their_parts_do(k):
    m = k.adopt(nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)))
    parts = [m(k.randn(count, 2)).square().sum(1) for count in (200, 56)]
    apart = sum(arithmetic(lambda part=part: exgrad.gradients(part, m).norms()) for part in parts)
    assert 0 < arithmetic(lambda: exgrad.gradients(torch.cat(parts), m).norms()) <= 1.25 * apart


SIZES = torch.tensor([1] * 100 + [4000] + [1] * 155)


def sets(k, m):
    owners = torch.repeat_interleave(SIZES).to(k.device)
    return k.randn(len(SIZES), 16).index_add(0, owners, m.member(k.randn(len(owners), 16)).tanh())


def bags(k, m):
    return m.bag(k.randint(50, int(SIZES.sum())), (SIZES.cumsum(0) - SIZES).to(k.device))


@pytest.mark.parametrize("pooled", [sets, bags])
@pytest.mark.parametrize("quantity", ["norms", "second_moment", "gram", "stack"])
def test_one_long_example_does_not_pad_the_others(k, pooled, quantity):
    m = k.model(member=nn.Linear(16, 16), bag=nn.EmbeddingBag(50, 16))
    losses = pooled(k, m).sin().sum(1)
    with LargestTensor() as largest:
        getattr(g := exgrad.gradients(losses, m), quantity)()
    assert largest.bytes <= 4 * SIZES.sum() * 16 * 8  # padding would take 240 times the rows
    rows = [0, 100, 255]
    check_gradients(g[rows], oracle.loop(losses[rows], m), m, 1e-9)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, delta):
        x, weight = ctx.saved_tensors
        return delta * weight, (delta * x).sum(0)


def separate_by_values(k, h, weight):
    return torch.eye(k.n).to(h) @ h.tanh() * torch.cdist(h, h).diagonal()[:, None].add(1)


@pytest.mark.parametrize(
    ("layer", "sentence"),
    [
        (separate_by_values, r"more backward passes tested who owns each row, since Cdist"),
        (lambda k, h, weight: Scale.apply(h, weight), r"Scale has no rule, so it took 5 backward passes"),
        (lambda k, h, weight: h * weight.softmax(0), r"Softmax works on parameters alone .* are held"),
        (lambda k, h, weight: F.batch_norm(h, None, None, training=True), r"BatchNorm .* 5 backward passes"),
    ],
)
def test_explain_names_what_costs_more_than_one_pass(k, layer, sentence):
    m = k.model(first=nn.Linear(k.d, k.d), weight=(k.d,))
    with any_speed():
        g = exgrad.gradients(layer(k, m.first(k.vectors()), m.weight).sin().sum(1), m)
    assert re.search(sentence, g.explain())
