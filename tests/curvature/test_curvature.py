"""Losses, estimators, the mean operator and the errors of `hessians` and `gauss_newton`."""

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from tests.support import oracle
from tests.support.checks import (
    LargestTensor,
    any_speed,
    check_curvature,
    check_every_curvature_quantity,
    count_passes,
    curvature,
    dense_matrices,
    noise,
    spectral_norms,
)
from tests.support.oracle import assert_close, flatten, unflatten
from tests.zoo import CASES

DIRECT, ITERATIVE = 1e-8, 1e-5
both_kinds = pytest.mark.parametrize("kind", ["hessians", "gauss_newton"])


def cross_entropy(k, outputs, **options):
    return F.cross_entropy(outputs, k.arange(k.n) % k.c, reduction="none", **options)


LOSSES = {
    "cross_entropy": cross_entropy,
    "class_weights": lambda k, y: cross_entropy(k, y, weight=k.randn(k.c).exp()),
    "label_smoothing": lambda k, y: cross_entropy(k, y, label_smoothing=0.2, weight=k.randn(k.c).exp()),
    "ignore_index": lambda k, y: cross_entropy(k, y, ignore_index=1),
    "soft_targets": lambda k, y: F.cross_entropy(y, k.randn(k.n, k.c).exp(), reduction="none"),
    "negated_cross_entropy": lambda k, y: cross_entropy(k, y) * k.randn(k.n),
    "cross_entropy_with_temperature": lambda k, y: cross_entropy(k, y / 3),
    "cross_entropy_squared": lambda k, y: cross_entropy(k, y).square(),
    "cross_entropy_plus_logit_penalty": lambda k, y: cross_entropy(k, y) + 0.1 * y.logsumexp(1).square(),
    "focal": lambda k, y: (1 - (-cross_entropy(k, y)).exp()) ** 2 * cross_entropy(k, y),
    "kl_divergence": lambda k, y: F.kl_div(
        y.log_softmax(1), k.randn(k.n, k.c).softmax(1), reduction="none"
    ).sum(1),
    "squared_error": lambda k, y: F.mse_loss(y, k.randn(k.n, k.c), reduction="none").mean(1),
    "huber": lambda k, y: F.huber_loss(y, k.randn(k.n, k.c), reduction="none").sum(1, keepdim=True),
    "binary_on_logits": lambda k, y: F.binary_cross_entropy_with_logits(
        y, k.randn(k.n, k.c).sigmoid(), pos_weight=k.randn(k.c).exp(), reduction="none"
    ).sum(1),
    "binary_on_probabilities": lambda k, y: F.binary_cross_entropy(
        y.sigmoid(), k.randn(k.n, k.c).sigmoid(), reduction="none"
    ).sum(1),
    "concave": lambda k, y: -y.square().sum(1),
    "saddle": lambda k, y: y[:, 0] * y[:, 1],
    "cauchy": lambda k, y: (3 * (y - k.randn(k.n, k.c))).square().log1p().sum(1),
    "cosine": lambda k, y: 1 - F.cosine_similarity(y, k.randn(k.n, k.c)),
}


def mlp(k, activation=nn.Tanh, depth=1):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(k.d, k.d), activation())]
    return k.chain(*hidden, nn.Linear(k.d, k.c))


@pytest.fixture
def run(device):
    return CASES["mlp_tanh"].build(5, device=device)


@both_kinds
@pytest.mark.parametrize("loss", LOSSES)
def test_losses(k, loss, kind):
    m = mlp(k)
    outputs = m(k.vectors())
    run = (m, LOSSES[loss](k, outputs), outputs)
    check_every_curvature_quantity(curvature(kind, *run), dense_matrices(kind, *run), m, DIRECT, ITERATIVE)


@pytest.mark.parametrize(
    ("activation", "depth"),
    [
        *((nn.Tanh, depth) for depth in (0, 2, 3, 6)),
        *((kind, 3) for kind in (nn.ReLU, nn.LeakyReLU, nn.Hardtanh, nn.ELU, nn.SELU, nn.Mish, nn.Softplus)),
        *((kind, 2) for kind in (nn.Hardswish, nn.Softsign, nn.LogSigmoid, nn.PReLU)),
        pytest.param(lambda: nn.Softmax(1), 2, id="Softmax-2"),
        pytest.param(lambda: nn.GELU("tanh"), 2, id="GELU_tanh-2"),
    ],
)
def test_true_hessians_of_deep_networks(k, activation, depth):
    m = mlp(k, activation, depth)
    losses = k.cross_entropy(m(k.vectors()))
    check_curvature(exgrad.hessians(losses, m), oracle.hessians(losses, m), m, DIRECT)


