"""Inputs, losses and graphs that a researcher meets and a model zoo does not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from tests.support import oracle, plain_matrices
from tests.support.checks import any_speed, check_curvature, check_gradients
from tests.support.oracle import assert_close, flatten
from tests.support.plain_matrices import score

pytestmark = pytest.mark.usefixtures("seeded_float64")


def check(losses, wrt, tolerance=1e-9, **options):
    check_gradients(exgrad.gradients(losses, wrt, **options), oracle.loop(losses, wrt), wrt, tolerance)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("layer", [lambda: nn.Linear(4, 3), lambda: nn.Conv1d(2, 1, 2)])
def test_hessians_by_the_input(layer, count):
    wrt = {"x": torch.randn(count, 2, 4, requires_grad=True)}
    losses = layer()(wrt["x"]).tanh().sum((1, 2))
    with any_speed():
        check_curvature(exgrad.hessians(losses, wrt), plain_matrices.hessians(losses, wrt), wrt, 1e-8)


def test_derivative_by_example_weights_that_are_zero():
    model, weights, vector = nn.Linear(3, 2), torch.zeros(4, requires_grad=True), torch.randn(8)
    losses = model(torch.randn(4, 3))[[2, 0, 3, 1]].square().sum(1) * weights
    actual = exgrad.gradients(losses, model, create_graph=True).flat() @ vector
    expected = flatten(oracle.loop(losses, model, create_graph=True)) @ vector
    assert_close(plain_matrices.jacobian(actual, weights), plain_matrices.jacobian(expected, weights), 1e-9)


def test_a_hook_on_a_copy_of_a_parameter_fires():
    weight = torch.randn(3, 2, requires_grad=True)
    copy = weight.clone()
    copy.register_hook(lambda gradient: -2 * gradient)
    check(score(torch.randn(4, 3) @ copy), {"weight": weight})


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_inputs(layout):
    weight = torch.randn(6, 3, requires_grad=True)
    check(score(torch.randn(4, 6).relu().to_sparse(layout=layout) @ weight), {"weight": weight})


def test_a_long_chain_of_joins():
    model = nn.Linear(2, 2)
    hidden = model(torch.randn(1, 2))
    for _ in range(1100):
        hidden = torch.cat([hidden, torch.randn(1, 1)], 1)
    check(score(hidden), model)


def test_gauss_newton_through_distances():
    model = nn.Linear(2, 3)
    logits = -torch.cdist(model(torch.randn(3, 2)), torch.randn(3, 3))
    losses = F.cross_entropy(logits, torch.arange(3), reduction="none")
    dense = plain_matrices.gauss_newton(losses, logits, model)
    check_curvature(exgrad.gauss_newton(losses, logits, model), dense, model, 1e-8)


@pytest.mark.parametrize(("dtype", "sharpness"), [(torch.float16, 1), (torch.bfloat16, 100)])
def test_reordered_rows_in_half_precision(dtype, sharpness, device):
    """float16 has too little range for the probe, so it is exact but slow. bfloat16 must stay fast."""
    torch.set_default_dtype(torch.float32)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 10))
    with torch.autocast(device.type, dtype):
        logits = sharpness * model(torch.randn(40, 16))[torch.randperm(40)]
        losses = F.cross_entropy(logits, logits.argmax(1), reduction="none")
    with any_speed():
        actual = exgrad.grad(losses, model, strict=dtype == torch.bfloat16)
    assert_close(actual, oracle.loop(losses, model), 3e-2)


@pytest.mark.parametrize("count", [1, 3])
def test_mixtral_with_fused_experts(count):
    import transformers

    torch.set_default_dtype(torch.float32)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MixtralConfig(vocab_size=30, num_hidden_layers=1, num_local_experts=8, **sizes)
    model = transformers.MixtralForCausalLM(config)
    check(score(model(torch.randint(30, (count, 2))).logits), model, 1e-4, strict=True)


class TwoResults(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, x, weight):
        ctx.save_for_backward(x, weight)
        ctx.scale = scale
        return scale * x @ weight, (x @ weight).sum(-1)

    @staticmethod
    def backward(ctx, first, second):
        x, weight = ctx.saved_tensors
        delta = ctx.scale * first + second[..., None]
        return None, delta @ weight.T, torch.einsum("nti,nto->io", x, delta)


@exgrad.register_rule(TwoResults, twice_differentiable=True)
def two_results_rule(ctx, first, second):
    x, _ = ctx.saved_tensors
    return None, None, exgrad.einsum.lazy("nti,nto->nio", x, ctx.scale * first + second[..., None])


@pytest.mark.parametrize("axes", [(0, 0), (1, 1), (0, 1)])
def test_a_rule_with_two_results_and_examples_on_either_axis(axes):
    wrt = {"weight": torch.randn(2, 2, requires_grad=True)}
    results = TwoResults.apply(2.0, torch.randn(3, 3, 2) @ wrt["weight"], wrt["weight"])
    losses = sum(score(result.movedim(axis, 0)) for result, axis in zip(results, axes, strict=True))
    with any_speed():
        check(losses, wrt)
        check_curvature(exgrad.hessians(losses, wrt), plain_matrices.hessians(losses, wrt), wrt, 1e-8)
