"""Hooks of every kind, on every kind of node, give what they give in the loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exgrad
from tests import oracle
from tests.core.checks import any_speed, check_gradients, noise

LAYERS = {
    "product": lambda m, x: x @ m.w,
    "linear": lambda m, x: F.linear(x, m.w, m.b),
    "bias": lambda m, x: x @ m.w + m.b,
    "scale": lambda m, x: (x @ m.w) * m.b,
    "layer norm": lambda m, x: F.layer_norm(x @ m.w, (4,), m.b),
    "convolution": lambda m, x: F.conv1d(x[:, :, None], m.w[:, :, None], m.b),
    "lookup": lambda m, x: F.embedding(x.argmax(1), m.w),
    "view": lambda m, x: torch.stack([m.b] * len(x)),
    "activation": lambda m, x: (x @ m.w).tanh(),
    "fused": lambda m, x: F.hardsigmoid(x @ m.w),
}


def tripled(gradients, *_):
    return tuple(None if gradient is None else 3 * gradient for gradient in gradients)


HOOKS = {
    "after the node": lambda y: y.grad_fn.register_hook(tripled),
    "before the node": lambda y: y.grad_fn.register_prehook(tripled),
    "in place": lambda y: y.register_hook(lambda grad: grad.mul_(3)),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_hook_at_a_layers_output(k, layer, hook):
    m = k.model(w=(4, 4), b=(4,), shift=(4,))
    y = LAYERS[layer](m, k.vectors())
    HOOKS[hook](y)
    losses = (y.flatten(1) + m.shift).sin().sum(1)  # the shift's δ is the very tensor that the hook gets next
    with any_speed():
        check_gradients(exgrad.gradients(losses, m), oracle.loop(losses, m), m, 1e-9)


@pytest.mark.parametrize("layer", ["product", "activation"])
def test_a_hook_after_a_node_reaches_the_hessian_too(k, layer):
    m = k.model(w=(4, 4))
    y = LAYERS[layer](m, k.vectors())
    y.grad_fn.register_hook(tripled)
    losses = y.sin().sum(1)
    with any_speed():
        diagonal = exgrad.hessians(losses, m).diagonal()
    oracle.assert_close(oracle.flatten(diagonal), oracle.hessians(losses, m).diagonal(dim1=1, dim2=2), 1e-8)


def test_a_hook_after_a_layer_is_named_as_the_reason_for_the_slow_path(k):
    m = k.model(w=(4, 4))
    y = k.vectors() @ m.w
    with (
        y.grad_fn.register_hook(tripled),
        pytest.warns(exgrad.SlowPathWarning, match="hook on the grad_fn of Mm"),
    ):
        exgrad.gradients(y.sum(1), m)
    exgrad.gradients(y.sum(1), m, strict=True)


def first_row_zeroed(grad):
    grad[0] = 0


def first_row_zeroed_unseen(grad):
    grad.data[0] = 0


@pytest.mark.parametrize("hook", [lambda grad: grad.mul_(3), first_row_zeroed, first_row_zeroed_unseen])
@pytest.mark.parametrize("make", [lambda w: w * 2, lambda w: w.view(4, 4), lambda w: w.softmax(1)])
def test_a_hook_that_writes_into_the_gradient_of_a_shared_tensor(k, make, hook):
    m = k.model(w=(4, 4))
    shared = make(m.w)
    shared.register_hook(hook)
    losses = (k.vectors() @ shared).sin().sum(1)
    check_gradients(exgrad.gradients(losses, m), oracle.loop(losses, m), m, 1e-9)


def test_a_hook_after_a_fused_node_survives_its_unfusing(k):
    m = k.chain(nn.Linear(k.d, 3))
    gated = F.hardsigmoid(m(k.vectors()))
    gated.grad_fn.register_hook(tripled)
    losses = (gated * noise(gated, 3)).sum(1)
    oracle.assert_close(exgrad.grad(losses, m, create_graph=True), oracle.loop(losses, m), 1e-7)
