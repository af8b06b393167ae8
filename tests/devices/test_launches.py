"""How often a warm call makes the host wait, and how many kernels it starts."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import exgrad
from exgrad import optim
from tests.simulated.dispatch import counting
from tests.simulated.memory import hardware
from tests.zoo import CASES

MODELS = [
    *("mlp_deep_tanh", "cnn", "resnet_in_eval_mode", "tied_head", "encoder_layer_batch_first", "gpt2_eval"),
    *("recurrent_lstm_stacked_bidirectional", "llama", "bert_train", "t5_eval", "vit"),
]


def step(build, reduces):
    def run(losses, model):
        optimizer = build(model.parameters())
        optimizer.reduce(losses).backward() if reduces else optimizer.backward(losses)
        torch._foreach_mul_(
            [p.grad for p in model.parameters() if p.grad is not None], 0.3
        )  # as clipping does
        optimizer.step()

    return run


CALLS = {
    "norms": lambda: lambda losses, model: exgrad.gradients(losses, model).norms(),
    "clipped sum": lambda: lambda losses, model: exgrad.gradients(losses, model).clip(1).sum(),
    "ExactAdaGrad": lambda: step(optim.ExactAdaGrad, False),
    "ExactAdam": lambda: step(optim.ExactAdam, False),
    "ExactAdam through reduce": lambda: step(optim.ExactAdam, True),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("name", MODELS)
def test_the_host_waits_a_few_times_whatever_the_model(name, call, device):
    for _ in range(2):
        model, losses, _ = CASES[name].build(5, torch.float32, device)
        with counting() as counts:
            CALLS[call]()(losses, model)
    assert counts.syncs.total() <= 2, counts.syncs


@pytest.mark.parametrize(("name", "most"), [("rows_permuted", 2), ("packed_unsorted_lstm", 13)])
def test_rows_that_move_by_index_take_a_wait_for_each_move(name, most, device):
    for _ in range(2):
        model, losses, _ = CASES[name].build(5, torch.float32, device)
        with counting() as counts:
            exgrad.gradients(losses, model).norms()
    assert counts.syncs.total() <= most, counts.syncs


def launches(losses, model):
    exgrad.gradients(losses, model).norms()
    with counting() as counts:
        exgrad.gradients(losses, model).norms()
    return counts.launches.total()


@pytest.mark.parametrize("packed", [False, True])
def test_an_lstms_launches_do_not_grow_with_its_steps(packed, device):
    if packed and not hardware.has_float64:
        pytest.skip("MPS has no fused kernel for packed sequences")

    def count(steps):
        lstm, x = nn.LSTM(3, 4, 2).to(device), torch.randn(steps, 4, 3).to(device)
        _, (hidden, _) = lstm(pack_padded_sequence(x, [steps, steps, steps - 1, 2]) if packed else x)
        return launches(hidden[-1].square().sum(1), lstm)

    assert count(64) <= count(8) * 1.2


def test_layers_of_equal_shape_are_batched(device):
    def count(depth):
        model = nn.Sequential(*[nn.Linear(8, 8, bias=False) for _ in range(depth)]).to(device)
        g = exgrad.gradients(model(torch.randn(4, 3, 8).to(device)).sum((1, 2)), model)
        with counting() as counts:
            g.norms()
        return counts.launches.total()

    assert count(12) == count(3)


def test_a_second_moment_needs_no_wait_to_keep_its_factors_in_range(device):
    layers = nn.ModuleList([nn.Linear(30, 30, bias=False) for _ in range(4)]).to(device)
    sizes = torch.tensor([1e20, 1.0, 1e-22, 1.0])[:, None, None] * torch.tensor([1, 1e-3, 1e3])[:, None]
    x, slopes = torch.randn(4, 3, 30) * sizes, torch.randn(4, 3, 30) / sizes
    losses = sum((layer(x[at].to(device)) * slopes[at].to(device)).sum(1) for at, layer in enumerate(layers))
    g = exgrad.gradients(losses, layers)
    with counting() as counts:
        squares = g.second_moment()
    assert not counts.syncs.total()
    expected = (slopes[..., None] * x[:, :, None]).square().mean(1)
    torch.testing.assert_close(torch.stack(list(squares.values())).cpu(), expected, rtol=1e-4, atol=0)