def test_hessians_of_a_model_output_and_of_a_linear_function(k):
    m = mlp(k)
    outputs = m(k.vectors())[:, 0]
    check_curvature(exgrad.hessians(outputs, m), oracle.hessians(outputs, m), m, DIRECT)
    flat = exgrad.hessians(outputs, m[2])
    for result in (flatten(flat.diagonal()), flat.trace(), flat.norms(), flat.norms("spectral")):
        assert len(result) == k.n and not result.any()


def test_gauss_newton_is_the_fisher_for_cross_entropy(run):
    log_probabilities = run.outputs.log_softmax(1)
    scores = torch.stack([flatten(oracle.loop(column, run.model)) for column in log_probabilities.T], 1)
    fisher = scores.mT @ (log_probabilities.detach().exp()[:, :, None] * scores)
    check_curvature(exgrad.gauss_newton(run.losses, run.outputs, run.model), fisher, run.model, DIRECT)


def test_gauss_newton_at_outputs_of_the_callers_choice(k):
    m = mlp(k)
    hidden = m[:2](k.vectors())
    probabilities = m[2](hidden).softmax(1)
    losses = -probabilities[:, 0].log()
    for outputs in (hidden, probabilities):
        check_curvature(
            exgrad.gauss_newton(losses, outputs, m[0]),
            oracle.gauss_newton(losses, outputs, m[0]),
            m[0],
            DIRECT,
        )


def test_saturated_and_masked_logits(k):
    m = mlp(k)
    logits = (200 * m(k.vectors())).masked_fill(k.arange(k.c) == 2, -torch.inf)
    losses = F.cross_entropy(logits, k.randint(2, k.n), reduction="none")
    h, dense = exgrad.gauss_newton(losses, logits, m), oracle.gauss_newton(losses, logits, m)
    assert_close(flatten(h.diagonal()), dense.diagonal(dim1=1, dim2=2), DIRECT, scale=1e-2)


@both_kinds
@pytest.mark.parametrize(
    "choose", [lambda m: m[0].weight, lambda m: [m[2].bias, m[0].weight]], ids=["tensor", "list"]
)
def test_results_have_the_structure_of_wrt(run, kind, choose):
    wrt = choose(run.model)
    h, dense = curvature(kind, wrt, *run[1:]), dense_matrices(kind, wrt, *run[1:])
    diagonal = h.diagonal()
    assert isinstance(diagonal, torch.Tensor if isinstance(wrt, torch.Tensor) else tuple)
    assert_close(flatten(diagonal), dense.diagonal(dim1=1, dim2=2), DIRECT)
    assert_close(flatten(h.matvec(diagonal)), (dense @ flatten(diagonal)[:, :, None])[:, :, 0], DIRECT)
    assert_close(flatten(h.matvec(wrt)), dense @ flatten(wrt, 0), DIRECT)


@both_kinds
@pytest.mark.parametrize(
    "name", ["mlp_tanh", "tied_head", "cnn", "frozen_and_unused", "self_attention_fused"]
)
def test_block_spectral_norms_and_the_mean_operator(device, name, kind):
    run = CASES[name].build(3, device=device)
    h, dense = (
        curvature(kind, *run),
        dense_matrices(kind, *CASES[name].build(3, device=device, primitive=True)),
    )
    blocks = {name: spectral_norms(dense[:, span, span]) for name, span in oracle.spans(run.model).items()}
    assert_close(h.norms("spectral", per_parameter=True), blocks, ITERATIVE)

    mean = dense.mean(0)
    largest = torch.linalg.eigvalsh(mean).flip(0)[:3]
    assert_close(h.mean().eigenvalues(3), largest, ITERATIVE)
    operator = h.mean().to_scipy()
    assert isinstance(operator, scipy.sparse.linalg.LinearOperator) and operator.shape == mean.shape
    vectors = noise(mean, len(mean), 2).cpu().numpy()
    np.testing.assert_allclose(operator @ vectors, mean.cpu().numpy() @ vectors, atol=1e-10)
    np.testing.assert_allclose(operator.T @ vectors[:, 0], mean.cpu().numpy() @ vectors[:, 0], atol=1e-10)


