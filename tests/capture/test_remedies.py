"""Warnings and errors name the real cause, and what they advise works."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import exgrad
from tests.support import oracle
from tests.support.checks import check_curvature, check_gradients, noise


def warning_of(call):
    with pytest.warns(UserWarning) as caught:
        call()
    return " ".join(str(warning.message) for warning in caught)


def test_only_calls_that_take_mixing_advise_it(k):
    m, x = k.chain(nn.Linear(k.d, 3), nn.BatchNorm1d(3), nn.Linear(3, k.c)), k.vectors()
    losses = k.cross_entropy(logits := m(x))
    assert "mixing='split'" in warning_of(lambda: exgrad.gradients(losses, m))
    exgrad.gradients(losses, m, mixing="split", strict=True)
    assert "mixing='split'" in warning_of(lambda: exgrad.gauss_newton(losses, logits, m).trace())
    exgrad.gauss_newton(losses, logits, m, mixing="split").trace()
    message = warning_of(lambda: exgrad.hessians(losses, m).trace())
    assert "model.eval()" in message and "split" not in message
    exgrad.hessians(k.cross_entropy(m.eval()(x)), m).trace()


@pytest.mark.parametrize("first", ["linear", "embedding"])
def test_a_loss_for_each_token_is_told_that_tokens_mix(k, first):
    m = k.chain(nn.Linear(k.d, k.d) if first == "linear" else nn.Embedding(9, k.d))
    hidden = m(k.sequences() if first == "linear" else k.randint(9, k.n, k.t))[:, None]
    by_token = F.scaled_dot_product_attention(hidden, hidden, hidden).square().sum((1, 3))
    message = warning_of(lambda: exgrad.gradients(by_token.flatten(), m))
    assert "examples are mixed" in message and "sequence's tokens" in message and "no rule" not in message
    exgrad.gradients(by_token.sum(1), m, strict=True)


def test_attention_over_parameters_is_told_of_the_unfused_kernel(k):
    m, queries = k.model(memory=(1, 1, 3, k.d)), k.randn(1, 1, k.n, k.d)

    def losses():
        return F.scaled_dot_product_attention(queries, m.memory, m.memory).square().sum((0, 1, 3))

    assert "sdpa_kernel(SDPBackend.MATH)" in warning_of(lambda: exgrad.gradients(losses(), m))
    with sdpa_kernel(SDPBackend.MATH):
        exgrad.gradients(losses(), m, strict=True)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_features_need_no_remedy(k, layout):
    m = k.model(w=(k.d, k.c))
    losses = k.cross_entropy(torch.sparse.mm(k.vectors().relu().to_sparse(layout=layout), m.w))
    check_gradients(exgrad.gradients(losses, m, strict=True), oracle.loop(losses, m), m, 1e-9)


def test_a_built_in_operation_without_a_rule_is_not_told_to_be_built_in(k):
    m, x = k.model(centres=(3, k.d)), k.vectors()
    message = warning_of(lambda: exgrad.gradients(torch.cdist(x, m.centres).sum(1), m))
    assert "Cdist has no rule" in message and "elementwise" in message and "register_rule" not in message
    exgrad.gradients((x[:, None] - m.centres).square().sum(2).sqrt().sum(1), m, strict=True)


@pytest.mark.parametrize("kind", ["hessians", "gauss_newton"])
def test_a_loss_without_a_second_derivative_is_not_sent_to_gauss_newton(k, kind):
    m = k.chain(nn.Linear(k.d, k.c))
    logits, lengths = m(k.sequences()), torch.full((k.n,), 2)
    targets = 1 + k.randint(k.c - 1, k.n, 2)
    losses = F.ctc_loss(
        logits.log_softmax(2).transpose(0, 1), targets, 3 * lengths, lengths, reduction="none"
    )
    with pytest.raises(exgrad.ExgradError, match=r"ctc_loss.*exgrad\.gradients") as error:
        (exgrad.hessians(losses, m) if kind == "hessians" else exgrad.gauss_newton(losses, logits, m)).norms()
    assert "gauss_newton" not in str(error.value)
    check_gradients(exgrad.gradients(losses, m, strict=True), oracle.loop(losses, m), m, 1e-9)


def test_both_remedies_for_an_undeclared_function(k):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    m, x = k.model(w=(k.d, 2)), k.vectors()
    outputs = Double.apply(x @ m.w) @ k.randn(2, 300)  # too many for one pass over the columns
    losses = outputs.sin().sum(1)
    with pytest.raises(exgrad.ExgradError, match=r"twice_differentiable=True.*gauss_newton"):
        exgrad.hessians(losses, m)
    vector = noise(x, k.d, 2)
    product = exgrad.gauss_newton(losses, outputs, m).matvec({"w": vector})["w"]
    exgrad.register_rule(Double, twice_differentiable=True)
    dense = oracle.hessians(losses, m)  # the outputs are linear in the weight, so both matrices are this one
    oracle.assert_close(product.flatten(1), dense @ vector.flatten(), 1e-8)
    check_curvature(exgrad.hessians(losses, m), dense, m, 1e-8)


@pytest.mark.parametrize("around", ["penalty", "skip connection", "second head"])
def test_gauss_newton_names_the_parameters_that_the_losses_reach_around_the_outputs(k, around):
    m = k.chain(nn.Linear(k.d, k.c), nn.Linear(k.c, k.c))
    hidden = m[0](k.vectors())
    logits = m[1](hidden)
    losses = k.cross_entropy(logits + hidden if around == "skip connection" else logits)
    extra = {
        "penalty": m[0].weight.square().sum(),
        "skip connection": 0,
        "second head": hidden.square().sum(1),
    }
    message = warning_of(lambda: exgrad.gauss_newton(losses + extra[around], logits, m))
    assert "'0.weight'" in message and "'1.weight'" not in message
    with warnings.catch_warnings(action="error"):
        exgrad.gauss_newton(losses + extra[around], logits, m[1])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("call", [exgrad.gradients, exgrad.hessians, exgrad.check])
def test_nested_tensors_are_told_to_pad(k, layout, call):
    m = k.chain(nn.Linear(k.d, k.c))
    nested = torch.nested.nested_tensor([k.randn(2, k.d), k.randn(4, k.d)], layout=layout)
    losses = torch.stack([rows.square().sum() for rows in m(nested).unbind()])
    with pytest.raises(exgrad.ExgradError, match=r"nested.*to_padded_tensor"):
        call(losses, m)
    padded = torch.nested.to_padded_tensor(nested, 0.0)
    masked = (m(padded).square().sum(2) * padded.any(2)).sum(1)
    oracle.assert_close(exgrad.grad(masked, m), oracle.loop(losses, m), 1e-9)


@pytest.mark.parametrize(
    ("ask", "remedy"),
    [
        (lambda g: g.gram(), "in blocks"),
        (lambda g: g.gram(g[1:]), "in blocks"),
        (lambda g: g.sketch(10**6), "smaller dim"),
    ],
)
def test_a_result_that_is_quadratic_in_the_examples_is_refused_at_once(device, ask, remedy):
    weight = torch.ones(1, device=device, requires_grad=True)
    g = exgrad.gradients(torch.ones(10**6, device=device) * weight, weight)
    with pytest.raises(exgrad.ExgradError, match=f"TB.*{remedy}"):
        ask(g)
    assert g[:2].gram(g).shape == (2, 10**6)
