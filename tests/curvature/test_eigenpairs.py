"""The mean matrix's eigenvectors, and starting from earlier ones."""

import pytest
import torch
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import count_passes, curvature, dense_matrices
from tests.support.oracle import assert_close, flatten


@pytest.fixture
def run(k):
    m = k.chain(nn.Linear(k.d, 12), nn.Tanh(), nn.Linear(12, k.c))
    logits = m(k.vectors())
    return m, k.cross_entropy(logits), logits


@pytest.mark.parametrize("kind", ["hessians", "gauss_newton"])
@pytest.mark.parametrize("count", [1, 3])
def test_cold_and_warm_pairs_are_those_of_the_dense_matrix(run, kind, count):
    dense, mean, start = dense_matrices(kind, *run).mean(0), curvature(kind, *run).mean(), None
    for _ in range(2):
        values, start = mean.eigenpairs(count, start=start)
        vectors = flatten(start)
        assert start["0.weight"].shape == (count, *run[0][0].weight.shape)
        assert_close(values, torch.linalg.eigvalsh(dense).flip(0)[:count], 1e-9)
        assert_close(vectors @ dense, values[:, None] * vectors, 1e-6)
        assert_close(vectors @ vectors.T, torch.eye(count).to(dense), 1e-9)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("start", ["the second", "a flat direction", "zero", "twice the same"])
def test_a_misleading_start_still_finds_the_largest(device, dtype, start):
    spectrum = torch.zeros(5000, dtype=dtype, device=device)
    spectrum[:3] = torch.tensor([1.2, 1.0, 0.5])
    weight = torch.ones_like(spectrum).requires_grad_()
    mean = exgrad.hessians((spectrum * weight.square() / 2).sum()[None], weight).mean()
    guess = torch.zeros(2 if start == "twice the same" else 1, 5000)
    guess[:, 9 if start == "a flat direction" else 1] = start != "zero"
    assert_close(mean.eigenpairs(len(guess), start=guess)[0], spectrum[: len(guess)], 1e-4)


def test_a_warm_start_follows_training_with_few_products(k):
    m = k.chain(nn.Linear(k.d, 12), nn.Tanh(), nn.Linear(12, k.c))
    x, labels, optimizer = k.randn(16, k.d), k.randint(k.c, 16), torch.optim.SGD(m.parameters(), 0.1)
    vectors, warm, cold = None, 0, 0
    for step in range(8):
        losses = nn.functional.cross_entropy(logits := m(x), labels, reduction="none")
        mean, passes = exgrad.hessians(losses, m).mean(), count_passes(logits)
        value, vectors = mean.eigenpairs(start=vectors, rtol=0.01)
        used = len(passes)
        mean.eigenpairs(rtol=0.01)
        warm, cold = warm + used * (step > 0), cold + (len(passes) - used) * (step > 0)
        assert_close(value, torch.linalg.eigvalsh(oracle.hessians(losses.mean()[None], m)[0])[-1:], 0.01)
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    assert warm < 0.7 * cold


def test_bad_arguments(run):
    mean = exgrad.hessians(run[1], run[0]).mean()
    _, vectors = mean.eigenpairs()
    for message, options in {
        "k=1.5": {"k": 1.5},
        "rtol": {"rtol": 2},
        r"expected a tensor of shape \(2, ": {"k": 2, "start": vectors},
        "lacks the keys": {"start": {}},
        "NaN": {"start": {name: part * torch.nan for name, part in vectors.items()}},
    }.items():
        with pytest.raises(exgrad.ExgradError, match=message):
            mean.eigenpairs(**options)


def test_the_top_pair_within_three_vectors_and_with_a_bar(run, capsys):
    dense, mean = dense_matrices("hessians", *run).mean(0), curvature("hessians", *run).mean()
    assert_close(mean.eigenvalues(max_bytes=0, progress=False), torch.linalg.eigvalsh(dense)[-1:], 1e-9)
    assert not capsys.readouterr().err
    value, vector = mean.eigenpairs(max_bytes=3 * dense[0].nbytes, progress=True)
    assert_close(flatten(vector) @ dense, value * flatten(vector), 1e-6)
    assert "eigenvalues" in capsys.readouterr().err
    with pytest.raises(exgrad.ExgradError, match="max_bytes"):
        mean.eigenvalues(max_bytes="1 GB")


def test_a_hook_that_works_in_place_leaves_the_vector_alone(device):
    """The gradient by one factor is the other factor itself, so a product's seed goes straight to its hook."""
    first, second = (torch.ones(3, device=device, requires_grad=True) for _ in "12")

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, left, right):
            ctx.save_for_backward(left, right)
            return (left @ right)[None]

        @staticmethod
        def backward(ctx, delta):
            return ctx.saved_tensors[::-1]  # δ is one

    exgrad.register_rule(Product, twice_differentiable=True)
    (hidden := first + 0).register_hook(lambda gradient: gradient.data.mul_(1).add_(0.5))
    vector = torch.ones(2, 3, device=device).unbind()
    exgrad.hessians(Product.apply(hidden, second), [first, second]).mean().matvec(vector)
    assert all((part == 1).all() for part in vector)