def test_repeated_eigenvalues_are_each_counted(k):
    """Squared error on a linear layer repeats every eigenvalue once per output."""
    m = k.adopt(nn.Linear(k.d, k.c))
    losses = m(k.vectors()).square().sum(1)
    expected = torch.linalg.eigvalsh(oracle.hessians(losses, m).mean(0)).flip(0)[:5]
    assert_close(exgrad.hessians(losses, m).mean().eigenvalues(5), expected, ITERATIVE)


@pytest.mark.parametrize(
    "loss", ["cross_entropy", "label_smoothing", "ignore_index", "squared_error", "cauchy"]
)
def test_sampled_gauss_newton_is_unbiased(k, loss):
    m = mlp(k)
    outputs = m(k.vectors())
    losses = LOSSES[loss](k, outputs)
    dense = oracle.gauss_newton(losses, outputs, m)
    vector = noise(dense, dense.shape[1])

    def summary(samples, seed):
        h = exgrad.gauss_newton(losses, outputs, m, samples=samples, seed=seed)
        return torch.cat([flatten(h.diagonal()), flatten(h.matvec(unflatten(vector, m)))], 1)

    truth = torch.cat([dense.diagonal(dim1=1, dim2=2), dense @ vector], 1)
    draws = torch.stack([summary(200, seed) for seed in range(12)])
    error, expected_error = (draws.mean(0) - truth).norm(), draws.std(0).norm() / 12**0.5
    assert error <= 3 * expected_error + 1e-12
    assert error < 0.1 * truth.norm()
    assert torch.equal(summary(200, 0), draws[0])


@pytest.mark.parametrize("samples", [None, 2])
@pytest.mark.parametrize("loss", ["cross_entropy", "cauchy"])
def test_columns_rebuild_the_matrix_and_outlive_the_graph(k, loss, samples):
    m = mlp(k)
    outputs = m(k.vectors())
    losses = LOSSES[loss](k, outputs)
    h, dense = (
        exgrad.gauss_newton(losses, outputs, m, samples=samples),
        oracle.gauss_newton(losses, outputs, m),
    )
    u, signs = h.columns()
    columns = u.flat().view(*signs.shape, -1)
    rebuilt = columns.mT @ (signs[:, :, None] * columns)
    assert len(signs) == k.n and len(u) == signs.numel()
    if samples is None:
        assert_close(rebuilt, dense, DIRECT)
    elif loss == "cross_entropy":
        assert signs.shape == (k.n, samples)
    check_every_curvature_quantity(h, rebuilt, m, DIRECT, ITERATIVE)
    losses.mean().backward()
    torch.optim.SGD(m.parameters(), lr=1.0).step()
    assert_close(u.gram(), columns.flatten(0, 1) @ columns.flatten(0, 1).T, DIRECT)


def test_samples_make_a_large_vocabulary_practical(k):
    m = k.chain(nn.Linear(k.d, 50_000))
    x = k.randn(2, 3, k.d)
    logits = m(x)
    losses = F.cross_entropy(logits.mT, k.randint(50_000, 2, 3), reduction="none").sum(1)
    with LargestTensor() as largest:
        trace = exgrad.gauss_newton(losses, logits, m, samples=4).trace()
    assert largest.bytes <= 32 * logits.nbytes
    exact = ((1 - logits.softmax(2).square().sum(2)) * (1 + x.square().sum(2))).sum(1)
    assert_close(trace, exact, 0.05)


@both_kinds
def test_no_matrix_over_all_parameters_is_formed(k, kind):
    m = k.chain(nn.Linear(60, 60), nn.Tanh(), nn.Linear(60, k.c))
    outputs = m(k.randn(2, 60))
    with LargestTensor() as largest:
        h = curvature(kind, m, k.cross_entropy(outputs), outputs)
        h.diagonal(), h.trace(), h.norms(), h.norms("spectral"), h.mean().eigenvalues(1)
    assert largest.bytes < 8 * m[0].weight.numel() ** 2 / 4


