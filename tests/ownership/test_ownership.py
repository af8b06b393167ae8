"""Who owns a row, where only the values can tell: odd and large batches, faint mixing, changing verdicts."""

import pytest
import torch
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import any_speed, count_passes
from tests.support.oracle import assert_close, flatten
from tests.zoo import CASES
from tests.zoo.registry import Kit

ROUTED = ["experts_chosen_by_mask", "rows_permuted", "only_valid_tokens_computed", "packed_unsorted_lstm"]


@pytest.mark.parametrize("name", ROUTED)
@pytest.mark.parametrize(
    ("n", "dtype"), [(3, torch.float64), (7, torch.float32), (1023, torch.float64), (1024, torch.float32)]
)
def test_routed_rows_find_their_owner_in_a_few_passes(device, name, n, dtype):
    model, losses, _ = CASES[name].build(n, dtype, device)
    sample = sorted({0, n // 2, n - 1, *range(1, n, 97)})
    expected = oracle.loop(losses[sample], model)
    weights = torch.linspace(0, 1, n).to(losses)
    total = oracle.loop((weights @ losses)[None], model)
    passes = count_passes(losses)
    g = exgrad.gradients(losses, model, strict=True)
    assert len(passes) <= 8
    assert_close(g[sample].stack(), expected, oracle.FIRST_ORDER[dtype])
    assert_close(g.sum(weights), {name: leaf[0] for name, leaf in total.items()}, oracle.FIRST_ORDER[dtype])


def test_routed_rows_under_bfloat16_autocast(k):
    m = k.model(first=nn.Linear(k.d, k.wide), head=nn.Linear(k.wide, k.c)).float()
    with torch.autocast(torch.device(k.device).type, torch.bfloat16):
        logits = m.head(m.first(k.randn(300, k.d).float())[k.permutation(300)].tanh())
    losses = k.cross_entropy(logits.float())
    assert_close(
        exgrad.grad(losses, m, strict=True), oracle.loop(losses, m), oracle.FIRST_ORDER[torch.bfloat16]
    )


@pytest.mark.parametrize("n", [2, 3, 5, 7, 9, 64])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_row_shared_equally_is_not_given_to_the_middle_example(k, n, dtype):
    k = Kit(n, dtype, k.device)
    m = k.model(fc=nn.Linear(k.d, k.c))
    hidden = m.fc(k.randn(n + 1, k.d))
    losses = hidden[k.permutation(n)].sin().sum(1) + hidden[torch.full((n,), n)].sum(1)
    with any_speed():
        assert_close(exgrad.grad(losses, m), oracle.loop(losses, m), oracle.FIRST_ORDER[dtype])


@pytest.mark.parametrize(("dtype", "leak"), [(torch.float64, 1e-7), (torch.float32, 2e-3)])
@pytest.mark.parametrize(("source", "target"), [(0, 1), (0, 256), (511, 512), (1023, 1), (100, 164)])
def test_one_faintly_shared_row_among_1024(k, dtype, leak, source, target):
    k = Kit(1024, dtype, k.device)
    m = k.model(fc=nn.Linear(k.d, k.c))
    hidden = m.fc(k.vectors())
    leaked = hidden.index_add(0, k.arange(k.n)[[target]], hidden[[source]], alpha=leak)
    losses = (leaked * k.randn(k.n, k.c)).sum(1)
    with any_speed():
        g = exgrad.gradients(losses, m)
    assert_close(g[[target]].flat(), flatten(oracle.loop(losses[[target]], m)), oracle.FIRST_ORDER[dtype])


def test_a_verdict_is_not_reused_when_the_values_change(k):
    m, x = k.model(fc=nn.Linear(k.d, k.c)), k.vectors()
    identity = torch.eye(k.n).to(x)
    for matrix in (
        identity,
        identity.roll(1, 0),
        k.randn(k.n, k.n),
        0 * identity,
        identity.flip(0),
        identity.tril(1) + 1,
    ):
        losses = (matrix @ m.fc(x)).sin().sum(1)
        with any_speed():
            assert_close(exgrad.grad(losses, m), oracle.loop(losses, m), 1e-9)


def test_rows_whose_shares_cancel_exactly_are_not_taken_for_empty(k):
    m = k.model(fc=nn.Linear(k.d, k.c))
    hidden = m.fc(k.vectors())
    losses = (hidden - hidden[k.arange(k.n).roll(1)]).sum(1)
    with any_speed():
        assert_close(exgrad.grad(losses, m.fc.weight), oracle.loop(losses, m.fc.weight), 1e-9)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_routed_examples_of_very_different_sizes(k, dtype):
    k = Kit(7, dtype, k.device)
    m = k.model(fc=nn.Linear(k.d, k.c))
    scales = torch.tensor([1e-30, 1e-12, 1, 0, 1e12, 1e30, -1]).to(m.fc.bias)
    losses = m.fc(k.vectors())[k.permutation(k.n)].sin().sum(1) * scales
    actual, expected = flatten(exgrad.grad(losses, m, strict=True)), flatten(oracle.loop(losses, m))
    for row in range(k.n):
        assert_close(actual[row], expected[row], oracle.FIRST_ORDER[dtype], f"example {row}")


def test_a_non_finite_value_does_not_hide_mixing(k):
    m, x = k.model(fc=nn.Linear(k.d, k.c)), k.vectors()
    hidden, weights = m.fc(x)[k.arange(k.n)], k.randn(k.n, k.c)
    weights[0, 0] = torch.nan
    losses = ((hidden + hidden[k.arange(k.n).roll(1)]) * weights).sum(1)
    with any_speed():
        actual = exgrad.grad(losses, m.fc.weight)
    assert_close(actual[:, 1:], oracle.loop(losses, m.fc.weight)[0][:, 1:], 1e-9)