@both_kinds
def test_the_number_of_passes_does_not_grow_with_the_batch(device, kind):
    counts = []
    for n in (3, 40):
        model, losses, outputs = CASES["mlp_deep_tanh"].build(n, device=device)
        passes = count_passes(outputs)
        h = curvature(kind, model, losses, outputs)
        h.diagonal(), h.matvec(dict(model.named_parameters()))
        counts.append(len(passes))
    assert counts[1] <= counts[0]


@both_kinds
@pytest.mark.parametrize("event", ["backward", "step"])
@pytest.mark.parametrize("used_before", [False, True])
def test_a_curvature_raises_after_backward_or_a_step(run, kind, event, used_before):
    h = curvature(kind, *run)
    vector, operator = {name: p.detach().clone() for name, p in run.model.named_parameters()}, h.mean()
    uses = [h.diagonal, h.trace, h.norms, lambda: h.matvec(vector), lambda: operator.matvec(vector)]
    uses.append(lambda: h.estimate("trace", probes=2))
    for use in uses * used_before:
        use()
    if event == "backward":
        run.losses.mean().backward()
    else:
        run.model[0].bias.grad = torch.ones_like(run.model[0].bias)  # the graph saves no bias
        torch.optim.SGD(run.model.parameters(), lr=0.1).step()
    for use in uses:
        with pytest.raises(exgrad.ExgradError, match=r"backward|step"):
            use()


def test_gauss_newton_refuses_a_loss_that_is_linear_in_the_outputs(k):
    m = mlp(k)
    log_probabilities = m(k.vectors()).log_softmax(1)
    losses = F.nll_loss(log_probabilities, k.randint(k.c, k.n), reduction="none")
    for samples in (None, 2):
        with pytest.raises(exgrad.ExgradError, match=r"(?s)linear.*logits"):
            exgrad.gauss_newton(losses, log_probabilities, m, samples=samples).trace()


@pytest.mark.parametrize(
    "name", ["custom_function_owns_a_parameter", "custom_function_owns_a_parameter_in_numpy"]
)
def test_hessians_refuse_an_unregistered_custom_function(device, name):
    model, losses, _ = CASES[name].build(3, device=device)
    with any_speed(), pytest.raises(exgrad.ExgradError, match=r"(?s)Scale.*twice_differentiable"):
        exgrad.hessians(losses, model).trace()
    # The head's own Hessian does not pass through the function.
    check_curvature(
        exgrad.hessians(losses, model.head), oracle.hessians(losses, model.head), model.head, DIRECT
    )


def test_hessians_name_an_operation_without_a_second_derivative(k):
    m = k.model(fc=nn.Linear(k.d, k.d))
    losses = F.multi_margin_loss(m.fc(k.vectors()), k.randint(k.d, k.n), p=2, reduction="none")
    with any_speed(), pytest.raises(exgrad.ExgradError, match="multi_margin"):
        exgrad.hessians(losses, m).trace()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda h, run: h.norms("nuclear"),
        lambda h, run: h.estimate("determinant", probes=4),
        lambda h, run: h.estimate("trace", probes=0),
        lambda h, run: h.mean().eigenvalues(0),
        lambda h, run: h.mean().eigenvalues(10_000),
        lambda h, run: h.matvec({name: p.expand(4, *p.shape) for name, p in run.model.named_parameters()}),
        lambda h, run: exgrad.gauss_newton(run.losses, run.outputs, run.model, samples=0),
        lambda h, run: exgrad.gauss_newton(run.losses, run.outputs.detach(), run.model),
        lambda h, run: exgrad.gauss_newton(run.losses, run.outputs.softmax(1), run.model),
        lambda h, run: exgrad.gauss_newton(run.losses, run.model, run.outputs),
        lambda h, run: exgrad.gauss_newton(run.losses, run.outputs, run.model, mixing="fast"),
    ],
    ids=[
        *("norm", "estimate", "no_probes", "no_eigenvalues", "too_many_eigenvalues", "too_few_vectors"),
        *("no_samples", "detached_outputs", "outputs_off_the_path", "arguments_swapped", "mixing"),
    ],
)
def test_bad_arguments(run, misuse):
    h = exgrad.hessians(run.losses, run.model)
    with pytest.raises(exgrad.ExgradError):
        misuse(h, run)
